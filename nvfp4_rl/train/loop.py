"""The RL loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from nvfp4_rl.config.recipe import Eval
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.task import HeldOutSet
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import Outage
from nvfp4_rl.report.run_log import RunLog
from nvfp4_rl.rollout.buffer import GroupBuffer
from nvfp4_rl.rollout.episodes import Group
from nvfp4_rl.rollout.summaries import check_names_a_figure, eval_metrics, rollout_metrics
from nvfp4_rl.rollout.transcripts import saved_responses, shown_episodes
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.divergence import Divergence
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.phases import AllocatorGauge, Phases


def take_step(
    step: int, buffer: GroupBuffer, learner: Learner, phase: Phases, with_kl: bool = False
) -> tuple[list[Group], dict[str, Any]]:
    """Return the groups that the step trained on, and its metrics. The policy's version is the steps that are done."""
    with phase("rollout"):
        groups, counts = buffer.collect(version=step - 1)
    buffer.samplers.pause()
    with phase("advantages"):
        samples = learner.prepare(groups, version=step - 1)
        divergence = _quantization_kl(learner, samples) if with_kl else {}
    with phase("train"):
        metrics = learner.update(samples, step)
    learner.pause()
    with phase("weight_update"):
        buffer.samplers.update(learner.policy, version=step)
    return groups, metrics | rollout_metrics(groups, version=step - 1) | counts | divergence | phase.metrics()


def _quantization_kl(learner: Learner, samples: Sequence[Sample]) -> dict[str, float]:
    if not samples:
        return {}
    divergence = Divergence(learner.policy, learner.trainer.passes, samples)
    return {"quantization_kl": divergence.per_token(divergence.sums()).value}


@dataclass(frozen=True)
class Loop:
    steps: int
    buffer: GroupBuffer
    learner: Learner
    checkpoints: Checkpoints
    log: RunLog
    chat: Chat
    held_out: Sequence[HeldOutSet]
    evaluation: Eval
    kl_every: int = 0

    def run(self) -> None:
        done = self.checkpoints.step
        world = self.learner.trainer.passes.world
        gauge = AllocatorGauge() if world.device.type == "cuda" else None
        self.learner.pause()  # a self-check may have just computed gradients
        self.buffer.samplers.update(self.learner.policy, version=done)
        self.checkpoints.consider(self.log.evaluations)
        self._evaluate_if_due(done)
        for step in range(done + 1, self.steps + 1):
            with_kl = bool(self.kl_every) and (step - 1) % self.kl_every == 0
            groups, metrics = take_step(step, self.buffer, self.learner, Phases(world, gauge), with_kl)
            self.checkpoints.completed(step, rollouts=self.buffer.state())
            episodes = shown_episodes(groups, self.chat, world)
            with _stopping_together(world):
                self.log.step(step, metrics, episodes)
            self.checkpoints.save_if_due()
            self._evaluate_if_due(step)

    def _evaluate_if_due(self, step: int) -> None:
        settings = self.evaluation
        due = step in (0, self.steps) or (settings.every and step % settings.every == 0)
        if not due or step in self.log.evaluations:
            return
        world = self.learner.trainer.passes.world
        by_set = self.buffer.evaluate(self.held_out, settings.temperature, step)
        responses = saved_responses(by_set, self.chat, world) if settings.save_responses else None
        episodes = [episode for groups in by_set.values() for episode in shown_episodes(groups, self.chat, world)]
        with _stopping_together(world):
            if not self.log.evaluations:
                check_names_a_figure(settings.correct, by_set)
            if responses is not None:
                self.log.responses(step, responses)
            self.log.evaluation(step, eval_metrics(by_set, settings.correct), episodes)
        self.checkpoints.evaluated(self.log.evaluations[step])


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
