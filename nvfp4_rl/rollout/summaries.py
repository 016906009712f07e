"""Metrics of played episodes."""

from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import Any

from nvfp4_rl.data.chat import Chat
from nvfp4_rl.rollout.episodes import Group, Trajectory

_SHOWN_EPISODES = 4


def rollout_metrics(groups: Sequence[Group], version: int) -> dict[str, Any]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    versions = [sampled_with for trajectory in trajectories for sampled_with in trajectory.versions]
    return {
        "reward": fmean(trajectory.reward for trajectory in trajectories),
        "uniform_share": fmean(group.uniform for group in groups),
        "tokens": len(versions),
        "response_length": len(versions) / len(trajectories),
        "truncated_share": fmean(trajectory.truncated for trajectory in trajectories),
        "staleness_mean": version - fmean(versions),
        "staleness_max": version - min(versions),
    }


def eval_metrics(groups: Sequence[Group], samples: int) -> dict[str, Any]:
    """A reward of 1 or more counts as correct."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    counts = [(len(attempts), sum(attempt.reward >= 1 for attempt in attempts)) for attempts in map(_attempts, groups)]
    powers = (1 << power for power in range(samples.bit_length()))
    return {
        "accuracy": fmean(correct / total for total, correct in counts),
        "reward": fmean(trajectory.reward for trajectory in trajectories),
        "response_length": fmean(len(trajectory.sampled) for trajectory in trajectories),
        "truncated_share": fmean(trajectory.truncated for trajectory in trajectories),
        "problems": len(groups),
        **{f"pass@{k}": fmean(pass_at(k, *count) for count in counts) for k in sorted({*powers, samples})},
    }


def _attempts(group: Group) -> list[Trajectory]:
    """One for each episode: that of the seat which replied first. A checker that rejects it has solved nothing."""
    return [trajectory for trajectory in group.trajectories if trajectory.opened]


def pass_at(k: int, total: int, correct: int) -> float:
    """The chance that `k` of the `total` responses, drawn without replacement, include a correct one."""
    return 1 - comb(total - correct, k) / comb(total, k)


def shown_episodes(groups: Sequence[Group], chat: Chat) -> list[dict[str, Any]]:
    return [
        {
            "held_out": group.assignment.evaluating,
            "seat": trajectory.seat,
            "prompt": chat.tokenizer.decode(trajectory.tokens[: trajectory.sampled[0]]),
            "response": chat.reply(trajectory.tokens[trajectory.sampled[0] :]),
            "answer": group.assignment.problem.answer,
            "reward": trajectory.reward,
        }
        for group in groups[:_SHOWN_EPISODES]
        for trajectory in group.trajectories[:1]
    ]
