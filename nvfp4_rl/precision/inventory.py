"""Every parameter of an architecture, with its names in Megatron and on Hugging Face. No tensor is made."""

from collections.abc import Iterator
from dataclasses import dataclass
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
    shape: tuple[int, ...]
    modules: tuple[str, ...]  # the Hugging Face modules that are fused in it, in Qwen3-MoE's spelling
    kind: Literal["dense", "routed"] = "dense"
    layer: int | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def label(self) -> str:
        """One Hugging Face name for the whole parameter."""
        parent = self.modules[0].rpartition(".")[0]
        fused = {1: self.modules[0], 2: f"{parent}.gate_up_proj", 3: f"{parent}.qkv_proj"}
        return fused[len(self.modules)]


def inventory(architecture: Architecture) -> dict[str, Weight]:
    return {weight.name: weight for weight in _weights(architecture)}


def select_weights(selector: Selector, architecture: Architecture) -> set[str]:
    """Return the names of the selected parameters. One that is fused must be selected whole."""
    weights = list(_weights(architecture))
    aliases = {
        module: (f"{module}.weight", weight.label, checkpoint_name(weight, architecture))
        for weight in weights
        for module in weight.modules
    }
    chosen = select(selector, aliases, architecture.layers)
    for weight in weights:
        if (left_out := set(weight.modules) - chosen) and len(left_out) < len(weight.modules):
            raise UserError(
                f"'{selector}' splits {weight.label}, which is one fused matrix: it leaves out {min(left_out)}."
            )
    return {weight.name for weight in weights if weight.modules[0] in chosen}


def checkpoint_name(weight: Weight, architecture: Architecture) -> str:
    """Return the tensor's name in this family's checkpoints, where those keep it in one piece."""
    name = weight.label if weight.kind == "routed" else f"{weight.label}.weight"
    for ours, theirs in architecture.family.renames.items():
        name = name.replace(ours, theirs)
    return name


def _weights(model: Architecture) -> Iterator[Weight]:
    table = (model.vocabulary, model.hidden_size)
    yield Weight("embedding.word_embeddings.weight", table, ("model.embed_tokens",))
    for layer in range(model.layers):
        yield from _layer_weights(model, layer)
    yield Weight("decoder.final_layernorm.weight", (model.hidden_size,), ("model.norm",))
    if not model.tied_embeddings:
        yield Weight("output_layer.weight", table, ("lm_head",))


def _layer_weights(model: Architecture, layer: int) -> Iterator[Weight]:
    def weight(name: str, shape: tuple[int, ...], *modules: str) -> Weight:
        theirs = tuple(f"model.layers.{layer}.{module}" for module in modules)
        kind: Literal["dense", "routed"] = "routed" if name.startswith("mlp.experts") else "dense"
        return Weight(f"decoder.layers.{layer}.{name}.weight", shape, theirs, kind, layer)

    hidden, head, inner = model.hidden_size, model.head_size, model.expert_size
    qkv = [f"self_attn.{part}_proj" for part in "qkv"]
    yield weight("input_layernorm", (hidden,), "input_layernorm")
    yield weight("self_attention.linear_qkv", ((model.heads + 2 * model.kv_heads) * head, hidden), *qkv)
    if model.qk_norm:
        yield weight("self_attention.q_layernorm", (head,), "self_attn.q_norm")
        yield weight("self_attention.k_layernorm", (head,), "self_attn.k_norm")
    yield weight("self_attention.linear_proj", (hidden, model.heads * head), "self_attn.o_proj")
    yield weight("pre_mlp_layernorm", (hidden,), "post_attention_layernorm")
    yield weight("mlp.router", (model.experts, hidden), "mlp.gate")
    gate_up = ("mlp.experts.gate_proj", "mlp.experts.up_proj")
    yield weight("mlp.experts.linear_fc1", (model.experts, 2 * inner, hidden), *gate_up)
    yield weight("mlp.experts.linear_fc2", (model.experts, hidden, inner), "mlp.experts.down_proj")
