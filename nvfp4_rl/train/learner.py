"""From one step's episodes to weight updates: the pure functions of `algorithms`, put together."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.algorithms import advantages, losses
from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.recipe import Rollout
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.episodes import Group, Trajectory
from nvfp4_rl.train.micro_batches import Scores, Statistics
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Samples
from nvfp4_rl.train.trainer import lr_scale


@dataclass(frozen=True)
class Experience:
    """A step's samples, one for each segment. Their columns are:

    - `sampler_logprobs`. `fresh`: whether the token came from the weights that the trainer holds.
    - `old`: the trainer's log-probability before this step's updates. Absent if the only update's own pass gives it.
    - `advantage`; for PPO `value` and `return`; for the KL term `reference`.
    - `weight`: the token's share in its mini-batch's loss.
    """

    samples: Samples
    prompts: Tensor  # for each sample, the number of its group
    trajectories: Tensor  # for each sample, the place of its trajectory among the step's
    fresh_tokens: Tensor  # for each sample, how many of its trajectory's tokens the trainer's weights chose
    has_gradient: Tensor  # for each sample, False if it is known to add none

    def to_run(self, chosen: Tensor) -> Tensor:
        """Return which of the `chosen` samples an update runs: those with a gradient.

        If those have no fresh token, or there are none, one more trajectory runs, so that the gap is still checked.
        """
        needed = chosen & self.has_gradient
        if self.fresh_tokens[needed].any() or (needed.any() and not self.fresh_tokens[chosen].any()):
            return needed
        freshest = self.fresh_tokens.where(chosen, -1).argmax()
        return needed | (self.trajectories == self.trajectories[freshest])


@dataclass(frozen=True)
class Learner:
    """Every rank computes advantages, mini-batches and weights from the headers, and sets its own samples' columns."""

    policy: Policy
    reference: LanguageModel | None
    algorithm: Algorithm
    rollout: Rollout
    seed: int
    steps: int

    def prepare(self, groups: Sequence[Group], version: int) -> Experience:
        """Turn groups into samples with advantages. `version` is that of the trainer's weights."""
        algorithm = self.algorithm
        peers = [(group, seat) for group in groups for seat in group.by_seat()]
        played = [(group, trajectory) for group, seat in peers for trajectory in seat]
        trajectories = torch.repeat_interleave(torch.tensor([len(each.segments) for _, each in played]))
        prompts = torch.tensor([group.assignment.number for group, _ in played])[trajectories]
        fresh_tokens = torch.tensor([each.versions[version] for _, each in played])[trajectories]
        samples = Samples.of_segments(played)
        has_gradient = torch.ones(len(samples), dtype=torch.bool)

        rewards = [self._shaped_rewards(seat) for _, seat in peers]
        if algorithm.name == "grpo":
            by_seat = [advantages.group_advantages(each, algorithm.baseline, algorithm.normalize) for each in rewards]
            samples.set_column("advantage", by_sample := torch.cat(by_seat)[trajectories])
            if not (algorithm.kl or algorithm.entropy):
                has_gradient = by_sample != 0
        experience = Experience(samples, prompts, trajectories, fresh_tokens, has_gradient)
        self._add_scores(experience, version, all(set(each.versions) == {version} for _, each in played))
        if algorithm.name == "ppo":
            self._add_gae(experience, torch.cat(rewards))
        return experience

    def update(self, experience: Experience, step: int) -> dict[str, Any]:
        """Take the step's updates. Return their mean metrics, and the gap before the first of them."""
        policy = self.policy
        settings = policy.trainer.settings
        scale = lr_scale(settings, step, self.steps)
        policy.trainer.seed_rounding(self.seed, step)
        objective = partial(loss, self.algorithm)
        updates = [
            _with_outside_share(policy.forward_backward(batch, objective, is_last=True)) | policy.optim_step(scale)
            for batch in self._mini_batches(experience, step)
        ]
        audited = self._audit(experience.samples) if self.rollout.audit else None
        gap = audited or updates[0]
        averaged = [name for name in updates[0] if not name.startswith(("gap_", "spike", "skipped"))]
        if not experience.has_gradient.all():  # groups with equal rewards, which are left out, have the least entropy
            averaged = [name for name in averaged if name != "entropy"]
        return {
            **{name: statistics.fmean(update[name] for update in updates) for name in averaged},
            "lr": scale * settings.lr,
            "trained_tokens": int(experience.samples.loss_tokens[experience.has_gradient].sum()),
            "logprob_gap_mean": gap["gap_sum"] / gap["gap_tokens"] if gap["gap_tokens"] else None,
            "logprob_gap_max": gap["gap_max"] if gap["gap_tokens"] else None,
            "logprob_gap_tokens": int(gap["gap_tokens"]),
            "skipped_updates": sum(update["skipped"] for update in updates),
            "spike": next((update["spike"] for update in updates if update["spike"]), None),
        }

    def _add_scores(self, experience: Experience, version: int, all_are_fresh: bool) -> None:
        """Add the columns that compare the sampler, the trainer before its updates, and the reference."""
        samples = experience.samples
        several_updates = self.algorithm.mini_batches * self.algorithm.epochs > 1
        sampler_knows_old = self.rollout.exact and all_are_fresh
        for sample in samples.own.values():
            sample.columns["fresh"] = sample.columns.pop("version") == version
            if several_updates:
                sample.columns["old"] = sample.columns["sampler_logprobs"]
        if self.algorithm.name == "ppo" or self.rollout.audit or (several_updates and not sampler_knows_old):
            scored = samples if self.rollout.audit else _where(samples, experience.has_gradient)
            if len(scored):
                _keep_scores(scored, self.policy.score(scored), {"logprobs": "old", "values": "value"})
        if self.reference is not None:
            with self.reference.without_adapters():  # it may be the policy itself
                _keep_scores(samples, self.policy.score(samples.bare(), self.reference), {"logprobs": "reference"})

    def _add_gae(self, experience: Experience, rewards: Tensor) -> None:
        """Add PPO's advantages and returns. A trajectory's segments count as one response, rewarded at its end."""
        samples = experience.samples
        settings = self.algorithm.value
        # Every rank needs all values, since advantages are whitened over the whole step.
        own = [(number, sample.columns["value"]) for number, sample in samples.own.items()]
        by_number = dict(own if samples.headers[0].owner is None else self.policy.world.gather(own))
        values = torch.cat([by_number[number] for number in range(len(samples))])
        lengths = samples.loss_tokens
        whole_lengths = torch.bincount(experience.trajectories, lengths).long()
        by_trajectory = values.split(whole_lengths.tolist())
        estimates = torch.cat(advantages.gae(rewards, by_trajectory, settings.gamma, settings.gae_lambda))
        samples.set_column("return", (values + estimates).split(lengths.tolist()))
        if self.algorithm.normalize:
            estimates = advantages.whiten(estimates)
        samples.set_column("advantage", estimates.split(lengths.tolist()))

    def _audit(self, samples: Samples) -> dict[str, float] | None:
        """Return the gap over all samples on rank 0, which logs it."""
        columns = self.policy.world.on_first_rank(
            [header.owner for header in samples.headers],
            lambda number: [samples.own[number].columns[name] for name in ("old", "sampler_logprobs", "fresh")],
        )
        if not columns:
            return None
        return {name: value.item() for name, value in _gap(*map(torch.cat, zip(*columns, strict=True))).items()}

    def _shaped_rewards(self, peers: list[Trajectory]) -> Tensor:
        lengths = torch.tensor([peer.longest_reply for peer in peers])
        penalties = advantages.overlong_penalty(
            lengths, self.rollout.max_tokens, self.algorithm.overlong_tokens, self.algorithm.overlong_penalty
        )
        return torch.tensor([peer.reward for peer in peers], dtype=torch.float64) - penalties

    def _mini_batches(self, experience: Experience, step: int) -> Iterator[Samples]:
        """Yield the samples that each update runs. Their weights also count those that are left out."""
        algorithm = self.algorithm
        rng = Random(f"mini-batches {self.seed} {step}")
        prompts = experience.prompts.unique().tolist()  # a prompt's samples stay together
        for _ in range(algorithm.epochs):
            rng.shuffle(prompts)
            for part in range(algorithm.mini_batches):
                chosen = torch.isin(experience.prompts, torch.tensor(prompts[part :: algorithm.mini_batches]))
                batch = _where(experience.samples, chosen)
                units = experience.prompts[chosen], experience.trajectories[chosen]
                batch.set_column("weight", losses.token_weights(batch.loss_tokens, *units, algorithm.average))
                yield _where(experience.samples, experience.to_run(chosen))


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
            old - columns["sampler_logprobs"], sequence, importance.bounds, mask=importance.mode == "mask"
        )
        per_token = per_token * weights
    # Within kept sets, neither term could see or undo that the policy narrows them.
    if algorithm.entropy:
        per_token = per_token - algorithm.entropy * scores.get("whole_entropy", scores["entropy"])
    if algorithm.kl:
        logged["kl"] = losses.kl_estimate(scores.get("whole_logprobs", logprobs), columns["reference"])
        per_token = per_token + algorithm.kl * logged["kl"]
    if algorithm.name == "ppo":
        logged["value_loss"] = losses.value_loss(
            scores["values"], columns["value"], columns["return"], algorithm.value.clip
        )
        per_token = per_token + algorithm.value.weight * logged["value_loss"]

    metrics = {name: (values * columns["weight"]).sum() for name, values in logged.items()}
    metrics |= _gap(logprobs, columns["sampler_logprobs"], columns["fresh"]) | {"weight": columns["weight"].sum()}
    return (per_token * columns["weight"]).sum(), metrics


def _with_outside_share(sums: dict[str, float]) -> dict[str, float]:
    """Make it a share of the tokens that ran. The loss and the clipped share are 0 for those left out."""
    weight = sums.pop("weight", 1.0)
    if "importance_outside_share" in sums:
        sums["importance_outside_share"] /= weight
    return sums


def _where(samples: Samples, mask: Tensor) -> Samples:
    return samples.select(mask.nonzero()[:, 0].tolist())


def _gap(trainer: Tensor, sampler: Tensor, fresh: Tensor) -> Statistics:
    gap = torch.nn.functional.pad((trainer - sampler).abs() * fresh, (0, 1))  # never empty
    return {"gap_sum": gap.sum(), "gap_max": gap.max(), "gap_tokens": fresh.sum()}


def _keep_scores(samples: Samples, scores: dict[int, Scores], column_of: dict[str, str]) -> None:
    for number, own in scores.items():
        samples.own[number].columns |= {column: own[name] for name, column in column_of.items() if name in own}
