"""Played episodes as text. Every rank makes the calls, since it owns some of the tokens, and rank 0 gets the text."""

from collections.abc import Mapping, Sequence
from typing import Any

from nvfp4_rl.data.chat import Chat
from nvfp4_rl.distributed.world import World
from nvfp4_rl.rollout.episodes import Group, Trajectory

_SHOWN_EPISODES = 4
_SHOWN_LABEL_CHARACTERS = 1000  # a label may be a program's tests


def shown_episodes(groups: Sequence[Group], chat: Chat, world: World) -> list[dict[str, Any]]:
    shown = [(group, trajectory) for group in groups[:_SHOWN_EPISODES] for trajectory in group.trajectories[:1]]
    owners = [trajectory.owner for _, trajectory in shown]
    return world.on_first_rank(owners, lambda place: _shown(*shown[place], chat))


def whole_groups(
    groups: Sequence[Group], advantages: Sequence[float], count: int, chat: Chat, world: World
) -> list[dict[str, Any]]:
    """One for each seat of each episode of `count` groups. `advantages` are in the order of `Group.by_seat`."""
    chosen = {group.assignment.key for group in sorted(groups, key=lambda group: group.uniform)[:count]}
    played = [(group, trajectory) for group in groups for seat in group.by_seat() for trajectory in seat]
    saved = [(*pair, each) for pair, each in zip(played, advantages, strict=True) if pair[0].assignment.key in chosen]
    owners = [trajectory.owner for _, trajectory, _ in saved]
    return world.on_first_rank(owners, lambda place: _compared(*saved[place], chat))


def saved_responses(by_set: Mapping[str, Sequence[Group]], chat: Chat, world: World) -> list[dict[str, Any]]:
    """One for each seat of each episode, with all that scoring it again takes. Those that failed are among them."""
    saved: list[tuple[Group, Trajectory, str | None]] = []
    for group in (group for groups in by_set.values() for group in groups):
        saved += [(group, trajectory, None) for trajectory in group.trajectories]
        for failure in group.failures:
            saved += [(group, seat, failure.cause) for seat in failure.trajectories if seat.loss_tokens]
    owners = [trajectory.owner for _, trajectory, _ in saved]
    return world.on_first_rank(owners, lambda place: _saved(*saved[place], chat))


def _shown(group: Group, trajectory: Trajectory, chat: Chat) -> dict[str, Any]:
    return {"held_out": group.assignment.evaluating, **_record(group, trajectory, chat), "answer": _label(group)}


def _saved(group: Group, trajectory: Trajectory, error: str | None, chat: Chat) -> dict[str, Any]:
    problem = group.assignment.problem
    replies = group.payloads[trajectory.key].replies
    own = {"replies": replies, "error": error, "answer": problem.answer, "row": problem.row}
    return _record(group, trajectory, chat) | _place_and_length(group, trajectory) | own


def _compared(group: Group, trajectory: Trajectory, advantage: float, chat: Chat) -> dict[str, Any]:
    own = {"advantage": advantage, "answer": _label(group)}
    return _record(group, trajectory, chat) | _place_and_length(group, trajectory) | own


def _place_and_length(group: Group, trajectory: Trajectory) -> dict[str, Any]:
    place = {"problem": group.assignment.number, "sample": trajectory.sample}
    return place | {"tokens": trajectory.loss_tokens, "truncated": trajectory.truncated}


def _label(group: Group) -> str:
    answer = group.assignment.problem.answer
    return "" if answer is None else str(answer)[:_SHOWN_LABEL_CHARACTERS]


def _record(group: Group, trajectory: Trajectory, chat: Chat) -> dict[str, Any]:
    """The response is all that follows the first prompt, later turns and segments included."""
    payload = group.payloads[trajectory.key]
    tokens = [token for segment in payload.segments for token in segment.tokens]
    start = payload.segments[0].loss_positions[0]
    return {
        "set": group.assignment.origin.name,
        "seat": trajectory.seat,
        "prompt": chat.tokenizer.decode(tokens[:start]),
        "response": chat.reply(tokens[start:]),
        "reward": trajectory.reward,
        "fields": trajectory.fields | payload.texts,
    }
