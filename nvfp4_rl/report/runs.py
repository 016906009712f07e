"""A run's folder as a reader sees it. The run may still be going on."""

import json
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml

from nvfp4_rl.checkpoint.run_folder import GROUPS, recorded_recipe
from nvfp4_rl.config.secrets import masked
from nvfp4_rl.config.yaml_text import flatten
from nvfp4_rl.errors import UserError
from nvfp4_rl.report.run_log import Record, read_records

_SHOWN_STEPS = 5


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]  # by dotted key
    precision: dict[str, list[dict[str, Any]]]  # the modules of the trainer, and of a sampler that differs
    pretraining: list[Record]
    finetuning: list[Record]
    steps: list[Record]
    evaluations: list[Record]
    episodes: list[Record]
    groups: dict[int, list[list[Record]]]  # of some steps: each group's trajectories

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not recorded_recipe(folder).is_file():
            raise UserError(f"{folder} has no recipe.yaml. Give the output_dir of a run.")
        try:
            settings = flatten(masked(yaml.safe_load(recorded_recipe(folder).read_text(encoding="utf-8"))))
            precision = json.loads((folder / "precision.json").read_text())
        except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
            raise UserError(f"{folder}: recipe.yaml or precision.json cannot be read: {error}") from None
        pretraining, finetuning, steps, evaluations, episodes = (
            read_records(folder / f"{name}.jsonl") for name in ("pretrain", "sft", "metrics", "eval", "episodes")
        )
        return cls(settings, precision, pretraining, finetuning, steps, evaluations, episodes, _groups(folder, steps))

    @property
    def spikes(self) -> list[Record]:
        return [step for step in self.steps if step.get("spike")]


def _groups(folder: Path, steps: list[Record]) -> dict[int, list[list[Record]]]:
    """Read those of the first step, the latest, and some between them. A resumed run may have left later ones."""
    files = {step["step"]: folder / GROUPS / f"step_{step['step']:08}.jsonl" for step in steps}
    saved = [step for step, file in files.items() if file.exists()]
    places = {round(part * (len(saved) - 1) / (_SHOWN_STEPS - 1)) for part in range(_SHOWN_STEPS)} if saved else ()
    by_step = {saved[place]: read_records(files[saved[place]]) for place in sorted(places, reverse=True)}
    return {
        step: [list(group) for _, group in groupby(records, itemgetter("set", "problem"))]
        for step, records in by_step.items()
    }


def series(records: list[Record], name: str) -> list[tuple[int, float]]:
    return [(record["step"], record[name]) for record in records if record.get(name) is not None]
