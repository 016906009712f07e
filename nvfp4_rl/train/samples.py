"""What the trainer runs: sequences with a loss on some of their tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.engine.requests import KeptSets
from nvfp4_rl.rollout.episodes import Group, Segment, Trajectory
from nvfp4_rl.rollout.prefixes import Prefix, prefix_of
from nvfp4_rl.rollout.responses import Context


@dataclass
class Sample:
    tokens: np.ndarray
    loss_positions: np.ndarray  # the places in `tokens` that get a loss; never 0
    columns: dict[str, Tensor] = field(default_factory=dict)  # a value for each of those
    routes: np.ndarray | None = None  # [len(tokens) - 1, layers, top_k]
    kept: KeptSets | None = None  # for each of the `loss_positions`, the tokens that it is normalized over


class SampleHeader(NamedTuple):
    length: int
    loss_tokens: int
    prefix: Prefix | None = None
    owner: int | None = None  # the rank that has the sample, or None if every rank has


@dataclass(frozen=True)
class Samples:
    """Numbered samples. Every rank has all their headers, and only its `own` samples."""

    headers: list[SampleHeader]
    own: dict[int, Sample]

    @classmethod
    def of(cls, samples: "AnySamples") -> "Samples":
        """Take a plain list for samples that every rank has."""
        if isinstance(samples, Samples):
            return samples
        return cls([_header_of(each) for each in samples], dict(enumerate(samples)))

    @classmethod
    def of_segments(cls, trajectories: Iterable[tuple[Group, Trajectory]]) -> "Samples":
        """Return one for each segment, with the columns `sampler_logprobs` and `version`."""
        samples = cls([], {})
        for group, trajectory in trajectories:
            if payload := group.payloads.get(trajectory.key):
                samples.own.update(enumerate(map(_sample_of, payload.segments), len(samples)))
            samples.headers.extend(SampleHeader(*each, trajectory.owner) for each in trajectory.segments)
        return samples

    def __len__(self) -> int:
        return len(self.headers)

    @property
    def loss_tokens(self) -> Tensor:
        return torch.tensor([header.loss_tokens for header in self.headers])

    def select(self, numbers: Sequence[int]) -> "Samples":
        """Return these, numbered anew. They are the same objects, so a column that is set on them is set here too."""
        own = {place: self.own[number] for place, number in enumerate(numbers) if number in self.own}
        return Samples([self.headers[number] for number in numbers], own)

    def set_column(self, name: str, values: Sequence[Tensor] | Tensor) -> None:
        """Give each sample a value for every token, or one for all its tokens."""
        for number, sample in self.own.items():
            sample.columns[name] = values[number].float().expand(len(sample.loss_positions))

    def bare(self) -> "Samples":
        """Return them without columns or kept sets, and free to choose their own routes."""
        return Samples(self.headers, {n: Sample(each.tokens, each.loss_positions) for n, each in self.own.items()})


type AnySamples = Samples | Sequence[Sample]


def _header_of(sample: Sample) -> SampleHeader:
    first_loss = int(sample.loss_positions.min(initial=len(sample.tokens) - 1))
    return SampleHeader(
        len(sample.tokens), len(sample.loss_positions), prefix_of(sample.tokens, first_loss, sample.routes)
    )


def _sample_of(segment: Segment) -> Sample:
    columns = {"sampler_logprobs": torch.tensor(segment.logprobs), "version": torch.tensor(segment.versions)}
    context = Context.of(segment)
    return Sample(context.tokens, context.loss_positions, columns, context.routes, context.kept)
