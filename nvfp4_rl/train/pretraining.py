"""The loop of next-token training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.config.recipe import Pretrain
from nvfp4_rl.data.corpus import Corpus
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.errors import SettingError
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.micro_batches import Scores, Statistics
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.trainer import lr_scale


def pretrain(
    policy: Policy,
    corpus: Corpus,
    settings: Pretrain,
    seed: int,
    checkpoints: Checkpoints,
    stop: StopSignal,
    log: Callable[[int, dict[str, Any]], None],
) -> None:
    """Take the steps that remain. The last one is not saved as a checkpoint: it is the stage's result."""
    for step in range(checkpoints.step + 1, settings.steps + 1):
        stop.check(policy.world)
        policy.trainer.seed_rounding(seed, step)
        batch = _batch(corpus, step, settings.batch_size, policy.model.blueprint.spec.vocabulary)
        metrics = policy.forward_backward(batch, _cross_entropy, is_last=True)
        metrics |= policy.optim_step(lr_scale(settings.optimizer, step, settings.steps))
        if step < settings.steps:
            checkpoints.completed(step)
        log(step, metrics)
        checkpoints.save_if_due()


def _batch(corpus: Corpus, step: int, size: int, vocabulary: int) -> list[Sample]:
    texts = [corpus.sequence(number) for number in range((step - 1) * size, step * size)]
    if (highest := max(text.tokens.max() for text in texts)) >= vocabulary:
        raise SettingError("pretrain.data", f"it has token {highest}, which the model's vocabulary lacks.")
    weight = torch.tensor(1 / sum(len(text.loss_positions) for text in texts))
    return [
        Sample(text.tokens, text.loss_positions, {"weight": weight.expand(len(text.loss_positions))}) for text in texts
    ]


def _cross_entropy(scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
    return -(scores["logprobs"] * micro.columns["weight"]).sum(), {}
