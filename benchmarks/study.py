"""Precisions under stale rollouts and several updates a step. Running it again goes on where it stopped."""

import argparse
from pathlib import Path

from benchmarks.study_runs import ARMS, Case, Runs
from benchmarks.study_tables import comparison, curves, mean_accuracy
from benchmarks.tables import Row, print_table

_FEWEST_SEEDS = 2  # for a standard error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipe", default=str(Path(__file__).with_suffix(".yaml")))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="to compare with BF16")
    parser.add_argument("--ages", type=int, nargs="+", default=[0, 8, 32], help="of the rollouts, in steps")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-6, 1e-5, 3e-5, 1e-4], help="to try in BF16")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--processes", type=int, default=6, help="runs that share the device")
    parser.add_argument("--folder", type=Path, default=Path("runs/staleness"))
    options = parser.parse_args()
    if options.seeds < _FEWEST_SEEDS:
        parser.error(f"a standard error needs at least {_FEWEST_SEEDS} seeds")

    runs = Runs(options.recipe, options.settings, options.folder, options.processes)
    arms, seeds = list(dict.fromkeys(["BF16", *options.arms])), range(1, options.seeds + 1)
    rates = _best_in_bf16(runs, options.rates, options.ages)
    # Seed after seed, so that a study that is cut short has whole seeds.
    results = runs.results(
        [Case(arm, rate, age, seed) for seed in seeds for age, rate in rates.items() for arm in arms]
    )
    for age, rate in rates.items():
        by_arm = {arm: [results[Case(arm, rate, age, seed)] for seed in seeds] for arm in arms}
        print_table(f"Rollouts {age} steps old, at a learning rate of {rate:g}", comparison(by_arm))
        (runs.folder / f"age-{age}.svg").write_text(curves(by_arm, age))


def _best_in_bf16(runs: Runs, rates: list[float], ages: list[int]) -> dict[int, float]:
    """Return each age's rate. It is chosen on a seed of its own, and before any other precision has run."""
    if len(rates) == 1:
        return dict.fromkeys(ages, rates[0])
    results = runs.results([Case("BF16", rate, age, seed=0) for age in ages for rate in rates])
    best = {}
    for age in ages:
        accuracies = {case.rate: mean_accuracy(result) for case, result in results.items() if case.age == age}
        rows: list[Row] = [{"learning rate": rate, "mean accuracy": value} for rate, value in accuracies.items()]
        print_table(f"BF16, on rollouts {age} steps old", rows)
        best[age] = max(rates, key=accuracies.__getitem__)
    return best


if __name__ == "__main__":
    main()
