"""The head for multi-token prediction that some checkpoints have: after the policy's last layer, or under `mtp`."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count, takewhile

from nvfp4_rl.families.mixers import GatedDeltaNet, Paged
from nvfp4_rl.families.reading import HEAD_LAYER_COUNTS
from nvfp4_rl.families.spec import LayerSpec, ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.families.weights import layer_weights

MTP = "mtp."

# By a spelling's `head`: the config's keys for its number of layers, and its own modules.
_LAYER_COUNTS = {
    "last_layers": ("num_nextn_predict_layers", "num_mtp_layers"),  # engines read the first, and transformers both
    "mtp": HEAD_LAYER_COUNTS,  # Qwen3.5's, and Qwen3-Next's
}
_MODULES = {
    "last_layers": ("enorm", "hnorm", "eh_proj", "shared_head.norm"),
    "mtp": ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
}


def layer_counts(spec: ModelSpec) -> tuple[str, ...]:
    return _LAYER_COUNTS[spec.spelling.head] if spec.spelling.head else ()


def names_a_head(spec: ModelSpec) -> bool:
    """Whether the config does. transformers assumes one, and writes that down even where it drops the tensors."""
    counts = [spec.text_config[key] for key in layer_counts(spec) if spec.text_config.get(key) is not None]
    return bool(spec.spelling.head and _head_layer(spec) and (counts[0] if counts else 1))


def head_layers(names: Collection[str], spec: ModelSpec) -> int:
    """Return how many of its layers these tensors have. In the policy's numbering, only they have an `eh_proj`."""
    if not names_a_head(spec):
        return 0
    sign = "input_layernorm" if spec.spelling.head == "mtp" else "eh_proj"
    return len(list(takewhile(lambda depth: f"{_layer_name(spec, depth)}.{sign}.weight" in names, count())))


def head_prefixes(names: Collection[str], spec: ModelSpec) -> tuple[str, ...]:
    """Return how the names of its tensors begin."""
    layers = range(head_layers(names, spec))
    return tuple(MTP if spec.spelling.head == "mtp" else f"{_layer_name(spec, depth)}." for depth in layers)


def head_spec(spec: ModelSpec) -> ModelSpec:
    """As a model of its own, it has one layer."""
    layer = _head_layer(spec)
    assert layer
    return replace(spec, layers=(layer,))


def head_state(spec: ModelSpec) -> Paged:
    [state] = head_spec(spec).states
    assert isinstance(state, Paged)
    return state


def head_weights(spec: ModelSpec, depth: int = 0) -> list[Weight]:
    """Return one layer's, named as in `head_spec`. The embedding and the output layer are the policy's."""
    hidden = spec.hidden_size
    enorm, hnorm, projection, final_norm = _MODULES[spec.spelling.head or "last_layers"]
    layer_name = _layer_name(spec, depth)
    around = [
        Weight.norm("enorm.weight", enorm, hidden),
        Weight.norm("hnorm.weight", hnorm, hidden),
        Weight.plain("eh_proj.weight", projection, hidden, 2 * hidden),
        Weight.norm("final_layernorm.weight", final_norm, hidden),
    ]
    parent = "mtp" if spec.spelling.head == "mtp" else layer_name
    weights = [replace(each, source=each.source.under(parent)) for each in around]
    for each in layer_weights(head_spec(spec).layers[0], spec):
        weights.append(replace(each, name=f"decoder.layers.0.{each.name}.weight", source=each.source.under(layer_name)))
    return [replace(each, layer=len(spec.layers) + depth) for each in weights]


def _head_layer(spec: ModelSpec) -> LayerSpec | None:
    """It is like the policy's last one with attention."""
    return next((layer for layer in reversed(spec.layers) if not isinstance(layer.mixer, GatedDeltaNet)), None)


def _layer_name(spec: ModelSpec, depth: int) -> str:
    return f"mtp.layers.{depth}" if spec.spelling.head == "mtp" else f"model.layers.{len(spec.layers) + depth}"
