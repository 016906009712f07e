"""Users' hooks, the other built-in losses and the teacher, on a real model."""

from dataclasses import replace

import pytest
import torch

from nvfp4_rl.algorithms.hooks import Hooks
from nvfp4_rl.backends.differentiable import Prediction, token_kl
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.batch import pack
from nvfp4_rl.train.code_changes import CodeChanges
from nvfp4_rl.train.teacher import Teacher
from tests.helpers import assert_near, assert_same_bits, assert_same_function, randn, wide_copies
from tests.models import LLAMA, blueprint_for, random_model
from tests.train.test_learner import advantages_of, set_up


def clipped(logprobs, columns):
    ratio, advantage = (logprobs - columns["old"]).exp(), columns["advantage"]
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)


def cispo(logprobs, columns):
    return -(logprobs - columns["old"]).exp().clamp(max=1.28).detach() * columns["advantage"] * logprobs


def update(world, *settings, **hooks):
    """Return the metrics and the gradient of an update in which some ratios are past each bound."""
    learner, groups, model = set_up(world, *settings)
    learner = replace(learner, hooks=Hooks(**hooks))
    experience = learner.prepare(groups, version=0)
    for sample in experience.samples.own.values():
        logprobs = sample.columns["sampler_logprobs"]
        sample.columns["old"] = logprobs + torch.tensor([0.1, -0.5, 0.5])[: len(logprobs)]
    metrics = learner.update(experience, step=1)
    return metrics, torch.cat([parameter.main_grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("name", "copy"), [("ppo", clipped), ("cispo", cispo)])
def test_a_copy_of_a_built_in_loss_gives_its_gradient(world, name, copy):
    metrics, expected = update(world, f"algorithm.loss={name}")
    assert metrics["clipped_share"] > 0 and expected.any()
    assert_same_bits(update(world, loss=copy)[1], expected)


def test_dr_grpo_divides_by_a_constant(world):
    """The four responses have 8 tokens, and could have had 24."""
    by_token, fixed = (update(world, f"algorithm.average={name}")[1] for name in ("token", "fixed"))
    assert_near(fixed * 3, by_token)


def test_an_advantage_gets_what_it_asks_for(world):
    learner, groups, _ = set_up(world)
    learner = replace(learner, hooks=Hooks(advantage=lambda rewards, lengths: (10 * rewards - lengths).tolist()))
    assert advantages_of(learner.prepare(groups, version=0)) == [9, -1, 7, -3]


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        (
            {"loss": lambda logprobs, _: logprobs.sum()},
            r"one value for each of the 8 tokens, not a tensor of shape \[\]",
        ),
        ({"loss": lambda logprobs, _: logprobs.detach()}, "does not depend on `logprobs`"),
        ({"loss": lambda _, columns: columns["typo"]}, "KeyError: 'typo'"),
        ({"advantage": lambda rewards: rewards.mean()}, r"a finite number for each of \[1.0, 0.0\]"),
        ({"advantage": lambda rewards: rewards / 0}, "a finite number"),
    ],
)
def test_a_wrong_hook_is_named(world, hooks, cause):
    with pytest.raises(UserError, match=f"(?s)algorithm.{next(iter(hooks))}: .*{cause}"):
        try:
            update(world, **hooks)
        except Stopped as stopped:
            raise stopped.failure from None


def test_the_kl_of_whole_distributions_and_its_gradient(world):
    """The teacher has another width, and a vocabulary that is padded further."""
    hidden, head = randn(300, 128, device=world.device), randn(67, 128, device=world.device, scale=0.1)
    other = randn(300, 192, device=world.device).detach(), randn(80, 192, device=world.device, scale=0.1).detach()
    kl = token_kl(blueprint_for(world).backend.fastest, Prediction(hidden, head, 0.7), Prediction(*other, 0.7))
    wide = wide_copies(hidden, head)
    p, q = ((x.cpu().double() @ w[:67].cpu().double().T / 0.7).log_softmax(1) for x, w in (wide, other))
    expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(1)
    assert_same_function([kl], [hidden, head], [expected], wide)


@torch.no_grad()
def distributions(model, sample):
    hidden = model(pack([sample.tokens[:-1]], model.blueprint.device))[sample.loss_positions - 1, 0]
    prediction = model.prediction(hidden, 1.0)
    return (prediction.hidden.double() @ prediction.head.double().T / prediction.temperature).log_softmax(1)


@pytest.mark.parametrize("kind", ["another model", "itself, unquantized"])
def test_the_teachers_kl_is_logged_and_falls(world, kind):
    learner, groups, model = set_up(world, "optimizer.lr=3e-4" if kind == "another model" else "optimizer.lr=0")
    taught = (
        random_model(world, LLAMA, Precision(), seed=3)
        if kind == "another model"
        else random_model(world, precision=BF16)
    )
    learner = replace(learner, teacher=Teacher(learner.policy, taught if kind == "another model" else model))
    for trajectory in (each for group in groups for each in group.trajectories):
        trajectory.reward = 0.0
    experience = learner.prepare(groups, version=0)
    samples = experience.samples.own.values()
    p, q = (torch.cat([distributions(each, sample) for sample in samples]) for each in (model, taught))
    expected = (p.exp() * (p - q)).sum(1).mean().item()
    metrics = learner.update(experience, step=1)
    assert (metrics["teacher_kl"], metrics["logprob_gap_max"]) == (pytest.approx(expected, rel=0.03), 0)
    assert metrics["grad_norm"] > 0
    if kind == "another model":
        learner.update(learner.prepare(groups, version=1), step=2)
        assert learner.teacher.mean_kl(experience.samples.bare()) < 0.8 * expected


def test_changed_codes_are_counted(world):
    learner, _, model = set_up(world)
    changes = CodeChanges(learner.policy)
    assert changes.metrics() == {"changed_codes_share": 0}
    linear = model.decoder.layers[0].mlp.experts.linear_fc1
    linear.weight.data[0].neg_()  # the sign of every code of one expert in four, in two of three projections
    linear.refresh()
    assert changes.metrics()["changed_codes_share"] == pytest.approx(1 / 4 * 2 / 3, rel=0.1)
    model.release_quantized()
    linear.weight.data[0].neg_()
    assert changes.metrics()["changed_codes_share"] == pytest.approx(1 / 4 * 2 / 3, rel=0.1)
    assert changes.metrics() == {"changed_codes_share": 0}
