"""GRPO as a loop of your own: `python examples/grpo.py recipes/quickstart.yaml output_dir=runs/own_loop`."""

import random
import sys

import torch
from torch import Tensor

import nvfp4_rl

STEPS, PROMPTS, SAMPLES = 80, 16, 8


def clipped_loss(logprobs: Tensor, columns: dict[str, Tensor]) -> Tensor:
    ratio, advantage = (logprobs - columns["old"]).exp(), columns["advantage"]
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)


def accuracy(policy: nvfp4_rl.Policy) -> float:
    greedy = policy.play(policy.held_out, temperature=0)
    return sum(response.reward == 1 for [response] in greedy) / len(greedy)


with nvfp4_rl.Policy(*sys.argv[1:]) as policy:
    print(f"held-out accuracy {accuracy(policy):.3f}")
    for step in range(policy.step, STEPS):
        groups = policy.play(random.Random(step).sample(policy.problems, PROMPTS), samples=SAMPLES)
        tokens = sum(len(response.tokens) for group in groups for response in group)
        batch = []
        for group in groups:
            rewards = torch.tensor([response.reward for response in group])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6) / tokens  # the loss is summed over tokens
            batch += [each.example(advantage=value) for each, value in zip(group, advantages, strict=True) if value]
        metrics = {}
        if batch:
            metrics = policy.forward_backward(batch, loss=clipped_loss) | policy.optim_step()
        print(f"step {step + 1}  grad norm {metrics.get('grad_norm', 0):.3f}  gap {metrics.get('logprob_gap_max')}")
    print(f"held-out accuracy {accuracy(policy):.3f}, saved in {policy.save()}")
