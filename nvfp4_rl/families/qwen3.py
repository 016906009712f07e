"""Dense Qwen3: queries and keys are normalized."""

from nvfp4_rl.families.common import Config, grouped_attention, model_spec, require
from nvfp4_rl.families.spec import DenseMLP, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    require(config, attention_bias=False, use_sliding_window=False)
    layer = LayerSpec(grouped_attention(config, qk_norm=True), DenseMLP(config.intermediate_size))
    return model_spec(config, [layer] * config.num_hidden_layers)
