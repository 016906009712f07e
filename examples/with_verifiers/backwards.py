"""A small `verifiers` taskset: spell a word backwards."""

from difflib import SequenceMatcher
from random import Random
from string import ascii_lowercase

import verifiers.v1 as vf

__all__ = ["Backwards"]


class Word(vf.TaskData):
    answer: str


class Spelling(vf.Task[Word]):
    @vf.reward(weight=1.0)
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply.strip(), self.data.answer).ratio()


class Backwards(vf.Taskset[Spelling, vf.TasksetConfig]):
    def load(self) -> list[Spelling]:
        words = ["".join(Random(number).choices(ascii_lowercase, k=8)) for number in range(200)]
        return [
            Spelling(Word(prompt=f"Spell {word} backwards.", answer=word[::-1]), self.config.task) for word in words
        ]
