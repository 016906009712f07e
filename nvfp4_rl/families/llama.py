"""Llama, and the many dense models that are published in its form."""

from nvfp4_rl.families.common import Config, grouped_attention, model_spec, require
from nvfp4_rl.families.spec import DenseMLP, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    require(config, attention_bias=False, mlp_bias=False)
    layer = LayerSpec(grouped_attention(config), DenseMLP(config.intermediate_size))
    return model_spec(config, [layer] * config.num_hidden_layers)
