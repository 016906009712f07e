"""RL's loss on one micro-batch: the pure functions of `algorithms`, put together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nvfp4_rl.algorithms import losses
from nvfp4_rl.algorithms.hooks import Loss, own_loss
from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.errors import blaming
from nvfp4_rl.train.micro_batches import Scores, Statistics
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.teacher import Teacher

_SHOWN_TO_A_LOSS = ("advantage", "sampler_logprobs", "reference", "value", "return")


@dataclass(frozen=True)
class RLObjective:
    """Returns a micro-batch's part of the mini-batch's loss and metrics."""

    algorithm: Algorithm
    own_loss: Loss | None = None
    teacher: Teacher | None = None
    scale: float = 1.0  # of the loss, but not of the metrics, which stay means

    def __call__(self, scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
        algorithm, columns, logprobs = self.algorithm, micro.columns, scores["logprobs"]
        importance = algorithm.importance
        old = columns.get("old", logprobs.detach())
        per_token, logged = self._policy_loss(logprobs, old, micro)
        logged["entropy"] = scores["entropy"]
        if importance.mode != "none":
            sequence = micro.sequence if importance.level == "sequence" else None
            weights, logged["importance_outside_share"] = losses.importance_weights(
                old - columns["sampler_logprobs"], sequence, importance.bounds, mask=importance.mode == "mask"
            )
            per_token = per_token * weights
        # Within kept sets, neither term could see or undo that the policy narrows them.
        if algorithm.entropy:
            per_token = per_token - algorithm.entropy * scores.get("whole_entropy", scores["entropy"])
        if algorithm.kl:
            logged["kl"] = losses.kl_estimate(scores.get("whole_logprobs", logprobs), columns["reference"])
            per_token = per_token + algorithm.kl * logged["kl"]
        if self.teacher:
            logged["teacher_kl"] = self.teacher.kl(scores["hidden"], micro)
            per_token = per_token + algorithm.teacher.weight * logged["teacher_kl"]
        if algorithm.name == "ppo":
            logged["value_loss"] = losses.value_loss(
                scores["values"], columns["value"], columns["return"], algorithm.value.clip
            )
            per_token = per_token + algorithm.value.weight * logged["value_loss"]

        metrics = {name: (values * columns["weight"]).sum() for name, values in logged.items()}
        metrics |= gap(logprobs, columns["sampler_logprobs"], columns["fresh"]) | {"weight": columns["weight"].sum()}
        return self.scale * (per_token * columns["weight"]).sum(), metrics

    def _policy_loss(self, logprobs: Tensor, old: Tensor, micro: MicroBatch) -> tuple[Tensor, Statistics]:
        algorithm, columns = self.algorithm, micro.columns
        if self.own_loss:
            shown = {name: columns[name] for name in _SHOWN_TO_A_LOSS if name in columns}
            with blaming("algorithm.loss"):
                return own_loss(self.own_loss, logprobs, shown | {"old": old, "sequence": micro.sequence}), {}
        log_ratio = logprobs - old
        if algorithm.ratio == "sequence":
            log_ratio = losses.sequence_log_ratio(log_ratio, micro.sequence)
        if algorithm.loss == "cispo":
            per_token, clipped = losses.cispo_loss(logprobs, log_ratio, columns["advantage"], algorithm.clip_high)
        else:
            per_token, clipped = losses.policy_loss(
                log_ratio, columns["advantage"], algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
            )
        return per_token, {"clipped_share": clipped}


def gap(trainer: Tensor, sampler: Tensor, fresh: Tensor) -> Statistics:
    """Compare the log-probabilities of the tokens that the trainer's own weights sampled."""
    differences = torch.nn.functional.pad((trainer - sampler).abs() * fresh, (0, 1))  # never empty
    return {"gap_sum": differences.sum(), "gap_max": differences.max(), "gap_tokens": fresh.sum()}
