"""How far each backward mode's gradient is from the quantized policy's own, and from the unquantized model's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.granite_subject import ROW_TOKENS, Subject
from benchmarks.tables import Row
from nvfp4_rl.backends.operands import Scaled, occupied
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.distributed.dispatch import Feed
from nvfp4_rl.model.projection import ExpertProjection, QuantizedProjection
from nvfp4_rl.train.packing import micro_batch
from nvfp4_rl.train.samples import Sample


def gradients(subject: Subject) -> Iterator[Row]:
    """Each backward mode after the same quantized forward, as the relative distance over all parameters."""
    subject.model.requires_grad_()
    text = subject.plain_text(rows=2, predictions=ROW_TOKENS - 1)
    references = {"unquantized": _unquantized_gradient(subject, text)}
    subject.use(Precision())
    hooks = [linear.register_forward_hook(_straight_through) for linear in subject.projections.values()]
    references["straight-through"] = _gradient(subject, text)
    for hook in hooks:
        hook.remove()
    for mode in ("dequantized", "original", "quantized"):
        extras = dict.fromkeys(["hadamard", "stochastic_rounding"], mode == "quantized")
        subject.use(Precision.model_validate({"backward": mode, **extras}))
        gradient = _gradient(subject, text)
        yield {"backward": mode, **{f"from {name}": _distance(gradient, other) for name, other in references.items()}}
    subject.model.requires_grad_(False)


def _gradient(subject: Subject, text: list[Sample]) -> list[Tensor]:
    model = subject.model
    micro = micro_batch(dict(enumerate(text)), list(range(len(text))), model.blueprint.device)
    loss = model.logprobs(model(micro.batch)[micro.rows, 0], micro.targets, temperature=1.0)[0].mean()
    return list(torch.autograd.grad(loss, list(model.parameters())))


def _unquantized_gradient(subject: Subject, text: list[Sample]) -> list[Tensor]:
    model = subject.model
    for weight, quantized in subject.projections.items():
        plain = ExpertProjection(model.blueprint, weight, model.pg_collection)
        plain.weight = quantized.weight
        model.set_submodule(weight.name.removesuffix(".weight"), plain)
    gradient = _gradient(subject, text)
    for weight, quantized in subject.projections.items():
        model.set_submodule(weight.name.removesuffix(".weight"), quantized)
    return gradient


def _straight_through(linear: QuantizedProjection, inputs: tuple[Tensor, Feed], outputs: Scaled) -> Scaled:
    """Keep the projection's values, and take its gradient from autograd on a plain FP32 simulation."""
    x, feed = inputs
    values, row_scale = outputs
    assert linear.quantized and linear.quantization.activations
    rounded = linear.backend.quantize(x.detach(), linear.quantization.activations).dequantize()
    rows = feed.sort(rounded + (x - x.detach()))
    weights = (linear.quantized.dequantize().view(linear.shape) + (linear.weight - linear.weight.detach())).unbind()
    product = torch.cat([rows[span] @ weights[expert].T for expert, span in occupied(feed.layout.offsets)])
    return Scaled(values.detach() + (product - product.detach()).to(values.dtype), row_scale)


def _distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = sum((a.float() - b).square().sum().item() for a, b in zip(actual, expected, strict=True))
    return (errors / sum(b.float().square().sum().item() for b in expected)) ** 0.5
