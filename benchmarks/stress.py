"""The method under stale rollouts and several updates per batch. Running it again goes on where it stopped."""

import argparse
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from benchmarks.jobs import python, train
from benchmarks.tables import Row, print_table
from nvfp4_rl.report.charts import Line, chart
from nvfp4_rl.report.runs import series

ARMS = {
    "BF16": "precision=bf16 rollout.exact=false",
    "4-bit sampler": "precision=bf16 rollout.precision=nvfp4_baseline rollout.exact=false",
    "per-token baseline": "precision=nvfp4_baseline rollout.exact=false",
    "full recipe": "precision=nvfp4_rl",
    "with scale search": "precision=nvfp4_search",
}

type Result = dict[str, list[dict[str, Any]]]  # what `stale_run` prints


@dataclass(frozen=True)
class Study:
    recipe: str
    settings: list[str]
    folder: Path
    processes: int

    def pretrain(self) -> None:
        no_rl = ["steps=0", "rollout.max_staleness=0", "rollout.max_in_flight=null"]
        train(self.recipe, self.folder / "start", self._with(*no_rl))

    def run_all(self, cases: list[tuple[str, float, int]]) -> list[Result]:
        with ThreadPoolExecutor(self.processes) as pool:
            return list(pool.map(lambda case: self._run(*case), cases))

    def _run(self, arm: str, rate: float, seed: int) -> Result:
        """Every run starts from the same weights. The arms of a seed see the same prompts."""
        file = self.folder / f"{re.sub(r'\W', '-', arm)}-{rate}-{seed}.json"
        if not file.exists():
            own = [f"model.path={self.folder}/start/pretrained", f"optimizer.lr={rate}", f"seed={seed}"]
            file.write_text(python("-m", "benchmarks.stale_run", self.recipe, *self._with(*own, *ARMS[arm].split())))
        return json.loads(file.read_text())

    def _with(self, *own: str) -> list[str]:
        """A command line may name a key only once."""
        return list({setting.partition("=")[0]: setting for setting in [*self.settings, *own]}.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipe", default=str(Path(__file__).with_suffix(".yaml")))
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 3e-5, 1e-4, 3e-4], help="to try in BF16")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS)[1:], default=list(ARMS)[1:], help="beside BF16")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=8, help="runs that share the device")
    parser.add_argument("--folder", type=Path, default=Path("runs/stress"))
    options = parser.parse_args()
    study = Study(options.recipe, options.settings, options.folder, options.processes)
    study.pretrain()
    rate = _best_in_bf16(study, options.rates) if len(options.rates) > 1 else options.rates[0]

    arms = ["BF16", *options.arms]
    runs = study.run_all([(arm, rate, seed) for seed in range(1, options.seeds + 1) for arm in arms])
    results = {arm: runs[number :: len(arms)] for number, arm in enumerate(arms)}
    print_table(f"stress, at a learning rate of {rate}", _rows(results))
    curves = [Line(_mean_accuracy(runs), label=arm) for arm, runs in results.items()]
    (options.folder / "stress.svg").write_text(chart(curves, "held-out accuracy, mean over seeds", width=7.5))


def _best_in_bf16(study: Study, rates: list[float]) -> float:
    """On a seed of its own, and before any other precision has run."""
    accuracies = dict(zip(rates, map(_final, study.run_all([("BF16", rate, 0) for rate in rates])), strict=True))
    print_table("BF16", ({"learning rate": rate, "accuracy": accuracy} for rate, accuracy in accuracies.items()))
    return max(rates, key=accuracies.__getitem__)


def _rows(results: dict[str, list[Result]]) -> Iterator[Row]:
    for arm, runs in results.items():
        steps = [step for run in runs for step in run["steps"]]
        # A run that has collapsed gets equal rewards, and so no gradient.
        norms = [[step["grad_norm"] for step in run["steps"] if step["grad_norm"]] for run in runs]
        pairs = zip(runs, results["BF16"], strict=True)
        yield {
            "": arm,
            "accuracy before": fmean(run["evaluations"][0]["accuracy"] for run in runs),
            "after": _mean_and_error([_final(run) for run in runs]),
            "minus BF16's": _mean_and_error([_final(own) - _final(other) for own, other in pairs]),
            "mean gap, first step": fmean(run["steps"][0]["logprob_gap_mean"] for run in runs),
            "weights out of bounds": fmean(step["importance_outside_share"] for step in steps),
            "spikes": sum(bool(step["spike"]) for step in steps),
            "largest norm / median": max((max(each) / median(each) for each in norms if each), default=""),
            "staleness": median(step["staleness_mean"] for step in steps),
        }


def _final(run: Result) -> float:
    return run["evaluations"][-1]["accuracy"]


def _mean_and_error(values: list[float]) -> str:
    return f"{fmean(values):.3f} ± {stdev(values) / len(values) ** 0.5:.3f}"


def _mean_accuracy(runs: list[Result]) -> list[tuple[int, float]]:
    by_step = zip(*(series(run["evaluations"], "accuracy") for run in runs), strict=True)
    return [(points[0][0], fmean(accuracy for _, accuracy in points)) for points in by_step]


if __name__ == "__main__":
    main()
