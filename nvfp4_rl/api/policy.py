"""`nvfp4_rl.Policy`: the calls of a training loop, for a program that knows nothing of ranks."""

import math
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from nvfp4_rl.algorithms.hooks import Loss, check_loss
from nvfp4_rl.api.calls import Calls
from nvfp4_rl.api.jobs import Function, Job
from nvfp4_rl.data.demonstrations import demonstration_of
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.problem import Message, Problem, Tools
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.calls import Call, LossAnswer, LossQuery
from nvfp4_rl.rollout.responses import Example, Response

type Prompt = str | Sequence[Message | Mapping[str, Any]] | Problem


class Policy:
    """A recipe's model with its samplers and its optimizer, on `launch.processes` ranks of this machine.

    It runs the recipe's pretraining and SFT first, and goes on from the newest checkpoint in `output_dir`.

    Args:
        recipe: a YAML file. It needs no `data` and no `steps`, and its `algorithm` is not used.
        settings: such as "optimizer.lr=1e-5".
        functions: `reward`, `environment` or `problems`, in place of the recipe's.
    """

    def __init__(self, recipe: str | Path, *settings: str, **functions: Function) -> None:
        if unused := functions.keys() & {"loss", "advantage"}:
            raise UserError(f"`{unused.pop()}` is for the built-in loop. Give your loss to forward_backward.")
        job = Job.of(recipe, settings, functions, is_for_own_loop=True)
        if "RANK" in os.environ:
            raise UserError("a Policy starts its own ranks, by launch.processes. Run this program without torchrun.")
        if job.recipe.rollout.max_staleness:
            raise job.recipe.error("rollout.max_staleness", "a Policy samples and trains in turn. Set it to 0.")
        self._calls = Calls(job.ranks())
        self._close = weakref.finalize(self, self._calls.close)
        try:
            self._calls.make(job.start)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the ranks and free their GPUs. It saves nothing."""
        self._close()

    @property
    def step(self) -> int:
        """The number of updates so far, with those of the checkpoint that it began from."""
        return self._call("step")[0]

    @cached_property
    def problems(self) -> list[Problem]:
        """The recipe's training problems."""
        return self._call("problems", False)[0]

    @cached_property
    def held_out(self) -> list[Problem]:
        """The recipe's problems for evaluation."""
        return self._call("problems", True)[0]

    def sample(
        self,
        prompts: Sequence[Prompt],
        samples: int = 1,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> list[list[Response]]:
        """Return `samples` responses to each prompt, from the newest weights. The defaults are those of `rollout`.

        A prompt is a text, a list of messages or a `Problem`. A temperature of 0 takes the most likely token.
        """
        return self._responses(prompts, False, samples, max_tokens, temperature)

    def play(
        self,
        problems: Sequence[Prompt],
        samples: int = 1,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> list[list[Response]]:
        """As `sample`, but with the recipe's reward or environment. Each seat of each episode gives a response."""
        return self._responses(problems, True, samples, max_tokens, temperature)

    def example(self, messages: Sequence[Message | Mapping[str, Any]], tools: Tools = (), **columns: Any) -> Example:
        """Return a written chat for training, with its replies as the tokens. Keywords become columns."""
        cells = [each.as_dict() if isinstance(each, Message) else each for each in _listed(messages, "messages")]
        chat = demonstration_of({"messages": cells, "tools": list(tools)})
        return self._call("example", chat)[0].with_columns(**columns)

    def logprobs(self, batch: Iterable[Example]) -> list[Tensor]:
        """Return the log-probabilities of each example's tokens under the newest weights, without a gradient."""
        return list(map(torch.from_numpy, self._call("logprobs", _examples(batch))[0]))

    def forward_backward(self, batch: Iterable[Example], loss: Loss) -> dict[str, Any]:
        """Add the gradient of the sum of `loss` over the batch's tokens to that of the next update.

        `loss(logprobs, columns)` returns a value for each token. It is called in this process, once for each
        micro-batch. If it fails, or the call is interrupted, the whole gradient so far is dropped.

        Returns:
            `loss`, `tokens`, `entropy`, and `logprob_gap_max` over the tokens that the present weights sampled.
        """
        if not callable(loss):
            raise UserError(f"`loss` must be a function of (logprobs, columns), not {loss!r:.100}.")
        call = Call("forward_backward", (_examples(batch),))
        asked = _AskedLoss(loss)
        try:
            metrics = self._calls.make(call, asked.answer)[0]
        except KeyboardInterrupt as interrupt:
            asked.failure = interrupt
            self._calls.make_later(Call("drop_gradient", ()))
        if asked.failure:
            asked.failure.add_note("The gradient since the last optim_step is dropped. The weights are as they were.")
            raise asked.failure
        return metrics

    def optim_step(self, lr: float | None = None) -> dict[str, Any]:
        """Update the weights by the gradient so far, and return `grad_norm`, `skipped` and `spike`."""
        return self._call("optim_step", _amount(lr, "lr"))[0]

    def save(self, folder: str | Path | None = None) -> Path:
        """Write a checkpoint with the optimizer, and return its folder. By default a later `Policy` goes on from it."""
        return self._call("save", None if folder is None else Path(folder).expanduser().resolve())[0]

    def _responses(
        self, prompts: Sequence[Any], rewarded: bool, samples: int, max_tokens: int | None, temperature: float | None
    ) -> list[list[Response]]:
        prompts = _listed(prompts, "prompts")
        if any(isinstance(each, Message | Mapping) for each in prompts):
            raise UserError("a prompt is a text, a list of messages or a Problem. For one chat, pass [messages].")
        problems = [each if isinstance(each, Problem) else Problem(each) for each in prompts]
        problems = [replace(each, prompt=Turn(each.prompt).prompt) for each in problems]
        limit = None if max_tokens is None else _count(max_tokens, "max_tokens")
        options = rewarded, _count(samples, "samples"), limit, _amount(temperature, "temperature")
        by_rank = self._call("sample", problems, *options)
        return [sorted(chain(*parts), key=lambda each: each.sample) for parts in zip(*by_rank, strict=True)]

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return self._calls.make(Call(method, arguments))


class _AskedLoss:
    """Answers the ranks' queries in one call. After a failure it answers None, so that they can finish."""

    def __init__(self, function: Loss) -> None:
        self._function = function
        self.failure: BaseException | None = None

    def answer(self, query: LossQuery) -> LossAnswer | None:
        if self.failure:
            return None
        logprobs = torch.from_numpy(query.logprobs).requires_grad_()
        columns = {name: torch.from_numpy(column) for name, column in query.columns.items()}
        try:
            total = check_loss(self._function(logprobs.clone(), columns), logprobs).sum()
            [gradient] = torch.autograd.grad(total, logprobs)
        except BaseException as error:  # it is the user's code, and `forward_backward` raises it again
            self.failure = error
            return None
        return LossAnswer(total.item(), gradient.contiguous().numpy())


def _listed(items: Iterable[Any], name: str) -> list[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise UserError(f"`{name}` must be a list, not {items!r:.100}.")
    return list(items)


def _examples(batch: Iterable[Example]) -> list[Example]:
    examples = _listed(batch, "batch")
    if not examples:
        raise UserError("the batch is empty.")
    if wrong := [each for each in examples if not isinstance(each, Example)]:
        raise UserError(f"a batch holds what `example` returns, not {wrong[0]!r:.100}.")
    return examples


def _count(value: int, name: str) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise UserError(f"`{name}` must be a positive whole number, not {value!r:.100}.")
    return int(value)


def _amount(value: float | None, name: str) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
        raise UserError(f"`{name}` must be a number of at least 0, not {value!r:.100}.")
    return None if value is None else float(value)
