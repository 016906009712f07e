"""Metrics of played episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import comb
from statistics import fmean
from typing import Any

from nvfp4_rl.errors import SettingError, did_you_mean
from nvfp4_rl.rollout.correctness import IsRight, by_outcome, correctness
from nvfp4_rl.rollout.episodes import Group, Trajectory

_COUNTS = ("problems", "failed_episodes")
_MOST_SOURCES = 64  # a column with more tells rows apart, and not benchmarks


def rollout_metrics(groups: Sequence[Group], version: int) -> dict[str, Any]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    versions = sum((trajectory.versions for trajectory in trajectories), Counter[int]())
    named = [group for group in groups if group.assignment.origin.name]
    return {
        **_rewards(trajectories),
        **_means((f"set_reward/{g.assignment.origin.name}", t.reward) for g in named for t in g.trajectories),
        "uniform_share": fmean(group.uniform for group in groups),
        "tokens": versions.total(),
        # An estimate. The learner's exact figure replaces it, if the trainer has run every sample.
        "entropy": -sum(trajectory.logprob for trajectory in trajectories) / versions.total(),
        "response_length": versions.total() / len(trajectories),
        "truncated_share": fmean(trajectory.truncated for trajectory in trajectories),
        "tokens_per_pass": _tokens_per_pass(trajectories),
        "staleness_mean": version - fmean(versions.keys(), weights=versions.values()),
        "staleness_max": version - min(versions),
    }


def eval_metrics(by_set: Mapping[str, Sequence[Group]], correct: str | None = None) -> dict[str, Any]:
    """Each named set has its figures as `FIGURE/NAME`, and so has each `data_source` of a set with several.

    The plain figures are the means over sets, or the counts' sums. `correct` is the key `eval.correct`.
    """
    figures = {name: _set_metrics(groups, correct) for name, groups in by_set.items()}
    metrics = {}
    for key in next(iter(figures.values())):
        values = [own[key] for own in figures.values() if key in own]
        if len(values) == len(figures):
            metrics[key] = sum(values) if key in _COUNTS else fmean(values)
    for name, groups in by_set.items():
        for source, part in _by_source(groups).items():
            figures[f"{name}/{source}" if name else source] = _set_metrics(part, correct)
    return metrics | {f"{key}/{name}": value for name, own in figures.items() if name for key, value in own.items()}


def check_names_a_figure(correct: str | None, by_set: Mapping[str, Sequence[Group]]) -> None:
    groups = [group for groups in by_set.values() for group in groups]
    names = {"reward", *(name for group in groups for name in group.assignment.origin.scoring.names)}
    names |= {name for group in groups for trajectory in group.trajectories for name in trajectory.fields}
    if correct and correct not in names:
        known = f"The rewards' functions and fields are {', '.join(sorted(names))}."
        raise SettingError("eval.correct", f"there is no '{correct}'. {known}{did_you_mean(correct, names)}")


def pass_at(k: int, total: int, correct: int) -> float:
    """The chance that `k` of the `total` responses, drawn without replacement, include a correct one."""
    return 1 - comb(total - correct, k) / comb(total, k)


def _by_source(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """verl's files hold several benchmarks, which this column tells apart."""
    parts = defaultdict(list)
    for group in groups:
        if source := group.assignment.problem.row.get("data_source"):
            parts[str(source)].append(group)
    scored = {source: part for source, part in parts.items() if any(group.trajectories for group in part)}
    return scored if 1 < len(parts) <= _MOST_SOURCES else {}


def _set_metrics(groups: Sequence[Group], correct: str | None) -> dict[str, Any]:
    """An episode's attempt is that of the seat which replied first. A checker that rejects it has solved nothing."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    samples = groups[0].assignment.samples
    scoring = groups[0].assignment.origin.scoring
    is_right = correctness([trajectory for trajectory in trajectories if trajectory.opened], scoring, correct)
    metrics = {
        **_successes([[t for t in group.trajectories if t.opened] for group in groups], samples, is_right),
        **_rewards(trajectories),
        "response_length": fmean(trajectory.loss_tokens for trajectory in trajectories),
        "truncated_share": fmean(trajectory.truncated for trajectory in trajectories),
        "tokens_per_pass": _tokens_per_pass(trajectories),
        "problems": len(groups),
        "failed_episodes": sum(len(group.failures) for group in groups),
    }
    for seat in _several_seats(trajectories):
        wins = by_outcome([trajectory for trajectory in trajectories if trajectory.seat == seat], scoring)
        own = _successes([[t for t in group.trajectories if t.seat == seat] for group in groups], samples, wins)
        metrics |= {f"seat_{key}/{seat}": value for key, value in own.items()}
    return metrics


def _successes(attempts: Sequence[Sequence[Trajectory]], samples: int, is_right: IsRight | None) -> dict[str, float]:
    """`attempts` are by problem. pass@k is over the problems that have k."""
    if is_right is None:
        return {}
    counts = [(len(each), sum(map(is_right, each))) for each in attempts if each]
    sizes = sorted({*(1 << power for power in range(samples.bit_length())), samples})
    passes = _means((f"pass@{k}", pass_at(k, total, correct)) for k in sizes for total, correct in counts if total >= k)
    return {"accuracy": fmean(correct / total for total, correct in counts), **passes}


def _rewards(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """A further field is averaged over the episodes that have a number for it."""
    fields = (field for trajectory in trajectories if trajectory.opened for field in trajectory.fields.items())
    seats = _several_seats(trajectories)
    return {
        "reward": fmean(trajectory.reward for trajectory in trajectories),
        **_means((f"reward/{name}", value) for name, value in fields),
        **_means((f"seat_reward/{t.seat}", t.reward) for t in trajectories if t.seat in seats),
    }


def _tokens_per_pass(trajectories: Sequence[Trajectory]) -> float:
    return sum(each.loss_tokens for each in trajectories) / max(sum(each.passes for each in trajectories), 1)


def _several_seats(trajectories: Sequence[Trajectory]) -> list[str]:
    seats = sorted({trajectory.seat for trajectory in trajectories})
    return seats if len(seats) > 1 else []


def _means(named_values: Iterable[tuple[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in named_values:
        values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
