"""From episodes to updates, on a real model and sampler."""

import math
from collections import Counter
from functools import partial

import pytest
import torch

from nvfp4_rl.algorithms.advantages import group_advantages
from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.recipe import Rollout
from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.rollout.episodes import Assignment, Group, Recording, Trajectory
from nvfp4_rl.rollout.summaries import eval_metrics, pass_at, rollout_metrics
from nvfp4_rl.rollout.weight_updates import update_sampler
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Samples
from nvfp4_rl.train.trainer import Trainer
from tests.data.files import PLAIN
from tests.helpers import assert_near
from tests.models import random_model, sampler_for
from tests.processes import TINY


def group_of(number, trajectories):
    return Group(Assignment(number, Problem("", ""), len(trajectories), 1.0, 0), trajectories)


def played(number, replies):
    """A group of episodes with these replies, of which the first wins."""
    group = group_of(number, [])
    for sample, completions in enumerate(replies):
        recording = Recording(Trajectory("policy", sample, reward=float(sample == 0)))
        for completion in completions:
            recording.add(completion)
        group.add([recording])
    return group


def set_up(world, *settings):
    """Two prompts with responses of 1 and 3 tokens. In each, the first response wins."""
    recipe = load_recipe(TINY, ["optimizer.clip_grad=0", *settings])
    model, groups = random_model(world, value_head=recipe.algorithm.name == "ppo"), []
    for number, completions in enumerate(
        sampler_for(world, model).generate([Request([1, 2], [0, 1], 1), Request([3], [2, 3], 3)])
    ):
        groups.append(played(number, [[each] for each in completions]))
    trainer = Trainer(
        model, MicroBatchRunner(world, recipe.trainer.micro_batch_tokens), recipe.optimizer, value_lr=1e-2
    )
    reference = random_model(world, seed=5) if recipe.algorithm.kl else None
    learner = Learner(Policy(trainer, PLAIN), reference, recipe.algorithm, recipe.rollout, recipe.seed, recipe.steps)
    return learner, groups, model


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.average=token",
        "algorithm.average=prompt algorithm.kl=0.1 algorithm.entropy=0.1",
        "algorithm.average=sequence algorithm.ratio=sequence algorithm.importance.level=sequence",
        "algorithm.name=ppo",
    ],
)
def test_the_result_does_not_depend_on_the_micro_batch_split(world, settings):
    results = []
    for tokens in (1, 1000):
        learner, groups, model = set_up(world, *settings.split(), f"trainer.micro_batch_tokens={tokens}")
        metrics = learner.update(learner.prepare(groups, version=0), step=1)
        results.append(
            (metrics["loss"], torch.cat([parameter.main_grad.flatten() for parameter in model.parameters()]))
        )
    assert results[0][0] == pytest.approx(results[1][0], abs=1e-6)
    assert_near(results[0][1], results[1][1], 2e-3)


def advantages_of(experience):
    return [sample.columns["advantage"][0].item() for sample in experience.samples.own.values()]


def with_a_rewritten_history(world, model, **sampling):
    """Three episodes. The winner replies twice in one context, and then in one that does not go on from it."""
    sampler, request = sampler_for(world, model), partial(Request, sampling=SamplingParams(**sampling))
    [[first, *others]] = sampler.generate([request([1, 2], [0, 1, 2], 2)])
    [[second], [third]] = sampler.generate([request([*first.tokens, 5], [0], 1), request([1, 9], [0], 3)])
    return played(0, [[first, second, third], *([each] for each in others)])


@pytest.mark.parametrize(("average", "loss"), [("token", -(6 * 2 / 3 - 4 / 3) / 10), ("sequence", 0)])
def test_an_episodes_segments_share_one_advantage_and_count_as_one_response(world, average, loss):
    learner, _, model = set_up(world, "algorithm.normalize=false", f"algorithm.average={average}")
    group = with_a_rewritten_history(world, model)
    assert group.trajectories[0].segments == [(6, 3, None), (5, 3, None)]
    experience = learner.prepare([group], version=0)
    assert advantages_of(experience) == pytest.approx([2 / 3, 2 / 3, -1 / 3, -1 / 3])
    metrics = learner.update(experience, step=1)
    assert metrics["loss"] == pytest.approx(loss, abs=1e-6)
    assert (metrics["logprob_gap_max"], metrics["logprob_gap_tokens"]) == (0, 10)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_kept_sets_reach_the_trainer_through_turns_and_segments(world, name):
    learner, _, model = set_up(world, f"algorithm.name={name}", "trainer.micro_batch_tokens=9")
    group = with_a_rewritten_history(world, model, top_p=0.7, records_sets=True)
    metrics = learner.update(learner.prepare([group], version=0), step=1)
    assert (metrics["logprob_gap_max"], metrics["logprob_gap_tokens"]) == (0, 10)
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("term", [None, "kl", "entropy"])
def test_the_kl_term_and_the_entropy_bonus_are_over_the_whole_vocabulary(world, term):
    """Within sets of one there is no gradient, so these two are all that moves the weights."""
    results = []
    for has_sets in (True, False):
        learner, _, model = set_up(world, *([f"algorithm.{term}=0.1"] if term else []))
        experience = learner.prepare([with_a_rewritten_history(world, model, top_k=1, records_sets=True)], version=0)
        for sample in () if has_sets else experience.samples.own.values():
            sample.kept = None
            sample.columns["advantage"] = torch.zeros(len(sample.loss_positions))
        results.append(learner.update(experience, step=1))
    within, whole = results
    assert within["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-2)
    assert (within["grad_norm"] > 0) == bool(term)
    assert within.get("kl") == whole.get("kl")
    assert within["entropy"] == 0 < whole["entropy"]


def test_ppo_discounts_an_episodes_reward_through_all_its_segments(world):
    settings = "algorithm.name=ppo", "algorithm.value.gamma=0.5", "algorithm.value.gae_lambda=1"
    learner, _, model = set_up(world, *settings)
    samples = learner.prepare([with_a_rewritten_history(world, model)], version=0).samples
    returns = torch.cat([samples.own[number].columns["return"] for number in (0, 1)])
    assert returns.tolist() == pytest.approx([1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])


def test_the_loss_by_hand(world):
    learner, groups, _ = set_up(world, "algorithm.normalize=false", "algorithm.overlong_tokens=4")
    [winner] = groups[1].payloads[0, "policy"].segments
    winner.logprobs = [logprob + 5 for logprob in winner.logprobs]
    groups[0].trajectories[1].longest_reply = 4  # of at most 6: half of the penalty
    experience = learner.prepare(groups, version=0)
    assert advantages_of(experience) == [0.75, -0.75, 0.5, -0.5]
    metrics = learner.update(experience, step=1)
    # The first prompt's terms cancel. The second's winner has its importance weight truncated to 0.5.
    assert metrics["loss"] == pytest.approx((3 * -0.5 * 0.5 + 3 * 0.5) / 8)
    assert metrics["importance_outside_share"] == pytest.approx(3 / 8)
    assert (metrics["logprob_gap_max"], metrics["logprob_gap_mean"]) == pytest.approx((5, 15 / 8))


@pytest.mark.parametrize(
    ("settings", "version", "passes", "gap_tokens"),
    [
        ("", 0, 1, {8}),
        ("algorithm.mini_batches=2 algorithm.epochs=2", 0, 4, {2, 6}),
        ("algorithm.mini_batches=2 rollout.audit=true", 0, 3, {8}),
        ("algorithm.mini_batches=2 rollout.exact=false", 0, 3, {2, 6}),
        ("algorithm.mini_batches=2", 1, 3, {0}),
    ],
)
def test_the_old_policy_pass_runs_only_when_the_sampler_cannot_stand_in(world, settings, version, passes, gap_tokens):
    learner, groups, model = set_up(world, *settings.split())
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    metrics = learner.update(learner.prepare(groups, version), step=version + 1)
    assert len(calls) == passes
    assert metrics["logprob_gap_tokens"] in gap_tokens
    assert metrics["logprob_gap_max"] == (None if version else 0)


def with_uniform_rewards(groups):
    for trajectory in (each for group in groups for each in group.trajectories):
        trajectory.reward = 1.0


def tokens_run_by(model):
    tokens = []
    model.register_forward_pre_hook(lambda _, arguments: tokens.append(len(arguments[0].tokens)))
    return tokens


@pytest.mark.parametrize("average", ["token", "prompt", "sequence"])
@pytest.mark.parametrize("more", ["", "algorithm.epochs=2 rollout.exact=false optimizer.lr=0"])
def test_leaving_out_a_uniform_group_changes_no_gradient(world, average, more):
    results = []
    for leaves_out in (True, False):
        learner, groups, model = set_up(world, f"algorithm.average={average}", *more.split())
        with_uniform_rewards(groups[:1])
        tokens = tokens_run_by(model)
        experience = learner.prepare(groups, version=0)
        experience.has_gradient.logical_or_(torch.tensor(not leaves_out))
        metrics = learner.update(experience, step=1)
        results.append((metrics, tokens, torch.cat([each.main_grad.flatten() for each in model.parameters()])))
    (metrics, tokens, gradient), (of_all, all_tokens, expected) = results
    assert (set(tokens), all_tokens[-1], metrics["trained_tokens"]) == ({6}, 10, 6)
    assert metrics["loss"] == pytest.approx(of_all["loss"], abs=1e-6)
    assert "entropy" in of_all and "entropy" not in metrics
    assert expected.any()
    assert_near(gradient, expected, 2e-3)


@pytest.mark.parametrize("term", ["algorithm.kl=0.1", "algorithm.entropy=0.1", "algorithm.name=ppo"])
def test_with_another_term_in_the_loss_every_sample_is_trained_on(world, term):
    learner, groups, _ = set_up(world, term)
    with_uniform_rewards(groups)
    metrics = learner.update(learner.prepare(groups, version=0), step=1)
    assert metrics["trained_tokens"] == metrics["logprob_gap_tokens"] == 8
    assert metrics["grad_norm"] > 0


def test_a_step_without_a_gradient_still_checks_the_gap_and_runs_adam(world):
    learner, groups, model = set_up(world, "optimizer.lr=1e-2")
    learner.update(learner.prepare(groups, version=0), step=1)
    before = model.output_layer.weight.clone()
    with_uniform_rewards(groups)
    metrics = learner.update(learner.prepare(groups, version=0), step=2)
    assert (metrics["trained_tokens"], metrics["grad_norm"], metrics["logprob_gap_tokens"]) == (0, 0, 3)
    assert metrics["logprob_gap_max"] > 0  # the groups claim these weights, and are from the earlier ones
    assert not torch.equal(model.output_layer.weight, before)  # by momentum


def test_the_gap_is_checked_where_only_a_uniform_group_is_fresh(world):
    learner, groups, _ = set_up(world)
    with_uniform_rewards(groups[:1])
    for trajectory in groups[1].trajectories:
        trajectory.versions = Counter({-1: 3})
        groups[1].payloads[trajectory.key].segments[0].versions = [-1] * 3
    metrics = learner.update(learner.prepare(groups, version=0), step=1)
    assert (metrics["logprob_gap_max"], metrics["logprob_gap_tokens"]) == (0, 1)


def test_the_share_outside_the_importance_bounds_is_of_the_tokens_that_ran(world):
    learner, groups, _ = set_up(world)
    with_uniform_rewards(groups[:1])
    groups[1].payloads[0, "policy"].segments[0].logprobs[0] += 5
    metrics = learner.update(learner.prepare(groups, version=0), step=1)
    assert metrics["importance_outside_share"] == pytest.approx(1 / 6)


def test_the_logged_entropy_estimates_that_of_the_policy_over_every_sample(world):
    model = random_model(world)
    model.output_layer.weight.data *= 8  # so that its entropy is far from the uniform one
    [completions] = sampler_for(world, model, max_batch=64).generate([Request([1], list(range(64)), 12)])
    group = played(0, [[each] for each in completions])
    samples = Samples.of_segments((group, each) for each in group.trajectories)
    scores = MicroBatchRunner(world, 1000).score(model, samples).values()
    exact = torch.cat([each["entropy"] for each in scores]).mean().item()
    assert exact < math.log(67) - 0.5
    assert rollout_metrics([group], version=0)["entropy"] == pytest.approx(exact, abs=0.15)


def test_the_value_head_learns_the_return(world):
    learner, groups, _ = set_up(world, "algorithm.name=ppo", "optimizer.lr=0", "algorithm.value.gae_lambda=1")
    groups[0].trajectories[1].reward = groups[1].trajectories[1].reward = 1.0
    losses = [learner.update(learner.prepare(groups, 0), step)["value_loss"] for step in range(1, 20)]
    assert losses[0] == pytest.approx(0.5)
    assert losses[-1] < 0.05


def test_accuracy_and_pass_at_k():
    groups = [group_of(0, [Trajectory("policy", reward=r) for r in rewards]) for rewards in ([1, 0, 0, 0], [0] * 4)]
    expected = {"accuracy": 1 / 8, "reward": 1 / 8, "problems": 2, "pass@1": 1 / 8, "pass@2": 1 / 4, "pass@4": 1 / 2}
    expected |= {"response_length": 0, "truncated_share": 0, "failed_episodes": 0, "tokens_per_pass": 0}
    assert eval_metrics({"": groups}) == expected
    assert pass_at(2, total=5, correct=2) == pytest.approx(1 - 3 / 5 * 2 / 4)


def test_large_rewards_keep_their_differences():
    learner = Learner(None, None, Algorithm(), Rollout(), seed=0, steps=1)
    rewards = learner._shaped_rewards([Trajectory("policy", reward=reward) for reward in (1e8, 1e8 + 1)])
    assert group_advantages(rewards, "mean", True).tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5])


@pytest.mark.parametrize(("keeps_cache", "compared"), [(False, 4 + 5 + 2 * 6), (True, 2 * 6)])
def test_the_gap_leaves_out_a_response_that_kept_its_cache_through_an_update(world, keeps_cache, compared):
    settings = "rollout.max_staleness=1", f"rollout.keep_cache={keeps_cache}", "rollout.audit=true"
    learner, _, model = set_up(world, *settings)
    sampler = sampler_for(world, random_model(world, seed=7), keeps_cache=keeps_cache)
    outlasting = sampler.submit(Request([1, 2], [0, 1], 6))
    while len(outlasting[0].logprobs) < 2:
        sampler.step()
    update_sampler(sampler, model, version=1)
    [later] = sampler.generate([Request([1, 2], [2, 3], 6)])
    assert [sum(each.versions) for each in outlasting] == [4, 5]
    assert (sum(each.prefilled for each in outlasting) <= 4) == keeps_cache
    groups = [played(number, [[each] for each in replies]) for number, replies in enumerate([outlasting, later])]
    metrics = learner.update(learner.prepare(groups, version=1), step=2)
    assert (metrics["logprob_gap_max"], metrics["logprob_gap_tokens"]) == (0, compared)
