"""Dense Qwen2 and Qwen2.5: biased queries, keys and values."""

from nvfp4_rl.families.common import Config, grouped_attention, model_spec, require
from nvfp4_rl.families.spec import DenseMLP, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    require(config, use_sliding_window=False)
    layer = LayerSpec(grouped_attention(config, qkv_bias=True), DenseMLP(config.intermediate_size))
    return model_spec(config, [layer] * config.num_hidden_layers)
