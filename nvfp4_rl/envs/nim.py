"""A game for two seats: take 1, 2 or 3 stones in turn, and whoever takes the last one wins.

A seat sees the pile as `07>` and replies with a digit. An illegal move loses.
"""

from random import Random
from typing import Literal

from nvfp4_rl.envs.environments import Game, Turn
from nvfp4_rl.envs.problem import Problem

_PILES = range(5, 16)
_SEATS = ("first", "second")


def play(problem: Problem, rng: Random, opponent: Literal["policy", "random"] = "policy") -> Game:
    """Play one game. The policy takes both seats, or one of them against random legal moves."""
    if opponent not in ("policy", "random"):
        raise ValueError(f"opponent must be 'policy' or 'random', not {opponent!r}")
    random_seat = rng.randrange(2) if opponent == "random" else None
    pile = int(str(problem.prompt))
    mover = 0
    while True:
        moves = _legal_moves(pile)
        move = rng.choice(moves) if mover == random_seat else (yield Turn(_view(pile), _SEATS[mover])).strip()
        if move not in moves or not (pile := pile - int(move)):
            winner = mover if move in moves else 1 - mover
            return {seat: float(number == winner) for number, seat in enumerate(_SEATS) if number != random_seat}
        mover = 1 - mover


def problems(split: str) -> list[Problem]:
    """Return the openings, which every split shares: the test is the opponent, not the pile."""
    return [Problem(str(pile), "") for pile in _PILES]


def document(rng: Random) -> list[tuple[str, str]]:
    """One seat's turns in a game of random moves: this teaches the rules, and no strategy."""
    pile = rng.choice(_PILES)
    turns = []
    while pile:
        turns.append((_view(pile), move := rng.choice(_legal_moves(pile))))
        pile -= int(move)
    return turns[rng.randrange(2) :: 2]


def _legal_moves(pile: int) -> list[str]:
    return list("123"[:pile])


def _view(pile: int) -> str:
    return f"{pile:02}>"
