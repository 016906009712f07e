"""One HTML page that compares runs. It has no script and loads nothing."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from nvfp4_rl.precision.table import COLUMNS, module_rows
from nvfp4_rl.report.charts import color
from nvfp4_rl.report.figures import chart_sections
from nvfp4_rl.report.run_log import Record, conditions_of, named
from nvfp4_rl.report.runs import Run, series

_RECENT_STEPS = 10


def render(folders: Sequence[Path], reload_seconds: int | None = None) -> str:
    by_folder = {folder.resolve(): Run.read(folder) for folder in folders}
    common = os.path.commonpath([folder.parent for folder in by_folder])
    runs = {str(folder.relative_to(common)): run for folder, run in by_folder.items()}
    with_teacher = any(series(run.evaluations, "teacher_kl") for run in runs.values())
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        runs=runs,
        reload_seconds=reload_seconds,
        colors={name: color(number) for number, name in enumerate(runs)},
        summaries={name: _summary(run, with_teacher) for name, run in runs.items()},
        charts=chart_sections(runs),
        sets={name: _sets(run) for name, run in runs.items()},
        differences=_differences(list(runs.values())),
        precision_columns=COLUMNS,
        module_rows=module_rows,
        first_and_last=_first_and_last,
    )


def _summary(run: Run, with_teacher: bool) -> dict[str, str]:
    rewards = [reward for _, reward in series(run.steps[-_RECENT_STEPS:], "reward")]
    gaps = [gap for _, gap in series(run.steps, "logprob_gap_max")]
    taught = {"Held-out KL from the teacher": _change(run.evaluations, "teacher_kl")} if with_teacher else {}
    return {
        "Steps": f"{run.steps[-1]['step'] if run.steps else 0} of {run.settings.get('steps')}",
        f"Reward, last {_RECENT_STEPS} steps": f"{fmean(rewards):.3f}" if rewards else "",
        "Held-out accuracy": _change(run.evaluations, "accuracy"),
        "Held-out reward": _change(run.evaluations, "reward"),
        **taught,
        "Largest gap": f"{max(gaps):.3g}" if gaps else "",
        "Spikes": str(len(run.spikes)),
    }


def _sets(run: Run) -> list[list[str]]:
    """Return a row for each named set: its first and latest accuracy, and its other figures in the latest."""
    rows = []
    for name in named(run.evaluations[-1], "problems") if run.evaluations else ():
        ending = f"/{name}"
        latest = {key.removesuffix(ending): each for key, each in run.evaluations[-1].items() if key.endswith(ending)}
        sizes = [int(found[1]) for key in latest if (found := re.fullmatch(r"pass@(\d+)", key))]
        rows.append(
            [
                name,
                str(latest["problems"]),
                _change(run.evaluations, f"accuracy/{name}"),
                f"{latest[f'pass@{max(sizes)}']:.3f} at {max(sizes)}" if sizes else "",
                f"{latest['response_length']:,.0f}",
                f"{latest['truncated_share']:.0%}",
            ]
        )
    return rows


def _change(evaluations: list[Record], figure: str) -> str:
    """From the first evaluation that compares with the latest, to the latest."""
    alike = [each for each in evaluations if conditions_of(each) == conditions_of(evaluations[-1]) and figure in each]
    return " → ".join(f"{record[figure]:.3f}" for record in _first_and_last(alike))


def _differences(runs: list[Run]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    values = {key: [_as_text(run.settings.get(key)) for run in runs] for key in keys}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


def _first_and_last(records: list[Record]) -> list[Record]:
    return [record for record in records if record["step"] in (records[0]["step"], records[-1]["step"])]
