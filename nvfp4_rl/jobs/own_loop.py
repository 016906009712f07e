"""A rank's side of `nvfp4_rl.Policy`. Every rank gets the same calls, so all refuse a wrong one together."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nvfp4_rl.checkpoint.run_folder import is_occupied
from nvfp4_rl.data.chat import with_system_prompt
from nvfp4_rl.data.demonstrations import Demonstration
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.data.sft_corpus import whole_texts_of
from nvfp4_rl.envs.problem import Problem, Reply
from nvfp4_rl.envs.scoring import Scoring
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.assembly import retention
from nvfp4_rl.jobs.calls import LossAnswer, LossQuery, ProblemOfSet
from nvfp4_rl.jobs.records import record_settings
from nvfp4_rl.jobs.session import Session
from nvfp4_rl.rollout.episodes import Assignment, Group, Trajectory
from nvfp4_rl.rollout.failures import Failures
from nvfp4_rl.rollout.responses import Context, Example, Response
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.examples import FRESH, SAMPLED, samples_of
from nvfp4_rl.train.micro_batches import Scores, Statistics
from nvfp4_rl.train.objective import gap
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.trainer import lr_scale


class OwnLoop:
    def __init__(self, session: Session, ask_for_loss: Callable[[LossQuery], LossAnswer | None]) -> None:
        self._session = session
        self._recipe = recipe = session.job.recipe
        self._policy = session.policy
        self._ask_for_loss = ask_for_loss
        folder = Path(recipe.output_dir, "checkpoints")
        self._checkpoints = Checkpoints(folder, self._policy, retention(recipe, every=0), session.header())
        session.restore(self._checkpoints.restore)
        session.prepare()
        self._begin_step()

    def step(self) -> int:
        return self._checkpoints.step

    def problems(self, held_out: bool) -> list[ProblemOfSet]:
        task = self._session.task
        if not task.training:
            raise self._recipe.error("data.path", "the recipe names no problems.")
        if self._policy.world.rank:
            return []
        if held_out:
            return [ProblemOfSet.of(problem, each.origin) for each in task.held_out for problem in each.problems]
        return [ProblemOfSet.of(problem, each.origin) for each in task.training for problem in each.usable]

    def sample(
        self,
        problems: Sequence[Problem],
        rewarded: bool,
        samples: int,
        max_tokens: int | None,
        temperature: float | None,
    ) -> list[list[Response]]:
        """Return the responses that this rank owns, for each problem."""
        recipe = self._recipe
        temperature = recipe.rollout.temperature if temperature is None else temperature
        # A resumed loop then draws what an unbroken one does, with nothing more to save than its step.
        seed = Random(f"{recipe.seed} {self.step()}").getrandbits(63)
        assignments = []
        for number, problem in enumerate(problems, self._drawn):
            origin = self._origin(problem, rewarded)
            plain = problem.plain if isinstance(problem, ProblemOfSet) else problem
            self._check_fits(plain, origin, max_tokens)
            options: dict[str, Any] = {"step": self.step(), "max_tokens": max_tokens, "keeps_replies": True}
            assignments.append(Assignment(number, plain, samples, temperature, seed, origin=origin, **options))
        self._drawn += len(assignments)
        groups = self._policy.sample(assignments)
        self._check_failures(groups)
        return [
            [self._response(group, each, rewarded) for each in group.trajectories if each.key in group.payloads]
            for group in groups
        ]

    def example(self, chat: Demonstration) -> Example:
        texts = whole_texts_of(chat, self._policy.chat, self._session.job.spec.max_positions)
        return Example([Context(text.tokens, text.loss_positions) for text in texts])

    def logprobs(self, examples: Sequence[Example]) -> list[np.ndarray]:
        scores = iter(self._policy.score(samples_of(examples, self.step(), with_columns=False)).values())
        return [np.concatenate([next(scores)["logprobs"].numpy() for _ in each.contexts]) for each in examples]

    def forward_backward(self, examples: Sequence[Example]) -> dict[str, Any]:
        samples = samples_of(examples, self.step())
        try:
            sums = self._policy.forward_backward(samples, self._objective)
        except torch.OutOfMemoryError:
            self.drop_gradient()
            problem = (
                "the GPU's memory ran out, and the gradient so far is dropped. Lower it, or set trainer.recompute."
            )
            raise self._recipe.error("trainer.micro_batch_tokens", problem) from None
        if sums.pop("failures"):
            self.drop_gradient()
        tokens = sum(len(sample.loss_positions) for sample in samples)
        largest_gap = sums["gap_max"] if sums.get("gap_tokens") else None
        return {
            "loss": sums["loss"],
            "tokens": tokens,
            "entropy": sums["entropy"] / tokens,
            "logprob_gap_max": largest_gap,
        }

    def drop_gradient(self) -> None:
        self._policy.trainer.drop_gradient()

    def optim_step(self, lr: float | None) -> dict[str, Any]:
        recipe, trainer = self._recipe, self._policy.trainer
        if not trainer.has_gradient:
            raise UserError("there is no gradient to step by. Call forward_backward first.")
        if lr is None and recipe.optimizer.schedule != "constant":
            raise recipe.error("optimizer.schedule", "only your loop knows where it ends. Give optim_step an `lr`.")
        if not recipe.optimizer.lr:
            raise recipe.error("optimizer.lr", "must be above 0, even if optim_step gets another rate.")
        step = self.step() + 1
        metrics = self._policy.optim_step(
            lr_scale(recipe.optimizer, step, 0) if lr is None else lr / recipe.optimizer.lr
        )
        self._checkpoints.completed(step)
        self._begin_step()
        return metrics

    def save(self, folder: Path | None) -> Path:
        session, checkpoints = self._session, self._checkpoints
        target = folder or checkpoints.folder(self.step())
        is_taken = any(self._policy.world.gather([is_occupied(target)]))
        if folder and is_taken:
            raise UserError(f"{folder} exists. Name a new folder, or an empty one.")
        if not folder and session.saved and session.saved.is_of_rl and not session.saved.is_branch:
            problem = f"{self._recipe.output_dir} is a run of the built-in loop, which could not go on from this."
            raise UserError(f"{problem} Give `save` a folder of its own.")
        if not folder and self._policy.world.rank == 0:
            record_settings(self._recipe, session.job.spec)
        if not is_taken:
            checkpoints.write(target)
        if not folder:
            checkpoints.remove_old()
        return target

    def _begin_step(self) -> None:
        self._drawn = 0  # problems, since the last update
        self._policy.trainer.seed_rounding(self._recipe.seed, self.step() + 1)

    @cached_property
    def _only_set(self) -> SetSpec:
        origins = [each.origin for each in self._session.task.training]
        if len(origins) != 1:
            cause = "names several sets, so `play` takes only their problems" if origins else "is not set"
            raise self._recipe.error("data.path", f"it {cause}: a problem is rewarded as its set is.")
        return origins[0]

    def _origin(self, problem: Problem, rewarded: bool) -> SetSpec:
        own = problem.origin if isinstance(problem, ProblemOfSet) else None
        if rewarded:
            return own or self._only_set
        return SetSpec("", Scoring(), own.system_prompt if own else self._recipe.data.system_prompt)

    def _check_fits(self, problem: Problem, origin: SetSpec, max_tokens: int | None) -> None:
        recipe = self._recipe
        room = recipe.longest_sequence - (max_tokens or 1)
        prompt = with_system_prompt(problem.prompt, origin.system_prompt)
        length = len(self._policy.chat.opening(prompt, problem.tools, problem.template_kwargs, limit=max(room, 0)))
        if not length:
            raise UserError("a prompt is empty.")
        if length > room:
            key = "rollout.max_episode_tokens" if recipe.rollout.max_episode_tokens else "rollout.max_tokens"
            reply = f"max_tokens={max_tokens}" if max_tokens else "a reply"
            sizes = f"a sequence may have {recipe.longest_sequence:,} tokens, too few for {reply}"
            raise recipe.error(key, f"{sizes} after the prompt {problem.prompt!r:.100}. Raise it.")

    def _check_failures(self, groups: Sequence[Group]) -> None:
        """The samplers play on after a failure, so that they are ready for the next call."""
        data = self._recipe.data
        fatal = [failure.cause for group in groups for failure in group.failures if failure.is_error]
        if fatal and data.on_error == "fail":
            raise UserError(fatal[0])
        failures = Failures("this call", max_share=1)
        failures.count(groups)
        failures.report()

    def _response(self, group: Group, trajectory: Trajectory, rewarded: bool) -> Response:
        payload = group.payloads[trajectory.key]
        logprobs = [logprob for segment in payload.segments for logprob in segment.logprobs]
        contexts = list(map(Context.of, payload.segments))
        if group.assignment.temperature == self._recipe.rollout.temperature:
            example = Example(contexts, {"old": np.array(logprobs, np.float32)}, self.step())
        else:  # the sampler's figures and sets then say nothing about the trainer's
            example = Example([replace(each, kept=None) for each in contexts])
        return Response(
            replies=[reply if isinstance(reply, Reply) else Reply(reply) for reply in payload.replies],
            tokens=example.tokens,
            logprobs=logprobs,
            truncated=trajectory.truncated,
            reward=trajectory.reward if rewarded else None,
            fields=trajectory.fields | payload.texts,
            seat=trajectory.seat,
            sample=trajectory.sample,
            bare=example,
        )

    def _objective(self, scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
        """The caller computes its loss and that one's gradient, and the chain rule goes on from there."""
        logprobs = scores["logprobs"]
        columns = dict(micro.columns)
        statistics = gap(logprobs, columns.pop(SAMPLED), columns.pop(FRESH)) | {"entropy": scores["entropy"].sum()}
        on_host = {name: column.cpu().numpy() for name, column in (columns | {"sequence": micro.sequence}).items()}
        answer = self._ask_for_loss(LossQuery(logprobs.detach().cpu().numpy(), on_host)) if len(logprobs) else None
        statistics["failures"] = logprobs.new_tensor(len(logprobs) and not answer)
        if answer is None:  # the other ranks still need this one's backward
            return logprobs.sum() * 0, statistics
        gradient = torch.from_numpy(answer.gradient).to(logprobs.device)
        return answer.loss + ((logprobs - logprobs.detach()) * gradient).sum(), statistics
