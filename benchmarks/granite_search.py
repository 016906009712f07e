"""What the scale search and BF16 activations save on Granite, against `nvfp4_rl` in the same bytes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.granite_subject import Subject
from benchmarks.tables import Row
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.jobs.calibration import CALIBRATION_PROMPTS
from nvfp4_rl.train.divergence import Divergence, Estimate
from nvfp4_rl.train.input_profiles import measure_input_profiles
from nvfp4_rl.train.samples import Sample, Samples

_BASELINE = load_precision("nvfp4_rl", {})
_SEARCH = load_precision("nvfp4_search", {})
_WEIGHT_ONLY = load_precision("nvfp4_weight_only", {})
_RESPONSE_TOKENS = 128
_NUDGED_SHARE = 0.01  # a step of 1e-6 is about this share of the gap between BF16 values near 0.02


def search(subject: Subject) -> Iterator[Row]:
    """Paired, sample by sample."""
    responses = subject.own_responses(CALIBRATION_PROMPTS + 80, _RESPONSE_TOKENS)
    _calibrate(subject, responses.select(range(CALIBRATION_PROMPTS)))
    others = responses.select(range(CALIBRATION_PROMPTS, len(responses)))
    texts = {"plain text": Samples.of(subject.plain_text(rows=128)), "responses": others}
    divergences = {text: Divergence(subject.model, subject.runner, samples) for text, samples in texts.items()}
    precisions = {
        "nvfp4_rl": _BASELINE,
        "nvfp4_search": _SEARCH,
        "scale_search: weights": load_precision("nvfp4_rl", {"scale_search": "weights"}),
        "nvfp4_weight_only": _WEIGHT_ONLY,
    }
    baselines: dict[str, Tensor] = {}
    for name, precision in precisions.items():
        row: Row = {"precision": name}
        in_bf16 = subject.use(precision)
        for text, kl in divergences.items():
            sums = kl.sums(in_bf16)
            baseline = baselines.setdefault(text, sums)
            row[f"KL on {kl.tokens.sum():,} tokens of {text}"] = f"{kl.per_token(sums):.4f}"
            row[f"% less on {text}"] = f"{Estimate.ratio(100 * (baseline - sums), baseline):.1f}"
        yield row


def jumps(subject: Subject) -> Iterator[Row]:
    """How far a token's log-probability moves when the weights change as in one small optimizer step."""
    if not subject.model.input_profiles:
        _calibrate(subject, subject.own_responses(CALIBRATION_PROMPTS, _RESPONSE_TOKENS))
    precisions = {
        "nvfp4_weight_only": _WEIGHT_ONLY,
        "nvfp4_search": _SEARCH,
        "activations: bf16, no search": load_precision("nvfp4_rl", {"activations": "bf16"}),
        "nvfp4_rl": _BASELINE,
        "bf16": load_precision("bf16", {}),
    }
    text = subject.plain_text(rows=4)
    before = {name: _logprobs(subject, precision, text) for name, precision in precisions.items()}
    _nudge(subject)
    after = {name: _logprobs(subject, precision, text) for name, precision in precisions.items()}
    _nudge(subject)
    for name in precisions:
        by_row = (after[name] - before[name]).abs().mean(1)
        yield {"precision": name, "mean change": f"{Estimate.ratio(by_row, torch.ones_like(by_row)):.3f}"}


def _calibrate(subject: Subject, samples: Samples) -> None:
    """Measure the search's profiles as a run measures them."""
    model = subject.model
    in_bf16 = subject.use(_BASELINE)
    quantized = [weight for weight in subject.projections if weight not in in_bf16]
    with model.unquantized(in_bf16):
        model.use_input_profiles(measure_input_profiles(model, subject.runner, samples, quantized))


def _logprobs(subject: Subject, precision: Precision, text: list[Sample]) -> Tensor:
    with subject.model.unquantized(subject.use(precision)):
        return torch.stack([scores["logprobs"] for scores in subject.runner.score(subject.model, text).values()])


def _nudge(subject: Subject) -> None:
    """Flip the last bit of some expert weights. A second call flips them back."""
    generator = torch.Generator().manual_seed(0)
    for projection in subject.projections.values():
        bits = projection.weight.data.view(torch.int16)
        bits ^= torch.rand(bits.shape, generator=generator) < _NUDGED_SHARE
        projection.refresh()
