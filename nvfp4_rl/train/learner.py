"""From one step's episodes to weight updates."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.algorithms import advantages, losses
from nvfp4_rl.algorithms.hooks import Hooks, own_advantages
from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.recipe import Rollout
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.errors import SettingError, UserError
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.episodes import Group, Trajectory
from nvfp4_rl.train.micro_batches import Scores
from nvfp4_rl.train.objective import RLObjective, gap
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Samples
from nvfp4_rl.train.teacher import Teacher
from nvfp4_rl.train.trainer import lr_scale


@dataclass(frozen=True)
class Experience:
    """A step's samples, one for each segment. Their columns are:

    - `sampler_logprobs`. `fresh`: whether the token came from the weights that the trainer holds, its cache included.
    - `old`: the trainer's log-probability before this step's updates. Absent if the only update's own pass gives it.
    - `advantage`; for PPO `value` and `return`; for the KL term `reference`; and a teacher's own.
    - `weight`: the token's share in its mini-batch's loss.
    """

    samples: Samples
    prompts: Tensor  # for each sample, the number of its group
    trajectories: Tensor  # for each sample, the place of its trajectory among the step's
    fresh_tokens: Tensor  # for each sample, how many of its trajectory's tokens the trainer's weights chose
    has_gradient: Tensor  # for each sample, False if it is known to add none
    advantages: Tensor  # for each trajectory. In PPO, the mean over its tokens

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
    hooks: Hooks = field(default_factory=Hooks)
    teacher: Teacher | None = None

    def prepare(self, groups: Sequence[Group], version: int) -> Experience:
        """Turn groups into samples with advantages. `version` is that of the trainer's weights."""
        algorithm = self.algorithm
        peers = [(group, seat) for group in groups for seat in group.by_seat()]
        played = [(group, trajectory) for group, seat in peers for trajectory in seat]
        trajectories = torch.repeat_interleave(torch.tensor([len(each.segments) for _, each in played]))
        prompts = torch.tensor([group.assignment.number for group, _ in played])[trajectories]
        fresh_tokens = torch.tensor([self._fresh_tokens(each, version) for _, each in played])[trajectories]
        samples = Samples.of_segments(played)
        has_gradient = torch.ones(len(samples), dtype=torch.bool)

        rewards = [self._shaped_rewards(seat) for _, seat in peers]
        by_trajectory = torch.zeros(len(played))
        if algorithm.name == "grpo":
            by_trajectory = torch.cat(list(map(self._advantages, rewards, (seat for _, seat in peers))))
            if self.hooks.advantage:  # it may draw random numbers, and all ranks must agree
                by_trajectory = self.policy.world.gather([by_trajectory])[0]
            samples.set_column("advantage", by_sample := by_trajectory[trajectories])
            if not (algorithm.kl or algorithm.entropy or self.teacher or self.hooks.loss):
                has_gradient = by_sample != 0
        experience = Experience(samples, prompts, trajectories, fresh_tokens, has_gradient, by_trajectory)
        self._add_scores(experience, version, all(set(each.versions) == {version} for _, each in played))
        if algorithm.name == "ppo":
            experience = replace(experience, advantages=self._add_gae(experience, torch.cat(rewards)))
        if self.teacher:
            self.teacher.read(samples)
        return experience

    def update(self, experience: Experience, step: int) -> dict[str, Any]:
        """Take the step's updates. Return their mean metrics, and the gap before the first of them."""
        policy = self.policy
        settings = policy.trainer.settings
        scale = lr_scale(settings, step, self.steps)
        policy.trainer.seed_rounding(self.seed, step)
        updates = [
            _with_outside_share(policy.forward_backward(batch, objective, is_last=True)) | policy.optim_step(scale)
            for batch, objective in self._mini_batches(experience, step)
        ]
        audited = self._audit(experience.samples) if self.rollout.audit else None
        checked = audited or updates[0]
        averaged = [name for name in updates[0] if not name.startswith(("gap_", "spike", "skipped"))]
        if not experience.has_gradient.all():  # groups with equal rewards, which are left out, have the least entropy
            averaged = [name for name in averaged if name != "entropy"]
        return {
            **{name: statistics.fmean(update[name] for update in updates) for name in averaged},
            "lr": scale * settings.lr,
            "trained_tokens": int(experience.samples.loss_tokens[experience.has_gradient].sum()),
            "logprob_gap_mean": checked["gap_sum"] / checked["gap_tokens"] if checked["gap_tokens"] else None,
            "logprob_gap_max": checked["gap_max"] if checked["gap_tokens"] else None,
            "logprob_gap_tokens": int(checked["gap_tokens"]),
            "skipped_updates": sum(update["skipped"] for update in updates),
            "spike": next((update["spike"] for update in updates if update["spike"]), None),
        }

    def _fresh_tokens(self, trajectory: Trajectory, version: int) -> int:
        has_older_keys = self.rollout.keep_cache and any(each < version for each in trajectory.versions)
        return 0 if has_older_keys else trajectory.versions[version]

    def _advantages(self, rewards: Tensor, peers: list[Trajectory]) -> Tensor:
        if not self.hooks.advantage:
            return advantages.group_advantages(rewards, self.algorithm.baseline, self.algorithm.normalize)
        extras = {
            "lengths": torch.tensor([peer.loss_tokens for peer in peers]),
            "truncated": torch.tensor([peer.truncated for peer in peers]),
            "fields": [dict(peer.fields) for peer in peers],
        }
        try:
            return own_advantages(self.hooks.advantage, rewards, extras)
        except UserError as error:  # on every rank, since all have the same rewards
            raise Stopped(SettingError("algorithm.advantage", str(error))) from None

    def _add_scores(self, experience: Experience, version: int, all_are_fresh: bool) -> None:
        """Add the columns that compare the sampler, the trainer before its updates, and the reference."""
        samples = experience.samples
        several_updates = self.algorithm.has_several_updates
        sampler_knows_old = self.rollout.exact and all_are_fresh
        for number, sample in samples.own.items():
            sample.columns["fresh"] = (sample.columns.pop("version") == version) & (experience.fresh_tokens[number] > 0)
            if several_updates:
                sample.columns["old"] = sample.columns["sampler_logprobs"]
        if self.algorithm.name == "ppo" or self.rollout.audit or (several_updates and not sampler_knows_old):
            scored = samples if self.rollout.audit else _where(samples, experience.has_gradient)
            if len(scored):
                _keep_scores(scored, self.policy.score(scored), {"logprobs": "old", "values": "value"})
        if self.reference is not None:
            with self.reference.as_it_began():  # it may be the policy itself
                _keep_scores(samples, self.policy.score(samples.bare(), self.reference), {"logprobs": "reference"})

    def _add_gae(self, experience: Experience, rewards: Tensor) -> Tensor:
        """Add PPO's advantages and returns, and return each trajectory's mean advantage.

        A trajectory's segments count as one response, rewarded at its end.
        """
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
        return torch.stack([each.mean() for each in estimates.split(whole_lengths.tolist())])

    def _audit(self, samples: Samples) -> dict[str, float] | None:
        """Return the gap over all samples on rank 0, which logs it."""
        columns = self.policy.world.on_first_rank(
            [header.owner for header in samples.headers],
            lambda number: [samples.own[number].columns[name] for name in ("old", "sampler_logprobs", "fresh")],
        )
        if not columns:
            return None
        return {name: value.item() for name, value in gap(*map(torch.cat, zip(*columns, strict=True))).items()}

    def _shaped_rewards(self, peers: list[Trajectory]) -> Tensor:
        lengths = torch.tensor([peer.longest_reply for peer in peers])
        penalties = advantages.overlong_penalty(
            lengths, self.rollout.max_tokens, self.algorithm.overlong_tokens, self.algorithm.overlong_penalty
        )
        return torch.tensor([peer.reward for peer in peers], dtype=torch.float64) - penalties

    def _mini_batches(self, experience: Experience, step: int) -> Iterator[tuple[Samples, RLObjective]]:
        """Yield the samples that each update runs, and its loss. Their weights also count those that are left out."""
        algorithm = self.algorithm
        rng = Random(f"mini-batches {self.seed} {step}")
        prompts = experience.prompts.unique().tolist()  # a prompt's samples stay together
        for _ in range(algorithm.epochs):
            rng.shuffle(prompts)
            for part in range(algorithm.mini_batches):
                chosen = torch.isin(experience.prompts, torch.tensor(prompts[part :: algorithm.mini_batches]))
                batch = _where(experience.samples, chosen)
                units = experience.prompts[chosen], experience.trajectories[chosen]
                average, scale = algorithm.average, 1.0
                if average == "fixed":
                    longest = len(experience.trajectories[chosen].unique()) * self.rollout.max_tokens
                    average, scale = "token", int(batch.loss_tokens.sum()) / longest
                batch.set_column("weight", losses.token_weights(batch.loss_tokens, *units, average))
                objective = RLObjective(algorithm, self.hooks.loss, self.teacher, scale)
                yield _where(experience.samples, experience.to_run(chosen)), objective


def _with_outside_share(sums: dict[str, float]) -> dict[str, float]:
    """Make it a share of the tokens that ran. The loss and the clipped share are 0 for those left out."""
    weight = sums.pop("weight", 1.0)
    if "importance_outside_share" in sums:
        sums["importance_outside_share"] /= weight
    return sums


def _where(samples: Samples, mask: Tensor) -> Samples:
    return samples.select(mask.nonzero()[:, 0].tolist())


def _keep_scores(samples: Samples, scores: dict[int, Scores], column_of: dict[str, str]) -> None:
    for number, own in scores.items():
        samples.own[number].columns |= {column: own[name] for name, column in column_of.items() if name in own}
