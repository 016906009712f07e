"""The study's runs: processes that share a device, and a folder that keeps their results."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.jobs import python
from nvfp4_rl.config.load import load_recipe

ARMS = {
    "BF16": ["precision=bf16", "rollout.exact=false"],
    "BF16, CISPO's loss": ["precision=bf16", "rollout.exact=false", "algorithm.loss=cispo"],  # W4A4's default
    "4-bit sampler": ["precision=bf16", "rollout.precision=nvfp4_rl", "rollout.exact=false"],
    "inexact W4A4": ["precision=nvfp4_rl", "rollout.exact=false", "--reverse-sums"],
    "exact W4A4": ["precision=nvfp4_rl"],
    "exact W4A4, PPO's loss": ["precision=nvfp4_rl", "algorithm.loss=ppo"],
    "exact weight-only": ["precision=nvfp4_weight_only"],
}

type Result = dict[str, list[dict[str, Any]]]  # what `stale_run` prints


@dataclass(frozen=True)
class Case:
    arm: str
    rate: float
    age: int  # of its rollouts, in steps
    seed: int

    @property
    def name(self) -> str:
        return f"{re.sub(r'\W', '-', self.arm)}-{self.rate:g}-{self.age}-{self.seed}"

    def arguments(self, prompts: int) -> list[str]:
        staleness = [f"rollout.max_staleness={self.age}", f"rollout.max_in_flight={prompts * (self.age + 1)}"]
        return [*ARMS[self.arm], f"optimizer.lr={self.rate:g}", f"seed={self.seed}", *staleness]


@dataclass(frozen=True)
class Runs:
    """Every run starts from the same weights. The runs of a seed see the same prompts."""

    recipe: str
    settings: list[str]
    folder: Path
    processes: int

    def results(self, cases: list[Case]) -> dict[Case, Result]:
        """A run that fails is reported once all others have ended, so that their results are kept."""
        self._claim_folder()
        pool = ThreadPoolExecutor(self.processes)
        runs = {case: pool.submit(self._result, case) for case in cases}
        try:
            wait(runs.values())
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would let the waiting runs start
        return {case: run.result() for case, run in runs.items()}

    def _claim_folder(self) -> None:
        """Results are found by their case alone, so a folder holds those of one recipe."""
        file = self.folder / "recipe.json"
        recipe = load_recipe(self.recipe, self.settings).model_dump_json(exclude={"output_dir"})  # which is not used
        if file.exists() and file.read_text() != recipe:
            sys.exit(f"{self.folder} holds a study with other settings. Give another --folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        file.write_text(recipe)

    def _result(self, case: Case) -> Result:
        file = self.folder / f"{case.name}.json"
        if not file.exists():
            arguments = self._with(*case.arguments(load_recipe(self.recipe, self.settings).rollout.prompts))
            file.write_text(python("-m", "benchmarks.stale_run", self.recipe, *arguments))
        return json.loads(file.read_text())

    def _with(self, *own: str) -> list[str]:
        """A command line may name a key only once."""
        return list({setting.partition("=")[0]: setting for setting in [*self.settings, *own]}.values())
