"""All that the trainer knows of the insides of Megatron's distributed optimizer and gradient buffers.

These are private to Megatron-Core, and an upgrade may change them. `tests/test_private_apis.py` notices.
"""

from typing import Any

from megatron.core.optimizer import ChainedOptimizer
from torch import Tensor


def parts_of(optimizer: Any) -> list[Any]:
    """Megatron chains one optimizer for the experts and one for the rest, unless they are frozen."""
    return [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def without_stubs(optimizer: Any) -> Any:
    """Return the chain to save and load. A part whose weights are all frozen fails when it is asked for its state."""
    return ChainedOptimizer(parts_of(optimizer))


def reduced_span(optimizer: Any, parameter: Tensor) -> slice | None:
    """Return the part of the flattened `main_grad` that is reduced on this rank, if there is one."""
    for part in parts_of(optimizer):
        if parameter in part.model_param_gbuf_map:
            span = part._get_model_param_range_map(parameter)["param"]
            return slice(span.start, span.end)
    return None


def gradient_buffers(ddp: Any) -> list[Tensor]:
    return [buffer.grad_data for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers)]


def load_keeping_hyperparameters(optimizer: Any, stored: dict[Any, Any]) -> None:
    """Load the FP32 weights, the moments and the step count, and keep the rates that `optimizer` was built with.

    Megatron would look for a stored parameter group with the same rates as each of ours, and fail without one.
    """
    parts = parts_of(optimizer)
    states = [stored] if len(parts) == 1 else [stored[number] for number in range(len(parts))]
    for part, state in zip(parts, states, strict=True):
        first = state["optimizer"]["param_groups"][0]
        step = {"step": first["step"]} if "step" in first else {}  # a fused Adam has none before its first update
        state["optimizer"]["param_groups"] = [group | step for group in part.param_groups]
    without_stubs(optimizer).load_state_dict(stored)
