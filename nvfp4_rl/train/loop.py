"""The RL loop."""

from dataclasses import dataclass

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.report.run_log import RunLog, Stopwatch
from nvfp4_rl.tasks.chat import Chat
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.rollouts import Rollouts
from nvfp4_rl.train.summaries import eval_metrics, rollout_metrics, shown_episodes


@dataclass(frozen=True)
class Loop:
    recipe: Recipe
    policy: LanguageModel
    rollouts: Rollouts
    learner: Learner
    checkpoints: Checkpoints
    log: RunLog
    chat: Chat

    def run(self) -> None:
        """The policy's version is the number of steps that are done."""
        done, samplers = self.checkpoints.step, self.rollouts.samplers
        samplers.update(self.policy, version=done)
        self._evaluate_if_due(done)
        for step in range(done + 1, self.recipe.steps + 1):
            watch = Stopwatch()
            with watch("rollout"):
                groups, dropped = self.rollouts.collect(version=step - 1)
                samplers.pause()
            with watch("advantages"):
                samples = self.learner.prepare(groups, version=step - 1)
            with watch("train"):
                metrics = self.learner.update(samples, step)
            with watch("weight_update"):
                samplers.update(self.policy, version=step)
            metrics |= rollout_metrics(groups, version=step - 1) | {"dropped_groups": dropped} | watch.seconds
            self.log.step(step, metrics, shown_episodes(groups, self.chat))
            self.checkpoints.completed(step, rollouts=self.rollouts.state())
            self._evaluate_if_due(step)

    def _evaluate_if_due(self, step: int) -> None:
        settings = self.recipe.eval
        due = step in (0, self.recipe.steps) or (settings.every and step % settings.every == 0)
        if due and step not in self.log.accuracies:
            groups = self.rollouts.evaluate()
            self.log.evaluation(step, eval_metrics(groups, settings.samples), shown_episodes(groups, self.chat))
