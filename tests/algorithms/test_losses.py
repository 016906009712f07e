import math

import pytest
import torch

from nvfp4_rl.algorithms import losses
from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.precision import Precision


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.25, 2, -2.5, -2.5),  # inside the wider upper bound
        (1.5, 2, -2.56, 0),
        (0.5, 2, -1, -1),
        (0.75, -2, 1.6, 0),
        (4, -2, 8, 8),
        (12, -2, 20, 0),  # the dual clip
        (1e300, -2, 20, 0),
    ],
)
def test_policy_loss(ratio, advantage, loss, gradient):
    log_ratio = torch.tensor([math.log(ratio)], requires_grad=True)
    value, clipped = losses.policy_loss(log_ratio, torch.tensor([advantage]), 0.2, 0.28, 10)
    value.backward()
    assert (value.item(), log_ratio.grad.item()) == pytest.approx((loss, gradient))
    assert clipped.item() == (gradient == 0)


@pytest.mark.parametrize(
    ("prompts", "average", "expected"),
    [([0, 1], "token", 1), ([0, 1], "prompt", 2), ([7, 7], "prompt", 1), ([7, 7], "sequence", 2)],
)
def test_averages_of_the_losses_4_and_0_0_0(prompts, average, expected):
    weights = losses.token_weights(torch.tensor([1, 3]), torch.tensor(prompts), torch.arange(2), average)
    assert 4 * weights[0] == expected
    assert weights[0] + 3 * weights[1] == pytest.approx(1)


def test_gspo_is_the_geometric_mean_ratio_with_its_gradient():
    log_ratio = torch.tensor([2.0, 8.0, 3.0]).log().requires_grad_()
    sequence, advantages = torch.tensor([0, 0, 1]), torch.ones(3)
    per_token, _ = losses.policy_loss(losses.sequence_log_ratio(log_ratio, sequence), advantages, 0.9, 9, None)
    weights = losses.token_weights(torch.tensor([2, 1]), torch.tensor([0, 0]), torch.arange(2), "sequence")[sequence]
    (total := (per_token * weights).sum()).backward()
    assert total.item() == pytest.approx(-(4 + 3) / 2)
    assert log_ratio.grad.tolist() == pytest.approx([-4 / 2 / 2, -4 / 2 / 2, -3 / 2])


@pytest.mark.parametrize(("mask", "expected"), [(False, [0.5, 1.5, 2]), (True, [0, 1.5, 0])])
def test_importance_weights(mask, expected):
    weights, outside = losses.importance_weights(torch.tensor([0.1, 1.5, 5]).log(), None, (0.5, 2), mask)
    assert weights.tolist() == pytest.approx(expected)
    assert outside.tolist() == [True, False, True]


def test_small_gaps_add_up_to_mask_a_whole_sequence():
    gaps, sequence = torch.full((110,), 0.012), torch.tensor([0] * 100 + [1] * 10)
    weights, outside = losses.importance_weights(gaps, sequence, (0, 3), mask=True)
    assert outside.sum() == 100
    assert (weights[0].item(), weights[-1].item()) == pytest.approx((0, math.exp(0.12)))


def test_the_kl_estimate_averages_to_the_divergence():
    policy, reference = torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1])
    estimates = losses.kl_estimate(policy.log(), reference.log())
    assert (estimates > 0).all()
    assert (policy * estimates).sum().item() == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5))


def test_value_loss():
    values = losses.value_loss(torch.tensor([0.1, 0.9, -1.0]), torch.zeros(3), torch.ones(3), clip=0.2)
    assert values.tolist() == pytest.approx([0.81 / 2, 0.64 / 2, 4 / 2])


@pytest.mark.parametrize(
    ("algorithm", "precision", "loss"),
    [
        ({"mini_batches": 4}, {}, "cispo"),
        ({"epochs": 2, "name": "ppo", "clip_high": 1}, {}, "cispo"),
        ({"epochs": 2}, {"experts": "bf16", "overrides": [{"layers": 0, "format": "nvfp4"}]}, "cispo"),
        ({"epochs": 2}, {"experts": "fp8"}, "cispo"),
        ({"epochs": 2}, {"activations": "bf16", "cache": "fp8"}, "cispo"),
        ({}, {}, "ppo"),
        ({"mini_batches": 4}, {"activations": "bf16"}, "ppo"),
        ({"mini_batches": 4}, {"experts": "bf16"}, "ppo"),
        ({"mini_batches": 4, "loss": "ppo"}, {}, "ppo"),
        ({"mini_batches": 4, "ratio": "sequence"}, {}, "ppo"),
        ({"mini_batches": 4, "clip_low": 0.1}, {}, "ppo"),
        ({"mini_batches": 4, "dual_clip": None}, {}, "ppo"),
    ],
)
def test_the_default_loss_is_cispo_only_where_rounding_would_be_clipped(algorithm, precision, loss):
    assert Algorithm(**algorithm).settled(Precision(**precision)).loss == loss
