"""The method's argument, one measure at a time, on a small MoE. Running it again goes on where it stopped."""

import argparse
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, median, stdev

from benchmarks.jobs import train
from benchmarks.tables import Row, print_table
from nvfp4_rl.report.charts import Line, chart
from nvfp4_rl.report.runs import Run, series

SEEDS = (1, 2, 3)
_BASELINE = "precision=nvfp4_baseline rollout.exact=false"
_STALE = "rollout.max_staleness=4 rollout.max_in_flight=80"
SYNCHRONOUS = {
    "BF16": "precision=bf16 rollout.exact=false",
    "BF16, 4-bit sampler": "precision=bf16 rollout.precision=nvfp4_baseline rollout.exact=false",
    "pretraining recipe": "precision=nvfp4_pretrain rollout.exact=false",
    "per-token baseline": _BASELINE,
    "+ dequantized backward": f"{_BASELINE} precision.backward=dequantized",
    "+ four-over-six": f"{_BASELINE} precision.backward=dequantized precision.four_over_six=mse",
    "+ BF16 overrides": "precision=nvfp4_rl rollout.exact=false",
    "+ exact: full recipe": "precision=nvfp4_rl",
}
OVERLAPPED = {
    "BF16, stale": f"precision=bf16 rollout.exact=false {_STALE}",
    "full recipe, stale": f"precision=nvfp4_rl {_STALE}",
}
_LAST_STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/study"))
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with ThreadPoolExecutor(options.cores) as pool:
        list(
            pool.map(
                lambda seed: train("study.yaml", options.folder / f"{seed}/start", [f"seed={seed}", "steps=0"]), SEEDS
            )
        )
    results = _reinforce(options.folder, SYNCHRONOUS, options.cores, ranks=1)
    results |= _reinforce(options.folder, OVERLAPPED, options.cores, ranks=2)
    print_table("study", _rows(results))
    curves = [Line(_mean_accuracy(results[arm]), label=arm) for arm in SYNCHRONOUS]
    (options.folder / "study.svg").write_text(chart(curves, "held-out accuracy, mean of 3 seeds", width=7.5))


def _reinforce(folder: Path, arms: dict[str, str], cores: int, ranks: int) -> dict[str, list[Run]]:
    """All arms of a seed start from the same pretrained weights, and see the same prompts."""

    def run(arm: str, seed: int) -> Run:
        start = [f"seed={seed}", "pretrain.steps=0", f"model.path={folder}/{seed}/start/pretrained"]
        name = "-".join(re.findall(r"\w+", arm.lower()))
        return train("study.yaml", folder / str(seed) / name, [*start, *arms[arm].split()], ranks)

    with ThreadPoolExecutor(max(cores // ranks, 1)) as pool:
        futures = {(arm, seed): pool.submit(run, arm, seed) for seed, arm in product(SEEDS, arms)}
    return {arm: [futures[arm, seed].result() for seed in SEEDS] for arm in arms}


def _rows(results: dict[str, list[Run]]) -> Iterator[Row]:
    final = {arm: [run.evaluations[-1]["accuracy"] for run in runs] for arm, runs in results.items()}
    for arm, runs in results.items():
        gaps = [gap for run in runs for _, gap in series(run.steps, "logprob_gap_mean")]
        norms = [[norm for _, norm in series(run.steps, "grad_norm")] for run in runs]
        bf16 = final["BF16, stale" if arm in OVERLAPPED else "BF16"]
        yield {
            "": arm,
            "reward": f"{fmean(step['reward'] for run in runs for step in run.steps[-_LAST_STEPS:]):.3f}",
            "accuracy before": f"{fmean(run.evaluations[0]['accuracy'] for run in runs):.3f}",
            "after": _spread(final[arm]),
            "minus BF16's": _spread(own - other for own, other in zip(final[arm], bf16, strict=True)),
            "mean gap": f"{fmean(gaps):.2g}" if gaps else "",
            "spikes": sum(len(run.spikes) for run in runs),
            "largest norm / median": max(max(each) / median(each) for each in norms),
            "staleness": fmean(step["staleness_mean"] for run in runs for step in run.steps),
        }


def _spread(values: Iterable[float]) -> str:
    listed = list(values)
    return f"{fmean(listed):.3f} ± {stdev(listed):.3f}"


def _mean_accuracy(runs: list[Run]) -> list[tuple[int, float]]:
    by_step = zip(*(series(run.evaluations, "accuracy") for run in runs), strict=True)
    return [(points[0][0], fmean(accuracy for _, accuracy in points)) for points in by_step]


if __name__ == "__main__":
    main()
