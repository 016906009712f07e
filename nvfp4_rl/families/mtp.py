"""The head for multi-token prediction that some checkpoints have after the policy's last layer."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count, takewhile

from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.families.weights import layer_weights

LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")  # engines read the first, and transformers both


def names_a_head(spec: ModelSpec) -> bool:
    """Whether the config does. transformers assumes one, and writes that down even where it drops the tensors."""
    counts = [spec.config[key] for key in LAYER_COUNTS if spec.config.get(key) is not None]
    return spec.spelling.has_drafting_layers and bool(counts[0] if counts else 1)


def head_layers(names: Collection[str], spec: ModelSpec) -> tuple[str, ...]:
    """Return how the names of each of its layers' tensors begin. These have a projection that no other layer has."""
    prefixes = (f"model.layers.{number}." for number in count(len(spec.layers)))
    return tuple(takewhile(lambda prefix: f"{prefix}eh_proj.weight" in names, prefixes)) if names_a_head(spec) else ()


def head_spec(spec: ModelSpec) -> ModelSpec:
    """As a model of its own, it has one layer like the policy's last."""
    return replace(spec, layers=spec.layers[-1:])


def head_weights(spec: ModelSpec, depth: int = 0) -> list[Weight]:
    """Return one layer's, named as in `head_spec`. The embedding and the output layer are the policy's."""
    hidden = spec.hidden_size
    number = len(spec.layers) + depth
    around = [
        Weight.plain("enorm.weight", "enorm", hidden),
        Weight.plain("hnorm.weight", "hnorm", hidden),
        Weight.plain("eh_proj.weight", "eh_proj", hidden, 2 * hidden),
        Weight.plain("final_layernorm.weight", "shared_head.norm", hidden),
    ]
    within = [
        replace(each, name=f"decoder.layers.0.{each.name}.weight") for each in layer_weights(spec.layers[-1], spec)
    ]
    return [replace(each, source=each.source.under(f"model.layers.{number}"), layer=number) for each in around + within]
