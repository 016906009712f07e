"""One HTML page that compares runs. It has no script and loads nothing."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from nvfp4_rl.precision.table import COLUMNS, module_rows
from nvfp4_rl.report.charts import Line, chart, color
from nvfp4_rl.report.run_log import Record
from nvfp4_rl.report.runs import Run, series

_RECENT_STEPS = 10


def render(folders: Sequence[Path]) -> str:
    by_folder = {folder.resolve(): Run.read(folder) for folder in folders}
    common = os.path.commonpath([folder.parent for folder in by_folder])
    runs = {str(folder.relative_to(common)): run for folder, run in by_folder.items()}
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        runs=runs,
        colors={name: color(number) for number, name in enumerate(runs)},
        summaries={name: _summary(run) for name, run in runs.items()},
        charts=_charts(list(runs.values())),
        differences=_differences(list(runs.values())),
        precision_columns=COLUMNS,
        module_rows=module_rows,
        first_and_last=_first_and_last,
    )


def _summary(run: Run) -> dict[str, str]:
    rewards = [reward for _, reward in series(run.steps[-_RECENT_STEPS:], "reward")]
    accuracies = [f"{record['accuracy']:.3f}" for record in _first_and_last(run.evaluations)]
    gaps = [gap for _, gap in series(run.steps, "logprob_gap_max")]
    return {
        "Steps": f"{len(run.steps)} of {run.settings.get('steps')}",
        f"Reward, last {_RECENT_STEPS} steps": f"{fmean(rewards):.3f}" if rewards else "",
        "Held-out accuracy": " → ".join(accuracies),
        "Largest gap": f"{max(gaps):.3g}" if gaps else "",
        "Spikes": str(len(run.spikes)),
    }


def _charts(runs: list[Run]) -> dict[str, str]:
    window = max(max(len(run.steps) for run in runs) // 20, 1)
    reward_title = f"Reward, mean of {window} steps" if window > 1 else "Reward"
    lines = {
        reward_title: [Line(_smoothed(series(run.steps, "reward"), window)) for run in runs],
        "Held-out accuracy": [Line(series(run.evaluations, "accuracy")) for run in runs],
        "Largest log-probability gap": [Line(series(run.steps, "logprob_gap_max")) for run in runs],
        "Gradient norm, with spikes marked": [
            Line(series(run.steps, "grad_norm"), series(run.spikes, "grad_norm")) for run in runs
        ],
        "Response tokens per second": [
            Line([(step["step"], step["tokens"] / step["seconds"]) for step in run.steps]) for run in runs
        ],
        "Pretraining loss": [Line(series(run.pretraining, "loss")) for run in runs],
    }
    return {title: chart(each) for title, each in lines.items() if any(line.points for line in each)}


def _smoothed(points: list[tuple[int, float]], window: int) -> list[tuple[int, float]]:
    values = [value for _, value in points]
    return [(step, fmean(values[max(end - window, 0) : end])) for end, (step, _) in enumerate(points, 1)]


def _differences(runs: list[Run]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    values = {key: [_as_text(run.settings.get(key)) for run in runs] for key in keys}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


def _first_and_last(records: list[Record]) -> list[Record]:
    return [record for record in records if record["step"] in (records[0]["step"], records[-1]["step"])]
