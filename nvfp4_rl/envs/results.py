"""What a user's function returned, checked and reduced to plain values."""

from collections.abc import Mapping, Sequence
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


def episode_result(returned: Any, seats: Sequence[str]) -> Result:
    if not seats:
        raise UserError("the environment ended an episode without giving the policy a turn.")
    if not isinstance(returned, Mapping):
        if finite(returned) is None:
            raise UserError(f"an episode needs {_A_NUMBER} as its reward, and it returned {returned!r:.200}.")
        returned = dict.fromkeys(seats, returned)
    rewards = {}
    for seat in seats:
        reward = finite(returned.get(seat))
        if reward is None:
            raise UserError(f"seat '{seat}' needs {_A_NUMBER} as its reward, and it returned {returned!r:.200}.")
        rewards[seat] = reward
    return Result(rewards, plain_fields({name: value for name, value in returned.items() if name not in seats}))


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
