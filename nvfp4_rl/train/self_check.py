"""What `self_check: true` proves about a cluster: its gradients before RL, and its gaps and updates after."""

import logging
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from nvfp4_rl.errors import UserError
from nvfp4_rl.model.batch import pack, to_device
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.report.run_log import read_records
from nvfp4_rl.rollout.weight_updates import gather_weights
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.trainer import Trainer

_TOLERANCE = 0.03  # of a parameter's gradient norm: several BF16 roundings

logger = logging.getLogger(__name__)


def check_gradients(trainer: Trainer) -> None:
    """Compare the layout's reduced gradients with plain autograd on a whole replica, which must fit on one rank."""
    model, world, rng = trainer.model, trainer.passes.world, np.random.default_rng(0)
    sequences = [
        rng.integers(model.blueprint.architecture.vocabulary, size=n) for n in rng.integers(2, 200, size=3 * world.size)
    ]
    trainer.accumulate(
        [Sample(s, np.arange(1, len(s))) for s in sequences], lambda scores, _: (scores["logprobs"].sum(), {})
    )

    replica = LanguageModel(model.blueprint, world.alone)
    whole = {weight.name: module.weight for weight, module in replica.holders()}
    for name, (values,) in gather_weights(model, model.blueprint.policy.unquantized()):
        whole[name].data.copy_(values)
    replica.requantize()
    hidden = replica(pack([sequence[:-1] for sequence in sequences], world.device))[:, 0]
    targets = to_device(np.concatenate([sequence[1:] for sequence in sequences]), world.device)
    replica.logprobs(hidden, targets, trainer.passes.temperature)[0].sum().backward()

    squares, experts = torch.zeros(len(whole), 2, device=world.device), model.local_experts()
    for weight, parameter, span in trainer.gradient_shards():
        expected = (
            whole[weight.name].grad[experts.start : experts.stop]
            if weight.kind == "routed"
            else whole[weight.name].grad
        )
        actual, expected = parameter.main_grad.flatten()[span], expected.flatten()[span].float()
        squares[list(whole).index(weight.name)] = torch.stack([(actual - expected).norm(), expected.norm()]).square()
    dist.all_reduce(squares)
    error, worst = (squares[:, 0] / squares[:, 1].clamp(min=1e-30)).sqrt().max(0)
    _report(
        bool(error <= _TOLERANCE),
        f"gradients are within {error:.2%} of one process's, at worst in {list(whole)[worst]}",
    )


def check_run(folder: Path, weights_changed: bool) -> None:
    """A gap of 0 after an update that changed the weights shows that the update reached every sampler."""
    steps = read_records(folder / "metrics.jsonl")
    gaps = [step["logprob_gap_max"] for step in steps if step["logprob_gap_tokens"]]
    tokens = sum(step["logprob_gap_tokens"] for step in steps)
    _report(len(gaps) > 1 and not any(gaps), f"the largest gap in each step is {gaps}, over {tokens:,} tokens")
    updates = sum(bool(step["grad_norm"] and step["lr"] and not step["skipped_updates"]) for step in steps)
    outcome = "changed" if weights_changed else "stayed the same"
    _report(
        updates == len(steps) and weights_changed,
        f"{updates} of {len(steps)} steps made an update, and the weights {outcome}",
    )


def _report(passed: bool, finding: str) -> None:
    if not passed:
        raise UserError(f"self-check failed: {finding}.")
    logger.info(f"Self-check passed: {finding}.")
