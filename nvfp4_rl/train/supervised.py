"""The loop of next-token training, for pretraining and SFT."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.config.recipe import Pretrain
from nvfp4_rl.data.corpus import Corpus, Text
from nvfp4_rl.distributed.stopping import StopSignal
from nvfp4_rl.errors import SettingError
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.micro_batches import Scores, Statistics
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.trainer import lr_scale


def train_on(
    corpus: Corpus,
    policy: Policy,
    settings: Pretrain,
    seed: int,
    checkpoints: Checkpoints,
    stop: StopSignal,
    log: Callable[[int, dict[str, Any]], None],
) -> None:
    """Take the steps that remain. The last one is not saved as a checkpoint: it is the stage's result."""
    vocabulary, size = policy.model.blueprint.spec.vocabulary, settings.batch_size
    held_out = weighted(corpus.held_out)
    for step in range(checkpoints.step + 1, settings.steps + 1):
        stop.check(policy.world)
        before = {"held_out_loss_before": -policy.mean(held_out, "logprobs")} if held_out and step == 1 else {}
        policy.trainer.seed_rounding(seed, step)
        texts = [text for number in range((step - 1) * size, step * size) for text in corpus.texts(number)]
        if (highest := max(text.tokens.max() for text in texts)) >= vocabulary:
            raise SettingError(corpus.key, f"it has token {highest}, which the model's vocabulary lacks.")
        metrics = policy.forward_backward(weighted(texts), cross_entropy, is_last=True)
        metrics |= policy.optim_step(lr_scale(settings.optimizer, step, settings.steps)) | before
        if held_out and (step == settings.steps or (corpus.eval_every and step % corpus.eval_every == 0)):
            metrics["held_out_loss"] = -policy.mean(held_out, "logprobs")
        if step < settings.steps:
            checkpoints.completed(step)
        log(step, metrics)
        checkpoints.save_if_due()


def weighted(texts: Sequence[Text]) -> list[Sample]:
    """Return samples whose loss is the mean over all their scored tokens."""
    weight = 1 / torch.tensor(sum(text.scored for text in texts), dtype=torch.float64)
    return [
        Sample(text.tokens.astype("int64"), text.loss_positions, {"weight": weight.float().expand(text.scored)})
        for text in texts
    ]


def cross_entropy(scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
    return -(scores["logprobs"] * micro.columns["weight"]).sum(), {}
