"""What quantization does to a real MoE, Granite 3.1 1B-A400M, on a CPU."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.granite_gradients import gradients
from benchmarks.granite_search import jumps, search
from benchmarks.granite_subject import Subject
from benchmarks.tables import Row, print_table
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.train.divergence import Divergence


def divergence(subject: Subject) -> Iterator[Row]:
    """The KL divergence from the unquantized model, per token."""
    cases = {
        "per-token, 4/6": Precision(),
        "per-token, 4/6, first 4 layers BF16": _keeping("first 4"),
        "per-token, 4/6, last 4 layers BF16": _keeping("last 4"),
        "per-token": Precision(four_over_six="none"),
        "per-tensor activation scale": Precision(four_over_six="none", activation_scale="tensor"),
    }
    kl = Divergence(subject.model, subject.runner, subject.plain_text(rows=8))
    for name, precision in cases.items():
        yield {"experts": name, "KL": f"{kl.per_token(kl.sums(subject.use(precision))):.3f}"}


def fp8(subject: Subject) -> Iterator[Row]:
    """What `nvfp4_long` and its parts add to the KL divergence."""
    cases = {
        "nvfp4_rl": load_precision("nvfp4_rl", {}),
        "nvfp4_long": load_precision("nvfp4_long", {}),
        "only `cache: fp8`": Precision(experts="bf16", cache="fp8"),
        "only `attention: fp8`": Precision(experts="bf16", attention="fp8"),
    }
    for name, precision in cases.items():
        kl = Divergence(subject.built_with(precision), subject.runner, subject.plain_text(rows=32))
        yield {"precision": name, "KL": f"{kl.per_token(kl.sums()):.4f}"}


def _keeping(layers: str) -> Precision:
    return Precision.model_validate({"overrides": [{"layers": layers, "format": "bf16"}]})


def main() -> None:
    measurements = (search, jumps, fp8, divergence, gradients)
    tables = {table.__name__: table for table in measurements}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.granite", description=__doc__)
    parser.add_argument("train", type=Path, metavar="GSM8K_TRAIN.jsonl")
    parser.add_argument("test", type=Path, metavar="GSM8K_TEST.jsonl")
    parser.add_argument("tables", nargs="+", choices=tables)
    options = parser.parse_args()
    with start_world(Rendezvous.alone(), Parallel(), "cpu") as world:
        subject = Subject.load(world, options.train, options.test)
        for name in options.tables:
            subject.use(Precision())
            print_table(name, tables[name](subject))


if __name__ == "__main__":
    main()
