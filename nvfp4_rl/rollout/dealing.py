"""Spreading a prompt's samples over the samplers. Lengths go with the prompt, so whole ones leave some ranks idle."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nvfp4_rl.rollout.episodes import Assignment, Group


class Dealer:
    def __init__(self, samplers: int, together: Callable[[Assignment], int]) -> None:
        """`together` gives the fewest of an assignment's samples that should share a sampler."""
        self._samplers = samplers
        self._together = together
        self._next = 0  # the sampler that wins a tie
        self._arrived: dict[tuple[bool, str, int], list[Group]] = {}

    def deal(self, assignments: Sequence[Assignment], in_turn: bool = False) -> list[list[Assignment]]:
        """Return each sampler's pieces, in the order given. `in_turn` goes on where the last call ended."""
        if self._samplers == 1:
            return [list(assignments)]
        pieces = [piece for assignment in assignments for piece in self._pieces(assignment)]
        first = self._next if in_turn else 0
        loads = {(first + offset) % self._samplers: 0 for offset in range(self._samplers)}
        hands: list[list[int]] = [[] for _ in loads]
        for place in sorted(range(len(pieces)), key=lambda place: -len(pieces[place].to_play)):
            sampler = min(loads, key=loads.__getitem__)
            hands[sampler].append(place)
            loads[sampler] += len(pieces[place].to_play)
            self._next = sampler + 1
        return [[pieces[place] for place in sorted(hand)] for hand in hands]

    def joined(self, pieces: Sequence[Group]) -> list[Group]:
        """Return the groups that these pieces complete."""
        groups = []
        for piece in pieces:
            whole = replace(piece.assignment, piece=None)
            key = whole.key
            self._arrived.setdefault(key, []).append(piece)
            if sum(len(each.assignment.to_play) for each in self._arrived[key]) == whole.samples:
                parts = sorted(self._arrived.pop(key), key=lambda part: part.assignment.to_play.start)
                trajectories = [trajectory for part in parts for trajectory in part.trajectories]
                groups.append(Group(whole, trajectories, [failure for part in parts for failure in part.failures]))
        return groups

    def _pieces(self, assignment: Assignment) -> list[Assignment]:
        """Equal ones, and no more of them than there are samplers."""
        samples = assignment.samples
        least = min(max(self._together(assignment), -(-samples // self._samplers)), samples)
        size = next(size for size in range(least, samples + 1) if samples % size == 0)
        return [replace(assignment, piece=range(start, start + size)) for start in range(0, samples, size)]
