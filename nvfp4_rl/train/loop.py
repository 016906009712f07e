"""The RL loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from nvfp4_rl.config.recipe import Eval, Logging
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import Outage
from nvfp4_rl.report.run_log import RunLog
from nvfp4_rl.rollout.buffer import GroupBuffer
from nvfp4_rl.rollout.episodes import Group
from nvfp4_rl.rollout.evaluation import Evaluation
from nvfp4_rl.rollout.summaries import check_names_a_figure, eval_metrics, rollout_metrics
from nvfp4_rl.rollout.transcripts import saved_responses, shown_episodes, whole_groups
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.code_changes import CodeChanges
from nvfp4_rl.train.divergence import Divergence
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.phases import AllocatorGauge, Phases
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Samples


class Step(NamedTuple):
    groups: list[Group]  # that it trained on
    metrics: dict[str, Any]
    advantages: list[float]  # for each of their trajectories, in the order of `Group.by_seat`


def take_step(
    step: int, policy: Policy, buffer: GroupBuffer, learner: Learner, phase: Phases, with_kl: bool = False
) -> Step:
    version = policy.version
    with phase("rollout"):
        groups, counts = buffer.collect(version)
    policy.pause_sampling()
    with phase("advantages"):
        experience = learner.prepare(groups, version)
        divergence = _quantization_kl(policy, experience.samples) if with_kl else {}
    with phase("train"):
        metrics = learner.update(experience, step)
    policy.release_gradients()  # before the next phase, so that its peak of memory leaves them out
    with phase("weight_update"):
        policy.sync_weights()
    metrics = rollout_metrics(groups, version) | metrics | counts | divergence | phase.metrics()
    return Step(groups, metrics, experience.advantages.tolist())


@dataclass(frozen=True)
class Loop:
    """RL's steps, with their logs, checkpoints and evaluations."""

    steps: int
    policy: Policy
    buffer: GroupBuffer
    learner: Learner
    checkpoints: Checkpoints
    log: RunLog
    evaluation: Evaluation
    settings: Eval
    logging: Logging

    def run(self) -> None:
        policy = self.policy
        done = self.checkpoints.step
        gauge = AllocatorGauge() if policy.world.device.type == "cuda" else None
        policy.sync_weights()
        self.checkpoints.consider(self.log.evaluations)
        self._evaluate_if_due(done)
        codes = CodeChanges(policy)
        kl_every = self.logging.quantization_kl_every
        for step in range(done + 1, self.steps + 1):
            with_kl = bool(kl_every) and (step - 1) % kl_every == 0
            taken = take_step(step, policy, self.buffer, self.learner, Phases(policy.world, gauge), with_kl)
            self.checkpoints.completed(step, rollouts=self.buffer.state())
            self._record(step, taken, codes.metrics())
            self.checkpoints.save_if_due()
            self._evaluate_if_due(step)

    def _record(self, step: int, taken: Step, more_metrics: dict[str, float]) -> None:
        chat, world = self.policy.chat, self.policy.world
        episodes = shown_episodes(taken.groups, chat, world)
        is_due = step in (1, self.steps) or step % self.logging.groups_every == 0
        groups = whole_groups(taken.groups, taken.advantages, self.logging.groups if is_due else 0, chat, world)
        with _stopping_together(world):
            self.log.step(step, taken.metrics | more_metrics, episodes)
            self.log.groups(step, groups)

    def _evaluate_if_due(self, step: int) -> None:
        settings = self.settings
        due = step in (0, self.steps) or (settings.every and step % settings.every == 0)
        begins_a_branch = step == self.checkpoints.branch_step
        if not (due or begins_a_branch) or step in self.log.evaluations:
            return
        chat, world = self.policy.chat, self.policy.world
        by_set = self.evaluation.play(self.policy.sample, step)
        responses = saved_responses(by_set, chat, world) if settings.save_responses else None
        episodes = [episode for groups in by_set.values() for episode in shown_episodes(groups, chat, world)]
        taught = self._teacher_kl([group for groups in by_set.values() for group in groups])
        with _stopping_together(world):
            if not self.log.evaluations:
                check_names_a_figure(settings.correct, by_set)
            if responses is not None:
                self.log.responses(step, responses)
            self.log.evaluation(step, eval_metrics(by_set, settings.correct) | taught, episodes)
        self.checkpoints.evaluated(self.log.evaluations[step])

    def _teacher_kl(self, groups: list[Group]) -> dict[str, float]:
        if not (teacher := self.learner.teacher):
            return {}
        samples = Samples.of_segments((group, each) for group in groups for each in group.trajectories)
        return {"teacher_kl": teacher.mean_kl(samples.bare())}


def _quantization_kl(policy: Policy, samples: Samples) -> dict[str, float]:
    divergence = Divergence(policy.model, policy.trainer.runner, samples)
    return {"quantization_kl": divergence.per_token(divergence.sums()).value}


@contextmanager
def _stopping_together(world: World) -> Iterator[None]:
    """Turn one rank's failure in this block, such as a tracker's, into a stop of all, so that they can save."""
    own = None
    try:
        yield
    except Exception as error:
        own = error
    if causes := world.gather([f"{type(own).__name__}: {own}"] if own else []):
        raise Stopped(own or Outage(f"another rank failed with {causes[0]}"))
