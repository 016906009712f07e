"""Qwen3.5 and its successors, dense or with experts: Qwen3-Next's layers, published inside a multimodal model.

Text has the same position on all three axes of their rotary embedding, which makes it a plain one.
"""

from dataclasses import replace

from nvfp4_rl.families.common import Config, require
from nvfp4_rl.families.qwen2_moe import experts
from nvfp4_rl.families.qwen3_next import hybrid_spec
from nvfp4_rl.families.spec import DenseMLP, ModelSpec, Spelling


def describe(config: Config, is_multimodal: bool = False) -> ModelSpec:
    require(config, attn_output_gate=True, mlp_only_layers=[], mtp_use_dedicated_embeddings=False)
    spelling = Spelling(head="mtp", is_multimodal=is_multimodal)
    if config.model_type == "qwen3_5_text":
        return hybrid_spec(config, DenseMLP(config.intermediate_size), spelling)
    stacked = replace(spelling, stacked_experts=True, unstacked=spelling)
    return hybrid_spec(config, experts(config, normalize_top_k=True), stacked)


def describe_multimodal(config: Config) -> ModelSpec:
    spec = describe(config.text_config, is_multimodal=True)
    # transformers' classes with and without images each read only one of the two keys.
    return replace(spec, family=config.model_type, tied_embeddings=spec.tied_embeddings or config.tie_word_embeddings)
