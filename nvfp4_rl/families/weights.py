"""Every parameter of a model. Modules allocate from this list, and `plan`, loaders, updates and export read it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from nvfp4_rl.families.spec import LayerSpec, ModelSpec, MoE
from nvfp4_rl.families.weight import EMBEDDING, Part, Published, Weight


@lru_cache(4)  # `plan` tries dozens of settings on one model
def weights_of(spec: ModelSpec) -> Mapping[str, Weight]:
    """By name. The order is fixed, since it decides each weight's random stream."""
    table = (spec.vocabulary, spec.hidden_size)
    weights = [Weight.plain(EMBEDDING, "model.embed_tokens", *table)]
    for number, layer in enumerate(spec.layers):
        for weight in layer_weights(layer, spec):
            name = f"decoder.layers.{number}.{weight.name}.weight"
            weights.append(
                replace(weight, name=name, source=weight.source.under(f"model.layers.{number}"), layer=number)
            )
    weights.append(Weight.norm("decoder.final_layernorm.weight", "model.norm", spec.hidden_size))
    if not spec.tied_embeddings:
        weights.append(Weight.plain("output_layer.weight", "lm_head", *table))
    return {weight.name: weight for weight in weights}


def stage_of_each_layer(layers: int, stages: int, megatron: Mapping[str, Any]) -> list[int]:
    """Split the layers as Megatron does: evenly, apart from a first or last stage whose size `megatron` gives."""
    sizes = [None] * stages
    for stage, end in ((0, "first"), (-1, "last")):
        sizes[stage] = megatron.get(f"num_layers_in_{end}_pipeline_stage") or sizes[stage]
    even = (layers - sum(filter(None, sizes))) // max(sizes.count(None), 1)
    return [stage for stage, size in enumerate(sizes) for _ in range(size or even)]


def layer_weights(layer: LayerSpec, spec: ModelSpec) -> Iterator[Weight]:
    """Yield them by their modules' names within the layer."""
    ffn = layer.ffn
    hidden = spec.hidden_size
    yield Weight.norm("input_layernorm", "input_layernorm", hidden)
    yield from layer.mixer.weights(hidden)
    yield Weight.norm("pre_mlp_layernorm", "post_attention_layernorm", hidden)
    if isinstance(ffn, MoE):
        yield from _moe(ffn, hidden)
    else:
        yield from _mlp("mlp", "mlp", 1, ffn.expert_size, hidden, "first_dense" if spec.moe else "dense")


def _moe(moe: MoE, hidden: int) -> Iterator[Weight]:
    yield Weight.plain("mlp.router", "mlp.gate", moe.experts, hidden)
    if moe.sigmoid:
        yield Weight.vector("mlp.choice_bias", "mlp.gate", moe.experts, "e_score_correction_bias")
    experts = list(_mlp("mlp.experts", "mlp.experts", moe.experts, moe.expert_size, hidden, "routed"))
    yield from experts
    if moe.biased:
        yield Weight.vector("mlp.router_bias", "mlp.gate", moe.experts, "bias")
        for each in experts:
            yield Weight(f"{each.name}_bias", each.shape[:2], each.source, is_routed=True, role="bias")
    if moe.shared:
        yield from _mlp("mlp.shared_experts", "mlp.shared_expert", 1, moe.shared.size, hidden, "shared")
    if moe.shared and moe.shared.gated:
        yield Weight.plain("mlp.shared_gate", "mlp.shared_expert_gate", 1, hidden)


def _mlp(name: str, module: str, count: int, size: int, hidden: int, part: Part) -> Iterator[Weight]:
    gate_up = Published("gate_up_proj", (("gate_proj", size), ("up_proj", size)))
    down = Published.whole("down_proj", hidden)
    for number, shape, source in ((1, (2 * size, hidden), gate_up), (2, (hidden, size), down)):
        yield Weight(
            f"{name}.linear_fc{number}",
            (count, *shape),
            source.under(module),
            part,
            is_quantizable=True,
            is_routed=part == "routed",
        )
