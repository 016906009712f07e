"""The user's own loss and advantages. Their results are checked, since a wrong shape would broadcast silently."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4_rl.errors import UserError

type Loss = Callable[[Tensor, dict[str, Tensor]], Tensor]


class Hooks(NamedTuple):
    loss: Loss | None = None
    advantage: Callable[..., Any] | None = None


def own_loss(function: Loss, logprobs: Tensor, columns: Mapping[str, Tensor]) -> Tensor:
    """Return the function's loss for each token. It is not called without tokens, and may change what it is given."""
    if not len(logprobs):
        return logprobs
    loss = _called(function, logprobs.clone(), {name: column.clone() for name, column in columns.items()})
    return check_loss(loss, logprobs)


def check_loss(loss: Any, logprobs: Tensor) -> Tensor:
    if not isinstance(loss, Tensor) or loss.shape != logprobs.shape:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
        raise UserError(f"the loss must return one value for each of the {len(logprobs)} tokens, not {found}.")
    if not loss.requires_grad:
        raise UserError("the loss does not depend on `logprobs`, so it has no gradient.")
    return loss


def own_advantages(function: Callable[..., Any], rewards: Tensor, extras: Mapping[str, Any]) -> Tensor:
    """Return the function's advantage for each reward. It gets those `extras` that it has parameters for."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    wanted = {name: value for name, value in extras.items() if takes_all or name in parameters}
    returned = _called(function, rewards.clone(), **wanted)
    try:
        advantages = torch.as_tensor(returned, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        advantages = torch.empty(0)
    if advantages.shape != rewards.shape or not advantages.isfinite().all():
        raise UserError(f"it must return a finite number for each of {rewards.tolist()}, not {returned!r:.200}.")
    return advantages


def _called(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except Exception as error:  # it is the user's code, and may raise anything
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        raise UserError("it failed:\n" + "".join(traceback.format_exception(None, error, own_frames))) from error
