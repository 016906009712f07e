"""What quantization does to a real MoE, Granite 3.1 1B-A400M, on a CPU."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from benchmarks.granite_gradients import gradients
from benchmarks.granite_subject import Subject
from benchmarks.tables import Row, print_table
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.jobs.calibration import CALIBRATION_PROMPTS
from nvfp4_rl.train.divergence import Divergence, Estimate
from nvfp4_rl.train.input_means import measure_input_means
from nvfp4_rl.train.packing import Sample


def divergence(subject: Subject) -> Iterator[Row]:
    """The KL divergence from the unquantized model, per token."""
    cases = {
        "per-token, 4/6": Precision(),
        "per-token, 4/6, first 4 layers BF16": _keeping("first 4"),
        "per-token, 4/6, last 4 layers BF16": _keeping("last 4"),
        "per-token": Precision(four_over_six="none"),
        "per-tensor activation scale": Precision(four_over_six="none", activation_scale="tensor"),
    }
    kl = Divergence(subject.model, subject.passes, subject.plain_text(rows=8))
    for name, precision in cases.items():
        yield {"experts": name, "KL": f"{kl.per_token(kl.sums(subject.use(precision))):.3f}"}


def search(subject: Subject) -> Iterator[Row]:
    """With means as a run has them: from the policy's responses, other ones than those that are scored."""
    responses = subject.own_responses(CALIBRATION_PROMPTS + 40, max_tokens=128)
    texts = {"plain text": subject.plain_text(rows=32), "own responses": responses[CALIBRATION_PROMPTS:]}
    cases = {
        "nvfp4_rl": load_precision("nvfp4_rl", {}),
        "scale_search: weights": load_precision("nvfp4_rl", {"scale_search": "weights"}),
        "nvfp4_search": load_precision("nvfp4_search", {}),
        "nvfp4_weight_only": load_precision("nvfp4_weight_only", {}),
    }
    return _against_the_first(subject, cases, responses[:CALIBRATION_PROMPTS], texts)


def search_on_plain_text(subject: Subject) -> Iterator[Row]:
    """With means from training problems, in the same form as the text that is scored."""
    cases = {preset: load_precision(preset, {}) for preset in ("nvfp4_rl", "nvfp4_search")}
    calibration = subject.plain_text(rows=32, split="train")
    return _against_the_first(subject, cases, calibration, {"plain text": subject.plain_text(rows=32)})


def _against_the_first(
    subject: Subject, cases: dict[str, Precision], calibration: list[Sample], texts: dict[str, list[Sample]]
) -> Iterator[Row]:
    """Paired, sample by sample."""
    model = subject.model
    with model.unquantized(subject.use(next(iter(cases.values())))):
        means = measure_input_means(model, subject.passes, calibration, list(subject.projections))
    for weight, projection in subject.projections.items():
        projection.input_means = means[weight.name]
    meters = {name: Divergence(model, subject.passes, text) for name, text in texts.items()}
    baselines: dict[str, Tensor] = {}
    for case, precision in cases.items():
        in_bf16 = subject.use(precision)
        row: Row = {"precision": case}
        for name, kl in meters.items():
            sums = kl.sums(in_bf16)
            baselines[name] = baselines.get(name, sums)
            saved = Estimate.ratio(100 * (baselines[name] - sums), baselines[name])
            row |= {
                f"{name}, {kl.tokens.sum():,} tokens": f"{kl.per_token(sums):.4f}",
                f"% less, {name}": f"{saved:.1f}",
            }
        yield row


def _keeping(layers: str) -> Precision:
    return Precision.model_validate({"overrides": [{"layers": layers, "format": "bf16"}]})


def main() -> None:
    tables = {table.__name__: table for table in (search, search_on_plain_text, divergence, gradients)}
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
