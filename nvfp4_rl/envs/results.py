"""What a user's function returned, checked and reduced to plain values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from nvfp4_rl.errors import UserError
from nvfp4_rl.text import well_formed

type Fields = dict[str, float | str]  # numbers are averaged in the metrics, and texts are saved with the response

_LARGEST = 1e30  # so that sums stay finite, in FP32 too
_A_NUMBER = f"a finite number within ±{_LARGEST:g}"


@dataclass(frozen=True)
class Result:
    rewards: dict[str, float]  # by seat
    fields: Fields = field(default_factory=dict)


@dataclass(frozen=True)
class Unscored:
    """No reward function applies to the response. It is left out of its group, whatever `data.on_error` says."""

    cause: str = "every reward function returned None."


@dataclass(frozen=True)
class Ending:
    """What an environment returned. Only the sampler knows the seats, since some play through the endpoint."""

    values: float | Fields  # one reward for all seats, or rewards and fields by their names
    shown: str

    @classmethod
    def of(cls, returned: Any) -> "Ending":
        shown = f"{returned!r:.200}"
        if isinstance(returned, Mapping):
            return cls(plain_fields(returned), shown)
        if (reward := finite(returned)) is None:
            raise UserError(f"an episode needs {_A_NUMBER} as its reward, and it returned {shown}.")
        return cls(reward, shown)

    def result(self, seats: Collection[str]) -> Result:
        if not seats:
            raise UserError("the environment ended an episode without giving the policy a turn.")
        if not isinstance(self.values, dict):
            return Result(dict.fromkeys(seats, self.values))
        rewards = {}
        for seat in seats:
            if not isinstance(reward := self.values.get(str(seat)), float):
                raise UserError(f"seat '{seat}' needs {_A_NUMBER} as its reward, and it returned {self.shown}.")
            rewards[seat] = reward
        return Result(rewards, {name: value for name, value in self.values.items() if name not in map(str, seats)})


def score_and_fields(returned: Any) -> tuple[float, Fields]:
    """Split what a reward returned: a number, or a dict that has one under `score`."""
    fields = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
    score = finite(fields.pop("score", None))
    if score is None:
        raise UserError(f"a reward needs {_A_NUMBER}, or a dict with one under 'score', not {returned!r:.200}.")
    return score, plain_fields(fields)


def plain_fields(values: Mapping[Any, Any]) -> Fields:
    numbers = {name: finite(value) for name, value in values.items() if value is not None}
    return {well_formed(str(name)): str(values[name]) if each is None else each for name, each in numbers.items()}


def finite(value: Any) -> float | None:
    """Return the value as a float within the bound on rewards, or None.

    Numbers of NumPy and PyTorch count, and texts do not.
    """
    if isinstance(value, str) or not isinstance(value, SupportsFloat):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # such as an array of several
        return None
    return number if abs(number) <= _LARGEST else None
