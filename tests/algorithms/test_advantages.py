import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.algorithms.advantages import gae, group_advantages, overlong_penalty, whiten


@pytest.mark.parametrize(
    ("baseline", "normalize", "expected"),
    [
        ("mean", False, [0.75, -0.25, -0.25, -0.25]),
        ("mean", True, [1.5, -0.5, -0.5, -0.5]),  # the standard deviation is 0.5
        ("leave_one_out", False, [1, -1 / 3, -1 / 3, -1 / 3]),
    ],
)
def test_group_advantages(baseline, normalize, expected):
    assert group_advantages(torch.tensor([1.0, 0, 0, 0]), baseline, normalize).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_equal_rewards_give_exactly_zero(baseline, size):
    assert group_advantages(torch.full((size,), 0.35), baseline, True).tolist() == [0] * size


def test_a_lone_success_beside_nearly_equal_failures_is_not_blown_up():
    rewards = torch.tensor([1, -1 / 512] + [0] * 14)
    assert group_advantages(rewards, "leave_one_out", True)[0].item() == pytest.approx(4, abs=0.01)  # 1 / 0.25


@given(st.lists(st.sampled_from([0, 1, 1 - 1e-4, -1e-3, 5]), min_size=2, max_size=16))
def test_leaving_one_out_only_scales_the_advantages(rewards):
    mean, others = (group_advantages(torch.tensor(rewards).double(), each, True) for each in ("mean", "leave_one_out"))
    assert others.tolist() == pytest.approx((mean * len(rewards) / (len(rewards) - 1)).tolist(), abs=1e-5)


def test_gae():
    # Errors: 0.5 * 0.4 - 0.2 = 0, 0.5 * 0.6 - 0.4 = -0.1, and 1 - 0.6 = 0.4. Each step back multiplies by 0.25.
    long, short = gae(torch.tensor([1.0, 0.0]), [torch.tensor([0.2, 0.4, 0.6]), torch.tensor([0.3])], 0.5, 0.5)
    assert long.tolist() == pytest.approx([0, 0, 0.4], abs=1e-7)
    assert short.tolist() == pytest.approx([-0.3])


@given(st.lists(st.lists(st.floats(-2, 2, width=32), min_size=1, max_size=6), min_size=1, max_size=4))
def test_undiscounted_gae_is_the_reward_minus_the_value(rows):
    values, rewards = [torch.tensor(row) for row in rows], torch.arange(len(rows)).float()
    for estimate, value, reward in zip(gae(rewards, values, 1, 1), values, rewards, strict=True):
        assert torch.allclose(estimate, reward - value, atol=1e-5)


def test_whiten():
    assert whiten(torch.tensor([1.0, 5.0])).tolist() == [-1, 1]
    assert whiten(torch.tensor([3.0, 3.0])).tolist() == [0, 0]


def test_overlong_penalty():
    lengths = torch.tensor([10, 16, 17, 20])
    assert overlong_penalty(lengths, limit=20, ramp=4, penalty=2.0).tolist() == [0, 0, 0.5, 2]
    assert overlong_penalty(lengths, limit=20, ramp=0, penalty=2.0).tolist() == [0, 0, 0, 0]
