"""Reading a run's policy one whole BF16 weight at a time, with any adapter merged into its base."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from nvfp4_rl.checkpoint.adapters import read_factors
from nvfp4_rl.checkpoint.fingerprints import fingerprint_of_whole
from nvfp4_rl.checkpoint.huggingface import huggingface_reader
from nvfp4_rl.checkpoint.megatron import is_megatron_checkpoint, megatron_reader
from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.adapters import Factors
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.families.weights import weights_of
from nvfp4_rl.model.adapter import merge

Reader = Callable[[Weight], Tensor]


@contextmanager
def plain_reader(folder: Path, spec: ModelSpec) -> Iterator[Reader]:
    if is_megatron_checkpoint(folder):
        yield megatron_reader(folder, spec)
    else:
        with huggingface_reader(folder, spec) as read:
            yield read


@contextmanager
def merging_reader(saved: Saved, adapters: Mapping[str, Factors], base: Path, spec: ModelSpec) -> Iterator[Reader]:
    with _base_reader(saved, base, spec) as read_base:

        def read(weight: Weight) -> Tensor:
            values = read_base(weight)
            if factors := adapters.get(weight.name):
                a, b = read_factors(saved.weights, weight.name, factors)
                merge(values, a, b, factors.scale, out=values)
            return values

        yield read


def check_base(saved: Saved, base: Path, spec: ModelSpec) -> None:
    """Refuse another base than the one that the adapter in `saved` was trained on."""
    with _base_reader(saved, base, spec) as read:
        for weight in weights_of(spec).values():
            read(weight)


@contextmanager
def _base_reader(saved: Saved, base: Path, spec: ModelSpec) -> Iterator[Reader]:
    with plain_reader(base, spec) as read_unchecked:

        def read(weight: Weight) -> Tensor:
            values = read_unchecked(weight)
            if fingerprint_of_whole(weight, values) != saved.state["base"][weight.name]:
                raise UserError(f"{base} is not the base that {saved.folder} was trained on: {weight.label} differs.")
            return values

        yield read
