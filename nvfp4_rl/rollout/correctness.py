"""Which attempts of an evaluation are right. A reward alone does not say: it may pay for a format, or for brevity."""

import re
from collections.abc import Callable, Sequence

from nvfp4_rl.envs.scoring import Scoring
from nvfp4_rl.rollout.episodes import Trajectory

type IsRight = Callable[[Trajectory], bool]

_FIELDS = ("correct", "acc", "accuracy", "is_correct")
_GRADER = re.compile(r"(math|exact|(is_)?(right|correct(ness)?|acc(uracy)?)(_answer)?)(_reward)?(_fn|_func(tion)?)?")
_WIN_DRAW_LOSS = {1, 0, -1}


def correctness(attempts: Sequence[Trajectory], scoring: Scoring, named: str | None) -> IsRight | None:
    """Return the test for these attempts of one set, or None if nothing says which are right."""
    if named == "reward":
        return lambda attempt: attempt.reward >= 1
    if [named] == scoring.names:
        return lambda attempt: _unweighted(attempt, scoring) >= 1
    fields = [name for name in (named, *_FIELDS) if name and _numbers(attempts, name)]
    graders = [name for name in scoring.names if _GRADER.fullmatch(name)]
    if len(graders) == 1 and (scores := _numbers(attempts, graders[0])) and not any(0 < each < 1 for each in scores):
        fields += graders
    if fields:
        return lambda attempt: any(value >= 1 for value in _numbers([attempt], fields[0]))
    return by_outcome(attempts, scoring)


def by_outcome(attempts: Sequence[Trajectory], scoring: Scoring) -> IsRight | None:
    """A lone function that returns nothing but 1, 0 and -1 is taken to say right or wrong, or to name a winner."""
    if len(scoring.functions) == 1 and {_unweighted(attempt, scoring) for attempt in attempts} <= _WIN_DRAW_LOSS:
        return lambda attempt: _unweighted(attempt, scoring) == 1
    return None


def _unweighted(attempt: Trajectory, scoring: Scoring) -> float:
    return attempt.reward / (scoring.rewards[0][1] or 1) if scoring.rewards else attempt.reward


def _numbers(attempts: Sequence[Trajectory], field: str) -> list[float]:
    return [attempt.fields[field] for attempt in attempts if field in attempt.fields]
