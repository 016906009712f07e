"""The study's figures. Each arm has one result for each seed, in the same order."""

from collections.abc import Callable, Iterator
from statistics import fmean, median, stdev

from benchmarks.study_runs import Result
from benchmarks.tables import Row
from nvfp4_rl.report.charts import Line, chart
from nvfp4_rl.report.runs import series


def comparison(results: dict[str, list[Result]]) -> Iterator[Row]:
    for arm, runs in results.items():
        steps = [step for run in runs for step in run["steps"]]
        # A run whose rewards are all equal has no gradient.
        norms = [[step["grad_norm"] for step in run["steps"] if step["grad_norm"]] for run in runs]
        yield {
            "": arm,
            "accuracy before": fmean(run["evaluations"][0]["accuracy"] for run in runs),
            "after": _mean_and_error([_last_accuracy(run) for run in runs]),
            "after, minus BF16's": _paired(_last_accuracy, runs, results["BF16"]),
            "runs that collapse": sum(_last_accuracy(run) < run["evaluations"][0]["accuracy"] for run in runs),
            "mean reward": _mean_and_error([_mean_reward(run) for run in runs]),
            "reward, minus BF16's": _paired(_mean_reward, runs, results["BF16"]),
            "mean gap, first step": fmean(run["steps"][0]["logprob_gap_mean"] for run in runs),
            "largest gap, first step": max(run["steps"][0]["logprob_gap_max"] for run in runs),
            "clipped": fmean(step["clipped_share"] for step in steps),
            "weights out of bounds": fmean(step["importance_outside_share"] for step in steps),
            "spikes": sum(bool(step["spike"]) for step in steps),
            "largest norm / median": max((max(each) / median(each) for each in norms if each), default=""),
            "staleness": median(step["staleness_mean"] for step in steps),
        }


def curves(results: dict[str, list[Result]], age: int) -> str:
    lines = [Line(_accuracy_by_step(runs), label=arm) for arm, runs in results.items()]
    return chart(lines, f"accuracy, on rollouts {age} steps old", width=7.5)


def mean_accuracy(run: Result) -> float:
    """Over the evaluations after the first. Unlike the last alone, it tells apart runs that all reach 1."""
    return fmean(each["accuracy"] for each in run["evaluations"][1:])


def _last_accuracy(run: Result) -> float:
    return run["evaluations"][-1]["accuracy"]


def _mean_reward(run: Result) -> float:
    return fmean(step["reward"] for step in run["steps"])


def _paired(figure: Callable[[Result], float], runs: list[Result], others: list[Result]) -> str:
    return _mean_and_error([figure(own) - figure(other) for own, other in zip(runs, others, strict=True)])


def _mean_and_error(values: list[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values) / len(values) ** 0.5:.3f}"


def _accuracy_by_step(runs: list[Result]) -> list[tuple[int, float]]:
    by_step = zip(*(series(run["evaluations"], "accuracy") for run in runs), strict=True)
    return [(points[0][0], fmean(accuracy for _, accuracy in points)) for points in by_step]
