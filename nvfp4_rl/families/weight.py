"""One parameter of a model, and the Hugging Face tensors that it is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

EMBEDDING = "embedding.word_embeddings.weight"

# "dense" is a dense model's MLP, "first_dense" one before a model's experts, and "attention" a mixer's projection.
Part = Literal["routed", "dense", "shared", "first_dense", "attention", "other"]
# The last part of a Hugging Face name.
Role = Literal["weight", "bias", "e_score_correction_bias", "A_log", "dt_bias", "sinks"]


@dataclass(frozen=True)
class Published:
    """The Hugging Face modules, in Qwen's spelling, whose matrices make up one of our parameters."""

    name: str  # for all of them together
    parts: tuple[tuple[str, int], ...]  # each module, and its rows
    runs: int = 1  # each part is cut into this many runs of rows, and ours has the parts' runs in turn
    order: tuple[range, ...] = ()  # of those rows, if ours has them in yet another
    is_convolution: bool = False  # then each row has an axis of 1 before its taps

    @classmethod
    def whole(cls, module: str, rows: int) -> "Published":
        return cls(module, ((module, rows),))

    def under(self, parent: str) -> "Published":
        parts = tuple((f"{parent}.{part}", rows) for part, rows in self.parts)
        return replace(self, name=f"{parent}.{self.name}", parts=parts)


def sorted_pieces(first: int, repeats: int, sizes: Sequence[int]) -> list[tuple[range, ...]]:
    """Rows from `first` on repeat a pattern of pieces with these sizes. Return where each kind of piece lies."""
    period = sum(sizes)
    starts = (first + sum(sizes[:kind]) for kind in range(len(sizes)))
    return [
        tuple(range(row, row + size) for row in range(start, start + repeats * period, period))
        for start, size in zip(starts, sizes, strict=True)
    ]


@dataclass(frozen=True)
class Weight:
    """One parameter of the whole model, before any parallelism."""

    name: str  # in our model, with the layer's global number
    shape: tuple[int, ...]
    source: Published
    part: Part = "other"  # of the model, for the precision policy and adapters to select by
    is_quantizable: bool = False
    is_routed: bool = False  # it has a matrix for each routed expert, and ranks may each hold some of those
    layer: int | None = None
    role: Role = "weight"
    is_norm: bool = False  # of the model's own kind: see `ModelSpec.norm_offset`

    @classmethod
    def plain(cls, name: str, module: str, *shape: int, part: Part = "other") -> "Weight":
        """Return one that is a single Hugging Face module's."""
        return cls(name, shape, Published.whole(module, shape[0]), part)

    @classmethod
    def norm(cls, name: str, module: str, size: int) -> "Weight":
        return replace(cls.plain(name, module, size), is_norm=True)

    @classmethod
    def vector(cls, name: str, module: str, size: int, role: Role) -> "Weight":
        return replace(cls.plain(name, module, size), role=role)

    @property
    def is_stacked(self) -> bool:
        """Whether it has a first axis of experts, as every MLP's has, a lone one's too."""
        return len(self.shape) == 3

    @property
    def has_expert_axis(self) -> bool:
        """The routed experts' biases have one too."""
        return self.is_stacked or self.is_routed

    @property
    def is_fixed(self) -> bool:
        """Whether it is never trained and stays in FP32. BF16 would change a router's choices, or a rate of decay."""
        return self.role in ("e_score_correction_bias", "A_log")

    @property
    def is_matrix(self) -> bool:
        return self.role == "weight" and len(self.shape) > 1

    def start_value(self, norm_offset: float) -> float:
        """Return what a random model fills it with, unless it is a matrix."""
        if self.role == "dt_bias":
            return -3.0  # a state then keeps a token for about 20 steps
        return 1.0 - norm_offset * self.is_norm if self.role == "weight" else 0.0

    @property
    def is_main_expert(self) -> bool:
        """Whether `precision.experts` and a range of layers reach it."""
        return self.part in ("routed", "dense")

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
