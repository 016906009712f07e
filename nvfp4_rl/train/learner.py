"""From one step's episodes to weight updates: the pure functions of `algorithms`, put together."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.algorithms import advantages, losses
from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.recipe import Rollout
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.episodes import Group, Trajectory
from nvfp4_rl.rollout.holding import on_first_rank
from nvfp4_rl.train.packing import MicroBatch, Sample
from nvfp4_rl.train.passes import Scores, Statistics
from nvfp4_rl.train.trainer import Trainer, lr_scale


class Learner:
    """A sample's columns:

    - `prompt`: the number of its group. `weight`: the token's share in its mini-batch's loss.
    - `sampled`: the sampler's log-probability. `fresh`: whether it came from the weights that the trainer holds.
    - `old`: the trainer's before this step's updates. Absent if there is one update, whose own pass gives it.
    - `advantage`; for PPO `value` and `return`; for the KL term `reference`.

    Every rank computes advantages, mini-batches and weights. Only a sample's holder has its log-probabilities.
    """

    def __init__(
        self,
        trainer: Trainer,
        reference: LanguageModel | None,
        algorithm: Algorithm,
        rollout: Rollout,
        seed: int,
        steps: int,
    ) -> None:
        self.trainer = trainer
        self.reference = reference
        self._algorithm = algorithm
        self._rollout = rollout
        self._seed = seed
        self._steps = steps

    @property
    def policy(self) -> LanguageModel:
        return self.trainer.model

    def pause(self) -> None:
        """A sampler is about to run."""
        if self._rollout.release_memory and not self._rollout.max_staleness:
            self.trainer.release_gradients()

    def prepare(self, groups: Sequence[Group], version: int) -> list[Sample]:
        algorithm = self._algorithm
        rollout = self._rollout
        passes = self.trainer.passes
        peers = [(group.assignment.number, seat) for group in groups for seat in group.by_seat()]
        samples = [_sample(trajectory, number, version) for number, seat in peers for trajectory in seat]
        several_updates = algorithm.mini_batches * algorithm.epochs > 1
        versions = {each for _, seat in peers for trajectory in seat for each in trajectory.outline.versions}
        sampler_knows_old = rollout.exact and versions == {version}

        if algorithm.name == "ppo" or rollout.audit or (several_updates and not sampler_knows_old):
            _keep_scores(samples, passes.score(self.trainer.model, samples), {"logprobs": "old", "values": "value"})
        elif several_updates:
            for sample in samples:
                sample.columns["old"] = sample.columns["sampled"]
        if self.reference is not None:
            own_routes = [Sample(sample.tokens, sample.scored, held=sample.held) for sample in samples]
            with self.reference.without_adapters():  # it may be the policy itself
                _keep_scores(samples, passes.score(self.reference, own_routes), {"logprobs": "reference"})

        rewards = [self._shaped_rewards(seat) for _, seat in peers]
        if algorithm.name == "ppo":
            _add_gae(samples, self._all_values(samples), torch.cat(rewards), algorithm)
        else:
            each = [advantages.group_advantages(r, algorithm.baseline, algorithm.normalize) for r in rewards]
            _set_column(samples, "advantage", torch.cat(each))
        return samples

    def update(self, samples: list[Sample], step: int) -> dict[str, Any]:
        """Return the mean metrics of the step's updates, and the gap before the first of them."""
        scale = lr_scale(self.trainer.settings, step, self._steps)
        self.trainer.seed_rounding(self._seed, step)
        objective = partial(loss, self._algorithm)
        updates = [self.trainer.step(batch, objective, scale) for batch in self._mini_batches(samples, step)]
        audited = self._audit(samples) if self._rollout.audit else None
        gap = audited or updates[0]
        averaged = [name for name in updates[0] if not name.startswith(("gap_", "spike", "skipped"))]
        return {
            **{name: statistics.fmean(update[name] for update in updates) for name in averaged},
            "lr": scale * self.trainer.settings.lr,
            "logprob_gap_mean": gap["gap_sum"] / gap["gap_tokens"] if gap["gap_tokens"] else None,
            "logprob_gap_max": gap["gap_max"] if gap["gap_tokens"] else None,
            "logprob_gap_tokens": int(gap["gap_tokens"]),
            "skipped_updates": sum(update["skipped"] for update in updates),
            "spike": next((update["spike"] for update in updates if update["spike"]), None),
        }

    def _audit(self, samples: list[Sample]) -> dict[str, float] | None:
        """Return the gap over all samples on rank 0, which logs it."""
        columns = on_first_rank(
            self.trainer.passes.world,
            [sample.holder for sample in samples],
            lambda place: [samples[place].columns[name] for name in ("old", "sampled", "fresh")],
        )
        if not columns:
            return None
        return {name: value.item() for name, value in _gap(*map(torch.cat, zip(*columns, strict=True))).items()}

    def _all_values(self, samples: list[Sample]) -> list[Tensor]:
        """Every rank needs them, since advantages are whitened over all of a step's tokens."""
        own = [(place, sample.columns["value"]) for place, sample in enumerate(samples) if "value" in sample.columns]
        values = dict(own if samples[0].holder is None else self.trainer.passes.world.gather(own))
        return [values[place] for place in range(len(samples))]

    def _shaped_rewards(self, peers: list[Trajectory]) -> Tensor:
        lengths = torch.tensor([peer.longest_reply for peer in peers])
        penalties = advantages.overlong_penalty(
            lengths, self._rollout.max_tokens, self._algorithm.overlong_tokens, self._algorithm.overlong_penalty
        )
        return torch.tensor([peer.reward for peer in peers], dtype=torch.float64) - penalties

    def _mini_batches(self, samples: list[Sample], step: int) -> Iterator[list[Sample]]:
        """A prompt's samples stay together."""
        algorithm = self._algorithm
        rng = Random(f"mini-batches {self._seed} {step}")
        prompt_of = [int(sample.columns["prompt"][0]) for sample in samples]
        prompts = sorted(set(prompt_of))
        for _ in range(algorithm.epochs):
            rng.shuffle(prompts)
            for part in range(algorithm.mini_batches):
                chosen = set(prompts[part :: algorithm.mini_batches])
                batch = [sample for sample, prompt in zip(samples, prompt_of, strict=True) if prompt in chosen]
                lengths = torch.tensor([sample.scored_count for sample in batch])
                numbers = torch.tensor([prompt for prompt in prompt_of if prompt in chosen])
                _set_column(batch, "weight", losses.token_weights(lengths, numbers, algorithm.average))
                yield batch


def loss(algorithm: Algorithm, scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
    """Return this micro-batch's part of the mini-batch's loss and metrics."""
    logprobs = scores["logprobs"]
    columns = micro.columns
    importance = algorithm.importance
    old = columns.get("old", logprobs.detach())
    log_ratio = logprobs - old
    if algorithm.ratio == "sequence":
        log_ratio = losses.sequence_log_ratio(log_ratio, micro.sequence)
    per_token, clipped = losses.policy_loss(
        log_ratio, columns["advantage"], algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
    )
    logged = {"entropy": scores["entropy"], "clipped_share": clipped}

    if importance.mode != "none":
        sequence = micro.sequence if importance.level == "sequence" else None
        weights, logged["importance_outside_share"] = losses.importance_weights(
            old - columns["sampled"], sequence, importance.bounds, mask=importance.mode == "mask"
        )
        per_token = per_token * weights
    if algorithm.entropy:
        per_token = per_token - algorithm.entropy * scores["entropy"]
    if algorithm.kl:
        logged["kl"] = losses.kl_estimate(logprobs, columns["reference"])
        per_token = per_token + algorithm.kl * logged["kl"]
    if algorithm.name == "ppo":
        logged["value_loss"] = losses.value_loss(
            scores["values"], columns["value"], columns["return"], algorithm.value.clip
        )
        per_token = per_token + algorithm.value.weight * logged["value_loss"]

    metrics = {name: (values * columns["weight"]).sum() for name, values in logged.items()}
    return (per_token * columns["weight"]).sum(), metrics | _gap(logprobs, columns["sampled"], columns["fresh"])


def _gap(trainer: Tensor, sampler: Tensor, fresh: Tensor) -> Statistics:
    gap = torch.nn.functional.pad((trainer - sampler).abs() * fresh, (0, 1))  # never empty
    return {"gap_sum": gap.sum(), "gap_max": gap.max(), "gap_tokens": fresh.sum()}


def _sample(trajectory: Trajectory, prompt: int, version: int) -> Sample:
    columns = {
        "prompt": torch.tensor(prompt).expand(trajectory.outline.sampled),
        "sampled": torch.tensor(trajectory.logprobs),
        "fresh": torch.tensor(trajectory.versions) == version,
    }
    routes = np.stack(trajectory.routes) if trajectory.routes else None
    return Sample(np.array(trajectory.tokens), np.array(trajectory.sampled), columns, routes, trajectory.held)


def _keep_scores(samples: list[Sample], scores: list[Scores], column_of: dict[str, str]) -> None:
    for sample, own in zip(samples, scores, strict=True):
        sample.columns |= {column: own[name] for name, column in column_of.items() if name in own}


def _add_gae(samples: list[Sample], values: list[Tensor], rewards: Tensor, algorithm: Algorithm) -> None:
    estimates = advantages.gae(rewards, values, algorithm.value.gamma, algorithm.value.gae_lambda)
    _set_column(samples, "return", [value + estimate for value, estimate in zip(values, estimates, strict=True)])
    if algorithm.normalize:
        estimates = list(advantages.whiten(torch.cat(estimates)).split([len(value) for value in values]))
    _set_column(samples, "advantage", estimates)


def _set_column(samples: Sequence[Sample], name: str, values: Sequence[Tensor] | Tensor) -> None:
    """Each sample takes a value for every token, or one for all."""
    for sample, value in zip(samples, values, strict=True):
        sample.columns[name] = value.float().clone().expand(sample.scored_count)  # a view would be sent with its base
