"""What quantization does to a real MoE, Granite 3.1 1B-A400M, on a CPU."""

import argparse
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import torch
from torch import Tensor

from benchmarks.tables import Row, print_table
from nvfp4_rl.backends.operands import Scaled, occupied
from nvfp4_rl.config.load import load_precision, load_recipe
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.distributed.dispatch import Feed
from nvfp4_rl.distributed.world import Rendezvous, World, start_world
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.jobs.assembly import build_model, build_sampler
from nvfp4_rl.jobs.inputs import load_chat, model_folder, with_commits
from nvfp4_rl.jobs.planning import model_spec
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import Bf16Projection, QuantizedProjection
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.precision.schemes import quantization
from nvfp4_rl.rollout.weight_updates import update_sampler
from nvfp4_rl.train.packing import Sample, micro_batch

_ROW_TOKENS = 256
_FOUR_OVER_SIX = Precision()


@dataclass
class Subject:
    """One loaded model, whose projections are switched between formats."""

    recipe: Recipe
    world: World
    chat: Chat
    model: LanguageModel
    projections: dict[Weight, QuantizedProjection]
    problems: list[dict[str, str]]

    @classmethod
    def load(cls, world: World, problems: list[dict[str, str]]) -> "Subject":
        recipe = load_recipe("granite_moe_gsm8k.yaml", ["precision.overrides=[]", "rollout.exact=false"])
        recipe = with_commits(recipe)
        spec = model_spec(recipe)
        blueprint = Blueprint(spec, resolve(recipe.precision, spec), world.device, exact=False, recompute=True)
        model = build_model(recipe, blueprint, world, model_folder(recipe))
        model.refresh()
        projections = {weight: module for weight, module in model.named_weights() if weight.kind == "routed"}
        return cls(recipe, world, load_chat(recipe, spec), model, projections, problems)

    def plain_text(self, rows: int, predictions: int = _ROW_TOKENS) -> list[Sample]:
        """The problems with their published solutions, end to end, cut into rows."""
        text = "".join(f"{problem['question']}\n{problem['answer']}\n\n" for problem in self.problems)
        tokens = np.array(self.chat.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        starts = range(0, rows * _ROW_TOKENS, _ROW_TOKENS)
        return [Sample(tokens[start : start + predictions + 1], np.arange(1, predictions + 1)) for start in starts]

    def own_responses(self, count: int) -> list[Sample]:
        """What the quantized policy says when it is asked as in RL."""
        recipe = self.recipe
        chat = self.chat
        blueprint = self.model.blueprint
        sampler = build_sampler(recipe, blueprint.spec, blueprint.plan, self.world)
        update_sampler(sampler, self.model, version=0)
        prompts = (chat.opening(problem["question"] + recipe.data.instruction) for problem in self.problems[:count])
        options = (128, recipe.rollout.temperature, chat.stop_tokens)
        groups = sampler.generate(Request(prompt, [seed], *options) for seed, prompt in enumerate(prompts))
        return [Sample(np.array(c.tokens), np.arange(len(c.request.prompt), len(c.tokens))) for (c,) in groups]

    def use(self, precision: Precision, in_bf16: Collection[Weight] = ()) -> None:
        plan = resolve(precision, self.model.blueprint.spec)
        for weight, quantized in self.projections.items():
            place = weight.name.removesuffix(".weight")
            how = quantization("bf16" if weight in in_bf16 else plan.choices[weight.name].format, precision)
            if how is None:
                plain = Bf16Projection(self.model.blueprint, weight, self.world.pg_collection)
                plain.weight = quantized.weight
                self.model.set_submodule(place, plain)
                continue
            quantized.quantization = how
            if how.weights != quantized.packed.scheme:
                quantized.packed = quantized.backend.packed_weights(quantized.shape, how.weights)
                quantized.refresh()
            self.model.set_submodule(place, quantized)

    @torch.no_grad()
    def logprobs(self, text: list[Sample]) -> Tensor:
        logits = self.model.logits(self._forward(text)[0])
        return (logits / self.model.blueprint.spec.logit_divisor).log_softmax(1)

    def gradient(self, text: list[Sample]) -> list[Tensor]:
        loss = self.model.logprobs(*self._forward(text), temperature=1.0)[0].mean()
        return list(torch.autograd.grad(loss, list(self.model.parameters())))

    def _forward(self, text: list[Sample]) -> tuple[Tensor, Tensor]:
        micro = micro_batch(text, list(range(len(text))), self.world.device)
        return self.model(micro.batch)[micro.rows, 0], micro.targets


def divergence(subject: Subject) -> Iterator[Row]:
    """The KL divergence from the unquantized model, per token."""
    cases = {
        "per-token, 4/6": _FOUR_OVER_SIX,
        "per-token, 4/6, first 4 layers BF16": _keeping("first 4"),
        "per-token, 4/6, last 4 layers BF16": _keeping("last 4"),
        "per-token": Precision(four_over_six="none"),
        "per-tensor activation scale": Precision(four_over_six="none", activation_scale="tensor"),
    }
    kl = _kl_meter(subject, subject.plain_text(rows=8))
    for name, precision in cases.items():
        yield {"experts": name, "KL": kl(precision)}


def overrides(subject: Subject, measured: Path, text: list[Sample]) -> Iterator[Row]:
    """Lists of projections to keep in BF16: the measured one, the rule of thumb, and random ones of its size."""
    spec = subject.model.blueprint.spec
    weights = list(subject.projections)
    lists: dict[str, list[Weight]] = {"none": []}
    for name, precision in {"last 15%": _keeping("last 15%"), "sensitivity": load_precision(measured, {})}.items():
        choices = resolve(precision, spec).choices
        lists[name] = [weight for weight in weights if choices[weight.name].format == "bf16"]
    layers = len(lists["last 15%"]) // 2
    for seed in range(3):
        rng = Random(seed)
        lists[f"random {seed + 1}"] = rng.sample(weights[0::2], layers) + rng.sample(weights[1::2], layers)
    kl = _kl_meter(subject, text)
    total = sum(weight.size for weight in weights)
    for name, kept in lists.items():
        share = sum(weight.size for weight in kept) / total
        yield {"kept in BF16": name, "share of experts": f"{share:.1%}", "KL": kl(_FOUR_OVER_SIX, kept)}


def gradients(subject: Subject) -> Iterator[Row]:
    """Each backward mode after the same quantized forward, as the relative distance over all parameters."""
    subject.use(Precision(experts="bf16"))
    text = subject.plain_text(rows=2, predictions=_ROW_TOKENS - 1)
    references = {"unquantized": subject.gradient(text)}
    subject.use(_FOUR_OVER_SIX)
    hooks = [linear.register_forward_hook(_straight_through) for linear in subject.projections.values()]
    references["straight-through"] = subject.gradient(text)
    for hook in hooks:
        hook.remove()
    for mode in ("dequantized", "original", "quantized"):
        extras = dict.fromkeys(["hadamard", "stochastic_rounding"], mode == "quantized")
        subject.use(Precision.model_validate({"backward": mode, **extras}))
        gradient = subject.gradient(text)
        yield {"backward": mode, **{f"from {name}": _distance(gradient, other) for name, other in references.items()}}


def _straight_through(linear: QuantizedProjection, inputs: tuple[Tensor, Feed], outputs: Scaled) -> Scaled:
    """Keep the projection's values, and take its gradient from autograd on a plain FP32 simulation."""
    x, feed = inputs
    values, row_scale = outputs
    assert linear.quantized
    rounded = linear.backend.quantize(x.detach(), linear.quantization.activations).dequantize()
    rows = feed.sort(rounded + (x - x.detach()))
    weights = (linear.quantized.dequantize().view(linear.shape) + (linear.weight - linear.weight.detach())).unbind()
    product = torch.cat([rows[span] @ weights[expert].T for expert, span in occupied(feed.layout.offsets)])
    return Scaled(values.detach() + (product - product.detach()).to(values.dtype), row_scale)


def _kl_meter(subject: Subject, text: list[Sample]) -> Callable[..., float]:
    subject.use(Precision(experts="bf16"))
    unquantized = subject.logprobs(text)

    def kl(precision: Precision, in_bf16: Collection[Weight] = ()) -> float:
        subject.use(precision, in_bf16)
        return (unquantized.exp() * (unquantized - subject.logprobs(text))).sum(1).mean().item()

    return kl


def _keeping(layers: str) -> Precision:
    return Precision.model_validate({"overrides": [{"layers": layers, "format": "bf16"}]})


def _distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = sum((a.float() - b).square().sum().item() for a, b in zip(actual, expected, strict=True))
    return (errors / sum(b.float().square().sum().item() for b in expected)) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.granite", description=__doc__)
    parser.add_argument("text", type=Path, metavar="GSM8K_TEST.jsonl")
    parser.add_argument("overrides", type=Path, metavar="SENSITIVE.yaml", help="from `nvfp4-rl sensitivity`")
    options = parser.parse_args()
    problems = [json.loads(line) for line in options.text.read_text().splitlines()[:64]]
    with start_world(Rendezvous.alone(), Parallel(), "cpu") as world:
        subject = Subject.load(world, problems)
        print_table("overrides, own responses", overrides(subject, options.overrides, subject.own_responses(12)))
        print_table("overrides, plain text", overrides(subject, options.overrides, subject.plain_text(rows=16)))
        print_table("gradients", gradients(subject))
        print_table("divergence", divergence(subject))


if __name__ == "__main__":
    main()
