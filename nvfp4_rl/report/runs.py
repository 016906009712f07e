"""A run's folder as a reader sees it. The run may still be going on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nvfp4_rl.checkpoint.run_folder import recorded_recipe
from nvfp4_rl.config.secrets import masked
from nvfp4_rl.config.yaml_text import flatten
from nvfp4_rl.errors import UserError
from nvfp4_rl.report.run_log import Record, read_records


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]  # by dotted key
    precision: dict[str, list[dict[str, Any]]]  # the modules of the trainer, and of a sampler that differs
    pretraining: list[Record]
    steps: list[Record]
    evaluations: list[Record]
    episodes: list[Record]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not recorded_recipe(folder).is_file():
            raise UserError(f"{folder} has no recipe.yaml. Give the output_dir of a run.")
        try:
            settings = flatten(masked(yaml.safe_load(recorded_recipe(folder).read_text(encoding="utf-8"))))
            precision = json.loads((folder / "precision.json").read_text())
        except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
            raise UserError(f"{folder}: recipe.yaml or precision.json cannot be read: {error}") from None
        logs = (read_records(folder / f"{name}.jsonl") for name in ("pretrain", "metrics", "eval", "episodes"))
        return cls(settings, precision, *logs)

    @property
    def spikes(self) -> list[Record]:
        return [step for step in self.steps if step.get("spike")]


def series(records: list[Record], name: str) -> list[tuple[int, float]]:
    return [(record["step"], record[name]) for record in records if record.get(name) is not None]
