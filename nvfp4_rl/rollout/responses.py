"""What a loop of the user's own gets from `sample` and `play`, and what it gives back to train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from nvfp4_rl.engine.requests import KeptSets
from nvfp4_rl.envs.problem import Reply
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.episodes import Segment

_GIVEN_COLUMNS = ("old", "sequence")


@dataclass(frozen=True)
class Context:
    """One sequence for the trainer."""

    tokens: np.ndarray
    loss_positions: np.ndarray
    routes: np.ndarray | None = None
    kept: KeptSets | None = None

    @classmethod
    def of(cls, segment: Segment) -> Self:
        routes = np.stack(segment.routes) if segment.routes else None
        kept = segment.kept if segment.kept.sizes else None
        return cls(np.array(segment.tokens), np.array(segment.loss_positions), routes, kept)


@dataclass(frozen=True, eq=False)
class Example:
    """Tokens to train on, with their contexts. Each of its `columns` has a value for each of its `tokens`."""

    contexts: Sequence[Context] = field(repr=False)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    step: int | None = None  # of the weights that sampled it, if it has the column `old`

    @property
    def tokens(self) -> list[int]:
        return [token for each in self.contexts for token in each.tokens[each.loss_positions].tolist()]

    def with_columns(self, **columns: Any) -> Self:
        """Each keyword gives a number for all tokens, or one for each."""
        count = sum(len(each.loss_positions) for each in self.contexts)
        added = {name: _column(name, values, count) for name, values in columns.items()}
        return replace(self, columns={**self.columns, **added})


@dataclass(frozen=True, eq=False)
class Response:
    """What the policy wrote for a prompt, or in one seat of an episode.

    Attributes:
        replies: one for each of its turns.
        tokens: those that the policy chose, with the one that ends a turn.
        logprobs: of each of those.
        truncated: whether a limit on its length ended a reply.
        reward: from `play`, and None from `sample`.
        fields: what else the reward or environment returned.
        sample: which of its problem's episodes it is from.
    """

    replies: list[Reply]
    tokens: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    truncated: bool
    reward: float | None
    fields: dict[str, Any]
    seat: str
    sample: int
    bare: Example = field(repr=False)

    @property
    def text(self) -> Reply:
        """Its last reply."""
        return self.replies[-1]

    def example(self, **columns: Any) -> Example:
        """Return it for training. Each keyword becomes a column: a number for all tokens, or one for each."""
        return self.bare.with_columns(**columns)


def _column(name: str, values: Any, count: int) -> np.ndarray:
    if name in _GIVEN_COLUMNS:
        raise UserError(f"the policy gives the column '{name}' itself. Choose another name.")
    column = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    if column.shape not in ((), (count,)) or not all(isinstance(each, int | float | np.number) for each in column.flat):
        raise UserError(f"'{name}' must be a number, or one for each of the {count} tokens, not {values!r:.100}.")
    column = column.astype(np.float32)
    if not np.isfinite(column).all():
        raise UserError(f"'{name}' must be finite, not {values!r:.100}.")
    return np.full(count, column)
