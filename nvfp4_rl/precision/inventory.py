"""Every parameter of an architecture, with its names in Megatron and on Hugging Face. No tensor is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.precision import Selector
from nvfp4_rl.errors import UserError
from nvfp4_rl.precision.selectors import select


@dataclass(frozen=True)
class Weight:
    """One parameter of the whole model, before any parallelism."""

    name: str  # in our model, with the layer's global number
    shape: tuple[int, ...]  # experts, shared ones too, are stacked along a first axis
    modules: tuple[str, ...]  # the Hugging Face modules that are fused in it, in Qwen's spelling
    kind: Literal["dense", "routed", "shared"] = "dense"
    layer: int | None = None
    role: Literal["weight", "bias"] = "weight"

    @property
    def size(self) -> int:
        return prod(self.shape)

    def stage(self, stage_of_each_layer: Sequence[int]) -> int:
        """Return the first pipeline stage that holds it."""
        if self.layer is not None:
            return stage_of_each_layer[self.layer]
        return 0 if self.name.startswith("embedding") else stage_of_each_layer[-1]

    @property
    def tensors(self) -> list[str]:
        return [f"{module}.{self.role}" for module in self.modules]

    @property
    def label(self) -> str:
        """One Hugging Face name for the whole parameter."""
        parent = self.modules[0].rpartition(".")[0]
        fused = {1: self.modules[0], 2: f"{parent}.gate_up_proj", 3: f"{parent}.qkv_proj"}
        return fused[len(self.modules)] + ".bias" * (self.role == "bias")


def inventory(architecture: Architecture) -> dict[str, Weight]:
    return {weight.name: weight for weight in _weights(architecture)}


def select_weights(selector: Selector, architecture: Architecture) -> list[Weight]:
    """Return the selected parameters. One that is fused must be selected whole."""
    weights = list(_weights(architecture))
    aliases = {
        tensor: (module, weight.label, family_name(weight, architecture))
        for weight in weights
        for tensor, module in zip(weight.tensors, weight.modules, strict=True)
    }
    chosen = select(selector, aliases, architecture.layers)
    for weight in weights:
        if 0 < len(left_out := set(weight.tensors) - chosen) < len(weight.tensors):
            problem = f"splits {weight.label}, which is one fused matrix: it leaves out {min(left_out)}"
            raise UserError(f"'{selector}' {problem}.")
    return [weight for weight in weights if weight.tensors[0] in chosen]


def family_name(weight: Weight, architecture: Architecture) -> str:
    """Return the tensor's name in this family's checkpoints, where those keep it in one piece."""
    name = f"{weight.label}.weight" if weight.kind != "routed" and weight.role == "weight" else weight.label
    for ours, theirs in architecture.family.renames.items():
        name = name.replace(ours, theirs)
    return name


def _weights(model: Architecture) -> Iterator[Weight]:
    table = (model.vocabulary, model.hidden_size)
    yield Weight("embedding.word_embeddings.weight", table, ("model.embed_tokens",))
    for layer in range(model.layers):
        attention = _latent_attention(model) if model.kv_rank else _attention(model)
        for weight in (*attention, *(_dense_mlp(model) if layer < model.dense_layers else _moe(model))):
            modules = tuple(f"model.layers.{layer}.{module}" for module in weight.modules)
            yield replace(weight, name=f"decoder.layers.{layer}.{weight.name}.weight", modules=modules, layer=layer)
    yield Weight("decoder.final_layernorm.weight", (model.hidden_size,), ("model.norm",))
    if not model.tied_embeddings:
        yield Weight("output_layer.weight", table, ("lm_head",))


def _attention(model: Architecture) -> Iterator[Weight]:
    hidden, head = model.hidden_size, model.head_size
    fused, qkv = (model.heads + 2 * model.kv_heads) * head, tuple(f"self_attn.{part}_proj" for part in "qkv")
    yield Weight("input_layernorm", (hidden,), ("input_layernorm",))
    yield Weight("self_attention.linear_qkv", (fused, hidden), qkv)
    if model.qkv_bias:
        yield Weight("self_attention.qkv_bias", (fused,), qkv, role="bias")
    if model.qk_norm:
        yield Weight("self_attention.q_layernorm", (head,), ("self_attn.q_norm",))
        yield Weight("self_attention.k_layernorm", (head,), ("self_attn.k_norm",))
    yield Weight("self_attention.linear_proj", (hidden, model.heads * head), ("self_attn.o_proj",))
    yield Weight("pre_mlp_layernorm", (hidden,), ("post_attention_layernorm",))


def _moe(model: Architecture) -> Iterator[Weight]:
    yield Weight("mlp.router", (model.experts, model.hidden_size), ("mlp.gate",))
    yield from _mlp("mlp.experts", "mlp.experts", model.experts, model.expert_size, model, "routed")
    if size := model.shared_expert_size or model.shared_experts * model.expert_size:
        yield from _mlp("mlp.shared_experts", "mlp.shared_expert", 1, size, model, "shared")
    if model.shared_expert_size:
        yield Weight("mlp.shared_gate", (1, model.hidden_size), ("mlp.shared_expert_gate",))


def _mlp(
    ours: str, theirs: str, count: int, size: int, model: Architecture, kind: Literal["dense", "routed", "shared"]
) -> Iterator[Weight]:
    gate_up = (f"{theirs}.gate_proj", f"{theirs}.up_proj")
    yield Weight(f"{ours}.linear_fc1", (count, 2 * size, model.hidden_size), gate_up, kind)
    yield Weight(f"{ours}.linear_fc2", (count, model.hidden_size, size), (f"{theirs}.down_proj",), kind)


# The parts below are DeepSeek-V3's. They can be planned, and no module implements them.


def _dense_mlp(model: Architecture) -> Iterator[Weight]:
    return _mlp("mlp", "mlp", 1, model.dense_size, model, "dense")


def _latent_attention(model: Architecture) -> Iterator[Weight]:
    hidden, heads = model.hidden_size, model.heads
    shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_a_proj": (model.q_rank, hidden),
        "self_attn.q_a_layernorm": (model.q_rank,),
        "self_attn.q_b_proj": (heads * (model.head_size + model.rope_size), model.q_rank),
        "self_attn.kv_a_proj_with_mqa": (model.kv_rank + model.rope_size, hidden),
        "self_attn.kv_a_layernorm": (model.kv_rank,),
        "self_attn.kv_b_proj": (heads * (model.head_size + model.value_size), model.kv_rank),
        "self_attn.o_proj": (hidden, heads * model.value_size),
        "post_attention_layernorm": (hidden,),
    }
    return (Weight(name, shape, (name,)) for name, shape in shapes.items())
