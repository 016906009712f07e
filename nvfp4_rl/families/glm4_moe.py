"""GLM-4.5: DeepSeek-V3's experts behind grouped attention that rotates a part of each head."""

from nvfp4_rl.families.common import Config, grouped_attention, model_spec
from nvfp4_rl.families.deepseek_v3 import SPELLING, layers_with
from nvfp4_rl.families.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = grouped_attention(config, qk_norm=config.use_qk_norm, qkv_bias=config.attention_bias)
    return model_spec(config, layers_with(attention, config), rotates_a_part=True, spelling=SPELLING)
