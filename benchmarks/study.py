"""The method under stale rollouts and several updates per batch. Running it again goes on where it stopped."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.study_runs import ARMS, Case, Runs
from benchmarks.study_tables import comparison, curves, mean_accuracy
from benchmarks.tables import print_table

_FEWEST_SEEDS = 2  # for a standard error


@dataclass(frozen=True)
class Condition:
    name: str
    rate_factor: int  # times BF16's best learning rate
    is_stale: bool
    arms: tuple[str, ...]

    def case(self, arm: str, best_rate: float, seed: int) -> Case:
        return Case(arm, self.rate_factor * best_rate, self.is_stale, seed)


CONDITIONS = (
    Condition("stale", 1, is_stale=True, arms=tuple(ARMS)),
    Condition("stale-fast", 3, is_stale=True, arms=tuple(ARMS)),
    Condition("fresh", 1, is_stale=False, arms=("BF16", "full recipe")),
)
CLOSER_LOOK = Condition("stale-more-seeds", 1, is_stale=True, arms=("BF16", "full recipe"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--recipe", default=str(Path(__file__).with_suffix(".yaml")))
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3], help="to try in BF16"
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--more-seeds", type=int, default=10, help="for BF16 and the full recipe on stale rollouts")
    parser.add_argument("--processes", type=int, default=12, help="runs that share the device")
    parser.add_argument("--folder", type=Path, default=Path("runs/staleness"))
    options = parser.parse_args()
    if options.seeds < _FEWEST_SEEDS:
        parser.error(f"a standard error needs at least {_FEWEST_SEEDS} seeds")

    runs = Runs(options.recipe, options.settings, options.folder, options.processes)
    runs.pretrain()
    rate = _best_in_bf16(runs, options.rates)
    _compare(runs, CONDITIONS, rate, options.seeds)
    if options.more_seeds > 0:
        _compare(runs, [CLOSER_LOOK], rate, options.seeds + options.more_seeds)


def _best_in_bf16(runs: Runs, rates: list[float]) -> float:
    """On a seed of its own, and before any other precision has run."""
    results = runs.results([Case("BF16", rate, is_stale=True, seed=0) for rate in rates])
    accuracies = {case.rate: mean_accuracy(result) for case, result in results.items()}
    print_table("BF16", ({"learning rate": rate, "mean accuracy": value} for rate, value in accuracies.items()))
    return max(rates, key=accuracies.__getitem__)


def _compare(runs: Runs, conditions: Sequence[Condition], rate: float, seed_count: int) -> None:
    """Seed after seed, so that a study that is cut short has whole seeds."""
    seeds = range(1, seed_count + 1)
    results = runs.results([each.case(arm, rate, seed) for seed in seeds for each in conditions for arm in each.arms])
    for each in conditions:
        by_arm = {arm: [results[each.case(arm, rate, seed)] for seed in seeds] for arm in each.arms}
        print_table(f"{each.name}, at a learning rate of {each.rate_factor * rate:g}", comparison(by_arm))
        (runs.folder / f"{each.name}.svg").write_text(curves(by_arm))


if __name__ == "__main__":
    main()
