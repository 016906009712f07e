"""Hashes of a model's weights that are the same under any layout. Every rank must make the same calls."""

import hashlib

import torch
from torch import Tensor

from nvfp4_rl.distributed.world import World
from nvfp4_rl.model.language_model import LanguageModel


def fingerprint_of_each(model: LanguageModel, world: World) -> dict[str, str]:
    """By the weight's name."""
    local = []
    for weight, module in model.named_weights():
        if weight.kind == "routed":
            matrices = zip(model.local_experts(), module.weight, strict=True)
            local += [(weight.name, expert, digest(matrix)) for expert, matrix in matrices]
        else:
            local.append((weight.name, 0, digest(module.weight)))
    parts: dict[str, list[str]] = {}
    for name, _, part in sorted(set(world.gather(local))):
        parts.setdefault(name, []).append(part)
    return {name: _of_text(digests) for name, digests in parts.items()}


def fingerprint(model: LanguageModel, world: World) -> str:
    return _of_text(fingerprint_of_each(model, world))


def dense_probe(model: LanguageModel, world: World) -> str:
    """What a checkpoint of format version 1 has in place of `fingerprint`."""
    probes = [
        (w.name, module.weight.flatten()[:64].tolist()) for w, module in model.named_weights() if w.kind == "other"
    ]
    return _of_text(sorted(dict(world.gather(probes)).items()))


def digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data).hexdigest()


def _of_text(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
