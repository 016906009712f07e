"""Every parameter of a model. Modules allocate from this list, and `plan`, loaders, updates and export read it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

from nvfp4_rl.families.spec import GroupedAttention, LatentAttention, LayerSpec, ModelSpec, MoE

EMBEDDING = "embedding.word_embeddings.weight"

# Of expert: "sole" is a dense model's MLP. "leading" is a dense MLP before a model's experts, and "other" is no MLP.
Kind = Literal["routed", "sole", "shared", "leading", "other"]
Role = Literal["weight", "bias", "e_score_correction_bias"]  # the last part of a Hugging Face name


@dataclass(frozen=True)
class Source:
    """The Hugging Face modules, in Qwen's spelling, whose matrices make up one of our parameters."""

    name: str  # for all of them together
    parts: tuple[tuple[str, int], ...]  # each module, and its rows
    runs: int = 1  # each part is cut into this many runs of rows, and ours has the parts' runs in turn

    @classmethod
    def whole(cls, module: str, rows: int) -> "Source":
        return cls(module, ((module, rows),))

    def under(self, parent: str) -> "Source":
        return Source(
            f"{parent}.{self.name}", tuple((f"{parent}.{part}", rows) for part, rows in self.parts), self.runs
        )


@dataclass(frozen=True)
class Weight:
    """One parameter of the whole model, before any parallelism."""

    name: str  # in our model, with the layer's global number
    shape: tuple[int, ...]  # MLPs, lone ones too, are stacked along a first axis
    source: Source
    kind: Kind = "other"
    layer: int | None = None
    role: Role = "weight"

    @property
    def is_choice_bias(self) -> bool:
        """A sigmoid router's, which is never trained and stays in FP32: BF16 would change its choices."""
        return self.role == "e_score_correction_bias"

    @property
    def is_main_expert(self) -> bool:
        """Whether `precision.experts` and a range of layers reach it."""
        return self.kind in ("routed", "sole")

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def modules(self) -> list[str]:
        return [module for module, _ in self.source.parts]

    @property
    def label(self) -> str:
        """One Hugging Face name for the whole parameter."""
        return self.source.name if self.role == "weight" else f"{self.source.name}.{self.role}"

    def stage(self, stage_of_each_layer: Sequence[int]) -> int:
        """Return the first pipeline stage that holds it."""
        if self.layer is not None:
            return stage_of_each_layer[self.layer]
        return 0 if self.name == EMBEDDING else stage_of_each_layer[-1]


def weights_of(spec: ModelSpec) -> dict[str, Weight]:
    """By name. The order is fixed, since it decides each weight's random stream."""
    table = (spec.vocabulary, spec.hidden_size)
    weights = [_plain(EMBEDDING, "model.embed_tokens", *table)]
    for number, layer in enumerate(spec.layers):
        for weight in _layer(layer, spec):
            name = f"decoder.layers.{number}.{weight.name}.weight"
            weights.append(
                replace(weight, name=name, source=weight.source.under(f"model.layers.{number}"), layer=number)
            )
    weights.append(_plain("decoder.final_layernorm.weight", "model.norm", spec.hidden_size))
    if not spec.tied_embeddings:
        weights.append(_plain("output_layer.weight", "lm_head", *table))
    return {weight.name: weight for weight in weights}


def stage_of_each_layer(layers: int, stages: int, megatron: Mapping[str, Any]) -> list[int]:
    """Split the layers as Megatron does: evenly, apart from a first or last stage whose size `megatron` gives."""
    sizes = [None] * stages
    for stage, end in ((0, "first"), (-1, "last")):
        sizes[stage] = megatron.get(f"num_layers_in_{end}_pipeline_stage") or sizes[stage]
    even = (layers - sum(filter(None, sizes))) // max(sizes.count(None), 1)
    return [stage for stage, size in enumerate(sizes) for _ in range(size or even)]


def _plain(name: str, module: str, *shape: int) -> Weight:
    return Weight(name, shape, Source.whole(module, shape[0]))


def _layer(layer: LayerSpec, spec: ModelSpec) -> Iterator[Weight]:
    attention = layer.attention
    ffn = layer.ffn
    hidden = spec.hidden_size
    yield _plain("input_layernorm", "input_layernorm", hidden)
    if isinstance(attention, GroupedAttention):
        yield from _grouped_attention(attention, hidden)
    else:
        yield from _latent_attention(attention, hidden)
    yield _plain("pre_mlp_layernorm", "post_attention_layernorm", hidden)
    if isinstance(ffn, MoE):
        yield from _moe(ffn, hidden)
    else:
        yield from _mlp("mlp", "mlp", 1, ffn.expert_size, hidden, "leading" if spec.moe else "sole")


def _grouped_attention(attention: GroupedAttention, hidden: int) -> Iterator[Weight]:
    queries = attention.heads * attention.head_size
    keys = attention.kv_heads * attention.head_size
    # Megatron keeps each key/value head next to its query heads.
    qkv = Source("qkv_proj", (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)), runs=attention.kv_heads)
    yield Weight("self_attention.linear_qkv", (queries + 2 * keys, hidden), qkv.under("self_attn"))
    if attention.qkv_bias:
        yield Weight("self_attention.qkv_bias", (queries + 2 * keys,), qkv.under("self_attn"), role="bias")
    if attention.qk_norm:
        yield _plain("self_attention.q_layernorm", "self_attn.q_norm", attention.head_size)
        yield _plain("self_attention.k_layernorm", "self_attn.k_norm", attention.head_size)
    yield _plain("self_attention.linear_proj", "self_attn.o_proj", hidden, queries)


def _latent_attention(attention: LatentAttention, hidden: int) -> Iterator[Weight]:
    queries = attention.heads * (attention.plain_size + attention.rotary_size)
    rank = attention.kv_rank
    if attention.query_rank is None:
        yield _plain("self_attention.linear_q_proj", "self_attn.q_proj", queries, hidden)
    else:
        yield _plain("self_attention.linear_q_down_proj", "self_attn.q_a_proj", attention.query_rank, hidden)
        yield _plain("self_attention.q_layernorm", "self_attn.q_a_layernorm", attention.query_rank)
        yield _plain("self_attention.linear_q_up_proj", "self_attn.q_b_proj", queries, attention.query_rank)
    narrow = rank + attention.rotary_size
    expanded = attention.heads * (attention.plain_size + attention.value_size)
    yield _plain("self_attention.linear_kv_down_proj", "self_attn.kv_a_proj_with_mqa", narrow, hidden)
    yield _plain("self_attention.kv_layernorm", "self_attn.kv_a_layernorm", rank)
    yield _plain("self_attention.linear_kv_up_proj", "self_attn.kv_b_proj", expanded, rank)
    yield _plain("self_attention.linear_proj", "self_attn.o_proj", hidden, attention.heads * attention.value_size)


def _moe(moe: MoE, hidden: int) -> Iterator[Weight]:
    yield _plain("mlp.router", "mlp.gate", moe.experts, hidden)
    if moe.sigmoid:
        gate = Source.whole("mlp.gate", moe.experts)
        yield Weight("mlp.choice_bias", (moe.experts,), gate, role="e_score_correction_bias")
    yield from _mlp("mlp.experts", "mlp.experts", moe.experts, moe.expert_size, hidden, "routed")
    if moe.shared:
        yield from _mlp("mlp.shared_experts", "mlp.shared_expert", 1, moe.shared.size, hidden, "shared")
    if moe.shared and moe.shared.gated:
        yield _plain("mlp.shared_gate", "mlp.shared_expert_gate", 1, hidden)


def _mlp(name: str, module: str, count: int, size: int, hidden: int, kind: Kind) -> Iterator[Weight]:
    gate_up = Source("gate_up_proj", (("gate_proj", size), ("up_proj", size)))
    down = Source.whole("down_proj", hidden)
    yield Weight(f"{name}.linear_fc1", (count, 2 * size, hidden), gate_up.under(module), kind)
    yield Weight(f"{name}.linear_fc2", (count, hidden, size), down.under(module), kind)
