"""Dense Qwen3: queries and keys are normalized."""

from nvfp4_rl.families.common import Config, grouped_attention, layers_with_windows, model_spec, require
from nvfp4_rl.families.spec import DenseMLP, ModelSpec


def describe(config: Config) -> ModelSpec:
    require(config, attention_bias=False)
    attention = grouped_attention(config, qk_norm=True)
    return model_spec(config, layers_with_windows(config, attention, DenseMLP(config.intermediate_size)))
