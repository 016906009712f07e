"""Stable 4-bit reinforcement learning for mixture-of-experts language models.

The names in `__all__` and the module `te` are the Python interface. Every other submodule is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nvfp4_rl.api.policy import Policy
    from nvfp4_rl.api.running import run
    from nvfp4_rl.envs.environments import Episode, Turn
    from nvfp4_rl.envs.math.grading import math_reward
    from nvfp4_rl.envs.math.labels import final_answer
    from nvfp4_rl.envs.problem import Message, Problem, Reply, ToolCall
    from nvfp4_rl.errors import Outage, UserError
    from nvfp4_rl.quant.nvfp4 import NVFP4Tensor
    from nvfp4_rl.quantizers import fake_quantize, quantize
    from nvfp4_rl.rollout.responses import Example, Response

__version__ = "0.2.0"

__all__ = [
    "Episode",
    "Example",
    "Message",
    "NVFP4Tensor",
    "Outage",
    "Policy",
    "Problem",
    "Reply",
    "Response",
    "ToolCall",
    "Turn",
    "UserError",
    "fake_quantize",
    "final_answer",
    "math_reward",
    "quantize",
    "run",
]

_HOMES = {
    "run": "api.running",
    "Policy": "api.policy",
    "Example": "rollout.responses",
    "Response": "rollout.responses",
    "Outage": "errors",
    "UserError": "errors",
    "Message": "envs.problem",
    "Problem": "envs.problem",
    "Reply": "envs.problem",
    "ToolCall": "envs.problem",
    "Episode": "envs.environments",
    "Turn": "envs.environments",
    "NVFP4Tensor": "quant.nvfp4",
    "quantize": "quantizers",
    "fake_quantize": "quantizers",
    "final_answer": "envs.math.labels",
    "math_reward": "envs.math.grading",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the commands can answer without importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
