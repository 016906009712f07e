"""Megatron-Core 0.21 cannot save its distributed optimizer before the first update, nor always restore it.

Without Transformer Engine or apex, it needs a step count to build the template that it loads into, and a new Adam has
none. After loading, it gives all parameters the same step tensor, which Adam then advances once for each.
"""

from typing import Any

import torch


def apply(adam: torch.optim.Optimizer) -> None:
    """Give every parameter a state, with a step count of its own. Call before and after loading."""
    if not any(group["params"] for group in adam.param_groups):  # as on a frozen stage
        adam.register_state_dict_post_hook(_with_a_step_count)
    if hasattr(adam, "sub_optimizers"):  # Megatron's, for offloading
        for on_one_device in adam.sub_optimizers:
            apply(on_one_device)
        adam._sync_sub_optimizers_state_to_hdo()  # type: ignore[attr-defined]
        return
    if getattr(adam, "master_weights", False):  # Transformer Engine's precision-aware Adam has formats of its own
        return
    for group in adam.param_groups:
        for parameter in group["params"]:
            state = adam.state[parameter]
            for moment in {"exp_avg", "exp_avg_sq"} - state.keys():
                state[moment] = torch.zeros_like(parameter)
            if isinstance(adam, torch.optim.Adam):  # the others count steps by parameter group
                state["step"] = torch.tensor(float(state.get("step", 0)), device=parameter.device)


def _with_a_step_count(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Not in the optimizer's own state, which the one for offloading rebuilds from its parameters."""
    return saved | {"state": {"no parameters": {"step": torch.tensor(0.0)}}}
