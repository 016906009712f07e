"""The RL loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nvfp4_rl.config.recipe import Eval
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import Outage
from nvfp4_rl.report.run_log import RunLog
from nvfp4_rl.rollout.buffer import GroupBuffer
from nvfp4_rl.rollout.episodes import Group
from nvfp4_rl.rollout.evaluation import Evaluation
from nvfp4_rl.rollout.summaries import check_names_a_figure, eval_metrics, rollout_metrics
from nvfp4_rl.rollout.transcripts import saved_responses, shown_episodes
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.divergence import Divergence
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.phases import AllocatorGauge, Phases
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Samples


def take_step(
    step: int, policy: Policy, buffer: GroupBuffer, learner: Learner, phase: Phases, with_kl: bool = False
) -> tuple[list[Group], dict[str, Any]]:
    """Take one RL step. Return the groups that it trained on, and its metrics."""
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
    return groups, rollout_metrics(groups, version) | metrics | counts | divergence | phase.metrics()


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
    kl_every: int = 0

    def run(self) -> None:
        policy = self.policy
        done = self.checkpoints.step
        gauge = AllocatorGauge() if policy.world.device.type == "cuda" else None
        policy.sync_weights()
        self.checkpoints.consider(self.log.evaluations)
        self._evaluate_if_due(done)
        for step in range(done + 1, self.steps + 1):
            with_kl = bool(self.kl_every) and (step - 1) % self.kl_every == 0
            groups, metrics = take_step(step, policy, self.buffer, self.learner, Phases(policy.world, gauge), with_kl)
            self.checkpoints.completed(step, rollouts=self.buffer.state())
            episodes = shown_episodes(groups, policy.chat, policy.world)
            with _stopping_together(policy.world):
                self.log.step(step, metrics, episodes)
            self.checkpoints.save_if_due()
            self._evaluate_if_due(step)

    def _evaluate_if_due(self, step: int) -> None:
        settings = self.settings
        due = step in (0, self.steps) or (settings.every and step % settings.every == 0)
        if not due or step in self.log.evaluations:
            return
        chat, world = self.policy.chat, self.policy.world
        by_set = self.evaluation.play(self.policy.sample, step)
        responses = saved_responses(by_set, chat, world) if settings.save_responses else None
        episodes = [episode for groups in by_set.values() for episode in shown_episodes(groups, chat, world)]
        with _stopping_together(world):
            if not self.log.evaluations:
                check_names_a_figure(settings.correct, by_set)
            if responses is not None:
                self.log.responses(step, responses)
            self.log.evaluation(step, eval_metrics(by_set, settings.correct), episodes)
        self.checkpoints.evaluated(self.log.evaluations[step])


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
