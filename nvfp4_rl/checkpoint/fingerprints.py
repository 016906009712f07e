"""Hashes of a model's weights that are the same under any layout. Every rank must make the same calls."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from nvfp4_rl.config.migrations import REFERENCE_PROBE
from nvfp4_rl.distributed.world import World
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.language_model import LanguageModel

REFERENCE = "the KL reference"  # the name of its fingerprint in a checkpoint
_THREADS = 8  # one hashes less than 2 GB a second


def fingerprint_of_each(model: LanguageModel, world: World) -> dict[str, str]:
    """Return each weight's fingerprint, by its name. With an adapter, these are the base's."""
    matrices = {}
    for weight, module in model.named_weights():
        first = model.local_experts().start if weight.is_routed else 0
        for expert, matrix in enumerate(_matrices(weight, module.weight), first):
            matrices[weight.name, expert] = matrix
    with ThreadPoolExecutor(_THREADS) as threads:
        local = list(zip(matrices, threads.map(digest, matrices.values()), strict=True))
    parts: dict[str, list[str]] = {}
    for (name, _), part in sorted(set(world.gather(local))):
        parts.setdefault(name, []).append(part)
    return {name: _of_text(digests) for name, digests in parts.items()}


def fingerprint_of_whole(weight: Weight, values: Tensor) -> str:
    """Return the same fingerprint for one weight that is read without a model."""
    return _of_text([digest(matrix) for matrix in _matrices(weight, values)])


def fingerprint(model: LanguageModel, world: World) -> str:
    return _of_text(fingerprint_of_each(model, world))


def reference_fingerprints(model: LanguageModel, world: World) -> dict[str, str]:
    """Return a KL reference's fingerprints, by every name that a checkpoint may have one under."""
    return {REFERENCE: fingerprint(model, world), REFERENCE_PROBE: _dense_probe(model, world)}


def _dense_probe(model: LanguageModel, world: World) -> str:
    probes = [
        (w.name, module.weight.flatten()[:64].tolist()) for w, module in model.named_weights() if not w.is_stacked
    ]
    return _of_text(sorted(dict(world.gather(probes)).items()))


def digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data).hexdigest()


def _matrices(weight: Weight, values: Tensor) -> list[Tensor]:
    return list(values) if weight.is_routed else [values]


def _of_text(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
