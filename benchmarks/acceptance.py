"""Run an `nvfp4-rl` command of one rank, and count how many of its drafts were accepted.

The sampler takes no drafts where they cost more than they save, so `tokens_per_pass` says little about a drafter.
"""

import argparse
import json
import sys
import time
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.engine import draft_count

_PARTS = 5


class _Step(NamedTuple):
    sequences: int
    drafts: int  # for each
    checked: int  # up to each sequence's first wrong one
    accepted: int


class Tally(draft_count.DraftCount):
    """Also counts what its choices came to. With `fixed`, it always chooses that number."""

    def __init__(self, most: int, fixed: int | None = None) -> None:
        super().__init__(most)
        self.fixed = fixed
        self.steps: list[_Step] = []

    def choose(self) -> int:
        return super().choose() if self.fixed is None else min(self.fixed, self.most)

    def observe(self, batch: int, count: int, accepted: list[int], seconds: float | None) -> None:
        super().observe(batch, count, accepted, seconds)
        total = sum(accepted)
        self.steps.append(_Step(len(accepted), count, total + len(accepted) - accepted.count(count), total))

    def acceptance(self, part: slice = slice(None)) -> float:
        """Return how often a draft was right when all before it were."""
        steps = self.steps[part]
        return sum(step.accepted for step in steps) / max(sum(step.checked for step in steps), 1)

    def tokens_per_pass(self) -> float:
        return 1 + sum(step.accepted for step in self.steps) / self._passes()

    def drafts_per_pass(self) -> float:
        return sum(step.drafts * step.sequences for step in self.steps) / self._passes()

    def _passes(self) -> int:
        return max(sum(step.sequences for step in self.steps), 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.acceptance", description=__doc__)
    parser.add_argument("--drafts", type=int, help="take this many in every pass, whatever they cost")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: eval RECIPE eval.temperature=1")
    arguments = parser.parse_args()
    tallies = []

    def counting(most: int) -> Tally:
        tallies.append(Tally(most, arguments.drafts))
        return tallies[-1]

    start = time.perf_counter()
    # The command imports the sampler, and so takes this class, only after it has set the libraries' variables.
    assert "nvfp4_rl.engine.sampler" not in sys.modules
    with patch.object(draft_count, "DraftCount", counting):
        status = nvfp4_rl(arguments.command)
    result: dict[str, object] = {"seconds": time.perf_counter() - start}
    for tally in tallies:
        ends = [len(tally.steps) * part // _PARTS for part in range(_PARTS + 1)]
        result |= {
            "acceptance": tally.acceptance(),
            "in each fifth of the decoding steps": [tally.acceptance(slice(*part)) for part in pairwise(ends)],
            "drafts a pass": tally.drafts_per_pass(),
            "tokens a pass": tally.tokens_per_pass(),
        }
    print(json.dumps(result))
    sys.exit(status)


if __name__ == "__main__":
    main()
