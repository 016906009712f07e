"""Dense Qwen2 and Qwen2.5: biased queries, keys and values."""

from nvfp4_rl.families.common import Config, grouped_attention, layers_with_windows, model_spec
from nvfp4_rl.families.spec import DenseMLP, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = grouped_attention(config, qkv_bias=True)
    return model_spec(config, layers_with_windows(config, attention, DenseMLP(config.intermediate_size)))
