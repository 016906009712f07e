"""Which charts a report has. One with no point is left out."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from nvfp4_rl.report.charts import Line, chart
from nvfp4_rl.report.run_log import Record, named
from nvfp4_rl.report.runs import Run, series

type Charts = dict[str, list[Line]]  # by title

_SMOOTHED_POINTS = 20  # a reward's window is this part of the longest run


def chart_sections(runs: Mapping[str, Run]) -> dict[str, dict[str, str]]:
    """Return each chart's SVG, by section and title. A line is a run, unless the chart has a legend."""
    every = list(runs.values())
    window = max(max(len(run.steps) for run in every) // _SMOOTHED_POINTS, 1)
    sections = {
        f"Rewards, as means of {window} steps" if window > 1 else "Rewards": _rewards(every, window),
        "Evaluation": _evaluation(every),
        "Training": _training(every),
        "Before RL": _stages(every),
        "Time and memory": _costs(runs),
    }
    drawn = {
        section: {title: chart(lines) for title, lines in charts.items() if any(line.points for line in lines)}
        for section, charts in sections.items()
    }
    return {section: charts for section, charts in drawn.items() if charts}


def _rewards(runs: Sequence[Run], window: int) -> Charts:
    keys = {"Reward": "reward"}
    for figure, title in {"set_reward": "Set", "seat_reward": "Seat", "reward": "Field"}.items():
        keys |= {f"{title} {name}": f"{figure}/{name}" for name in _names((run.steps for run in runs), figure)}
    return {title: [Line(_smoothed(series(run.steps, key), window)) for run in runs] for title, key in keys.items()}


def _evaluation(runs: Sequence[Run]) -> Charts:
    figures = {"accuracy": "accuracy", "length": "response_length", "truncated share": "truncated_share"}
    if not all("accuracy" in record for run in runs for record in run.evaluations):
        figures = {"reward": "reward"} | figures
    keys = {f"Held-out {title}": key for title, key in figures.items()}
    keys["Held-out KL from the teacher"] = "teacher_kl"
    for name in _names((run.evaluations for run in runs), "problems"):
        keys |= {f"{name}: {title}": f"{key}/{name}" for title, key in figures.items()}
    return {title: [Line(series(run.evaluations, key)) for run in runs] for title, key in keys.items()}


def _training(runs: Sequence[Run]) -> Charts:
    keys = {
        "Share of 4-bit codes that a step changed": "changed_codes_share",
        "KL from the teacher": "teacher_kl",
        "Entropy": "entropy",
        "Response length": "response_length",
        "Truncated share": "truncated_share",
        "Clipped share": "clipped_share",
        "Share of groups with equal rewards": "uniform_share",
        "Largest log-probability gap": "logprob_gap_max",
        "KL from the reference": "kl",
        "KL from the unquantized weights": "quantization_kl",
        "Retired problems": "retired_problems",
        "Value loss": "value_loss",
        "Drafter's loss": "drafter_loss",
    }
    for title, key in {"Failed episodes": "failed_episodes", "Mean staleness": "staleness_mean"}.items():
        if any(step.get(key) for run in runs for step in run.steps):
            keys[title] = key
    charts = {title: [Line(series(run.steps, key)) for run in runs] for title, key in keys.items()}
    return charts | {
        "Gradient norm, with spikes marked": [
            Line(series(run.steps, "grad_norm"), series(run.spikes, "grad_norm")) for run in runs
        ],
    }


def _stages(runs: Sequence[Run]) -> Charts:
    def held_out(records: list[Record]) -> Line:
        return Line(
            [*((0, loss) for _, loss in series(records, "held_out_loss_before")), *series(records, "held_out_loss")]
        )

    return {
        "Pretraining loss": [Line(series(run.pretraining, "loss")) for run in runs],
        "SFT loss": [Line(series(run.finetuning, "loss")) for run in runs],
        "Held-out SFT loss": [held_out(run.finetuning) for run in runs],
    }


def _costs(runs: Mapping[str, Run]) -> Charts:
    speeds = [Line([(step["step"], step["tokens"] / step["seconds"]) for step in run.steps]) for run in runs.values()]
    charts = {"Response tokens per second": speeds}
    if any(step.get("tokens_per_pass", 1) > 1 for run in runs.values() for step in run.steps):
        charts["Tokens per pass, with drafts"] = [Line(series(run.steps, "tokens_per_pass")) for run in runs.values()]
    for prefix, title in {"seconds_": "Seconds in each phase", "memory_gib_": "GPU memory in GiB"}.items():
        for name, run in runs.items():
            keys = dict.fromkeys(key for step in run.steps for key in step if key.startswith(prefix))
            lines = [Line(series(run.steps, key), label=key.removeprefix(prefix).replace("_", " ")) for key in keys]
            charts[f"{title}: {name}" if len(runs) > 1 else title] = lines
    return charts


def _names(logs: Iterable[list[Record]], figure: str) -> list[str]:
    return list(dict.fromkeys(name for log in logs for record in log for name in named(record, figure)))


def _smoothed(points: list[tuple[int, float]], window: int) -> list[tuple[int, float]]:
    values = [value for _, value in points]
    return [(step, fmean(values[max(end - window, 0) : end])) for end, (step, _) in enumerate(points, 1)]
