"""What the scale search and BF16 activations save on Granite, against `nvfp4_rl` in the same bytes."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.granite_subject import Subject
from benchmarks.tables import Row
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.jobs.calibration import CALIBRATION_PROMPTS
from nvfp4_rl.model.moe import MixtureOfExperts
from nvfp4_rl.train.divergence import Divergence, Estimate
from nvfp4_rl.train.input_means import measure_input_means
from nvfp4_rl.train.packing import Sample

_BASELINE = load_precision("nvfp4_rl", {})
_OTHERS = {
    "scale_search: weights": load_precision("nvfp4_rl", {"scale_search": "weights"}),
    "nvfp4_search": load_precision("nvfp4_search", {}),
    "nvfp4_weight_only": load_precision("nvfp4_weight_only", {}),
}
_RESPONSE_TOKENS = 128


def search_on_plain_text(subject: Subject) -> Iterator[Row]:
    calibration = subject.own_responses(CALIBRATION_PROMPTS, _RESPONSE_TOKENS)
    return _savings(subject, calibration, subject.plain_text(rows=128))


def search_on_responses(subject: Subject) -> Iterator[Row]:
    responses = subject.own_responses(CALIBRATION_PROMPTS + 80, _RESPONSE_TOKENS)
    return _savings(subject, responses[:CALIBRATION_PROMPTS], responses[CALIBRATION_PROMPTS:])


def search_by_layer(subject: Subject) -> Iterator[Row]:
    responses = subject.own_responses(CALIBRATION_PROMPTS + 4, _RESPONSE_TOKENS)
    quantized = _calibrate(subject, responses[:CALIBRATION_PROMPTS])
    calls = _unquantized_calls(subject, {weight.layer for weight in quantized}, responses[CALIBRATION_PROMPTS:])
    baseline_errors = _squared_errors(calls)
    for name, precision in _OTHERS.items():
        subject.use(precision)
        savings = 100 * (1 - _squared_errors(calls) / baseline_errors)
        # No mean: in a few layers a sequence's first token is huge, and its error outweighs all the others'.
        lower, median, upper = savings.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
        yield {"precision": name, "% less error, median": f"{median:.1f}", "quartiles": f"{lower:.1f} to {upper:.1f}"}


def _savings(subject: Subject, calibration: list[Sample], text: list[Sample]) -> Iterator[Row]:
    """Paired, sample by sample."""
    _calibrate(subject, calibration)
    kl = Divergence(subject.model, subject.passes, text)
    kl_column = f"KL on {kl.tokens.sum():,} tokens"

    baseline_sums = kl.sums(subject.use(_BASELINE))
    yield {"precision": "nvfp4_rl", kl_column: f"{kl.per_token(baseline_sums):.4f}", "% less": ""}
    for name, precision in _OTHERS.items():
        sums = kl.sums(subject.use(precision))
        yield {
            "precision": name,
            kl_column: f"{kl.per_token(sums):.4f}",
            "% less": f"{Estimate.ratio(100 * (baseline_sums - sums), baseline_sums):.1f}",
        }


def _calibrate(subject: Subject, samples: list[Sample]) -> list[Weight]:
    """Measure the search's means as a run measures them. Return the projections that the baseline quantizes."""
    model = subject.model
    in_bf16 = subject.use(_BASELINE)
    quantized = [weight for weight in subject.projections if weight not in in_bf16]
    with model.unquantized(in_bf16):
        model.use_input_means(measure_input_means(model, subject.passes, samples, quantized))
    return quantized


@dataclass(frozen=True)
class _Call:
    experts: MixtureOfExperts
    inputs: tuple[Any, ...]
    output: Tensor


def _unquantized_calls(subject: Subject, layers: set[int | None], samples: list[Sample]) -> list[_Call]:
    calls: list[_Call] = []
    with ExitStack() as hooks, subject.model.unquantized(subject.projections):
        for number, layer in enumerate(subject.model.decoder.layers):
            if number in layers:
                hooks.enter_context(layer.mlp.register_forward_hook(lambda *call: calls.append(_Call(*call))))
        subject.passes.score(subject.model, samples)
    return calls


@torch.no_grad()
def _squared_errors(calls: list[_Call]) -> Tensor:
    """Each layer's own, on inputs that no earlier layer has disturbed."""
    return torch.stack([(call.experts(*call.inputs).float() - call.output).square().sum() for call in calls])
