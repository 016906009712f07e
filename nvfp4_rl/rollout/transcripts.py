"""Played episodes as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nvfp4_rl.data.chat import Chat
from nvfp4_rl.rollout.episodes import Group, Trajectory

_SHOWN_EPISODES = 4
_SHOWN_LABEL_CHARACTERS = 1000  # a label may be a program's tests


def shown_episodes(groups: Sequence[Group], chat: Chat) -> list[dict[str, Any]]:
    shown = []
    for group in groups[:_SHOWN_EPISODES]:
        answer = group.assignment.problem.answer
        label = "" if answer is None else str(answer)[:_SHOWN_LABEL_CHARACTERS]
        for trajectory in group.trajectories[:1]:
            shown.append({"held_out": group.assignment.evaluating, **_record(group, trajectory, chat), "answer": label})
    return shown


def saved_responses(by_set: Mapping[str, Sequence[Group]], chat: Chat) -> Iterator[dict[str, Any]]:
    """One for each seat of each episode, with all that scoring it again takes. Those that failed are among them."""
    for group in (group for groups in by_set.values() for group in groups):
        problem = group.assignment.problem
        errors: list[tuple[Trajectory, str | None]] = [(trajectory, None) for trajectory in group.trajectories]
        errors += [(seat, failure.cause) for failure in group.failures for seat in failure.trajectories if seat.sampled]
        for trajectory, error in errors:
            yield _record(group, trajectory, chat) | {
                "problem": group.assignment.number,
                "sample": trajectory.sample,
                "replies": trajectory.replies,
                "tokens": len(trajectory.sampled),
                "truncated": trajectory.truncated,
                "error": error,
                "answer": problem.answer,
                "row": problem.row,
            }


def _record(group: Group, trajectory: Trajectory, chat: Chat) -> dict[str, Any]:
    """The response is all that follows the first prompt, later turns included."""
    start = trajectory.sampled[0]
    return {
        "set": group.assignment.origin.name,
        "seat": trajectory.seat,
        "prompt": chat.tokenizer.decode(trajectory.tokens[:start]),
        "response": chat.reply(trajectory.tokens[start:]),
        "reward": trajectory.reward,
        "fields": trajectory.fields,
    }
