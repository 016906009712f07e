"""What a reward that waits adds to a rollout of 256 samples, on a CPU."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.jobs import train
from benchmarks.tables import Row, print_table

_SETTINGS = [
    "steps=4",
    "pretrain.steps=0",
    "eval.prompts=1",
    "launch.device=cpu",
    "rollout.prompts=32",
    "rollout.samples=8",
]
_REWARDS = {
    "returns at once": ("instant", []),
    "sleeps 1 s": ("sleeping", []),
    "sleeps 1 s, async": ("awaiting", []),
    "sleeps 1 s, `concurrency: 256`": ("sleeping", ["data.concurrency=256"]),
    "TRL's form, gathers a sleep of 1 s for each": ("gathering", []),
}


def instant(response: str, answer: str) -> float:
    return len(response) % 2


def sleeping(response: str, answer: str) -> float:
    time.sleep(1)
    return instant(response, answer)


async def awaiting(response: str, answer: str) -> float:
    await asyncio.sleep(1)
    return instant(response, answer)


async def gathering(completions: list[str], **kwargs: Any) -> list[float]:
    return await asyncio.gather(*(awaiting(completion, "") for completion in completions))


def _rows(folder: Path) -> Iterator[Row]:
    for number, (name, (function, settings)) in enumerate(_REWARDS.items()):
        reward = f"data.reward={__file__}:{function}"
        run = train("quickstart.yaml", folder / str(number), [*_SETTINGS, reward, *settings])
        first, *later = (step["seconds_rollout"] for step in run.steps)
        yield {"The reward": name, "First rollout, s": first, "Later ones, s": fmean(later)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table("rewards", _rows(Path(scratch)))
