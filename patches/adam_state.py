"""Without Transformer Engine or apex, Megatron-Core 0.21 cannot restore its distributed optimizer.

It needs a step count to build the template that it loads into, and a new `torch.optim.AdamW` has none.
After loading, it gives all parameters the same step tensor, which Adam then advances once for each.
"""

import torch


def apply(adam: torch.optim.Optimizer) -> None:
    """Give every parameter a state, with a step count of its own. Call before and after loading."""
    for group in adam.param_groups:
        for parameter in group["params"]:
            state = adam.state[parameter]
            for moment in {"exp_avg", "exp_avg_sq"} - state.keys():
                state[moment] = torch.zeros_like(parameter)
            state["step"] = torch.tensor(float(state.get("step", 0)), device=parameter.device)
