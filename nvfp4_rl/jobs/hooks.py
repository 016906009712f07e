"""Loading `algorithm.loss` and `algorithm.advantage`, and trying them before anything is sampled."""

import torch

from nvfp4_rl.algorithms.hooks import Hooks, own_loss
from nvfp4_rl.config.algorithm import LOSSES, Algorithm
from nvfp4_rl.envs.loading import load_function
from nvfp4_rl.errors import blaming


def load_hooks(algorithm: Algorithm) -> Hooks:
    with blaming("algorithm.advantage"):
        advantage = load_function(algorithm.advantage, {}) if algorithm.advantage else None
    with blaming("algorithm.loss"):
        loss = None if algorithm.loss in LOSSES else load_function(algorithm.loss, dict.fromkeys(LOSSES, ""))
    return Hooks(loss, advantage)


def try_loss(hooks: Hooks, algorithm: Algorithm, device: torch.device) -> None:
    """Call it on two made-up responses. Within a step, one rank's failure would leave the others waiting."""
    if hooks.loss is None:
        return
    logprobs = torch.tensor([-0.5, -1.0, -2.0], device=device)
    names = ["old", "sampler_logprobs", *["reference"] * bool(algorithm.kl)]
    names += ["value", "return"] if algorithm.name == "ppo" else []
    own = {"advantage": logprobs.new_tensor([1, 1, -1]), "sequence": torch.tensor([0, 0, 1], device=device)}
    with blaming("algorithm.loss"):
        own_loss(hooks.loss, logprobs.clone().requires_grad_(), dict.fromkeys(names, logprobs) | own)
