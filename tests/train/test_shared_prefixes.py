"""Samples that begin alike, against the same samples one by one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.checkpoint.speculators import StoredDrafter
from nvfp4_rl.config.recipe import Optimizer, Speculation
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.families.block_drafter import describe_drafter, new_drafter_config
from nvfp4_rl.rollout.episodes import Recording, Trajectory
from nvfp4_rl.rollout.prefixes import Prefix
from nvfp4_rl.train import micro_batches
from nvfp4_rl.train.drafter import DrafterTrainer
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.packing import split_by_prefix
from nvfp4_rl.train.samples import Sample, Samples
from nvfp4_rl.train.trainer import Trainer
from tests.helpers import assert_near, assert_same_bits
from tests.models import DEEPSEEK, GPT_OSS, GRANITE, QWEN3, QWEN3_5_MOE, random_model, random_tokens, sampler_for

PROMPT = 260


def replies_to(prompt, *lengths):
    return [
        Sample(np.array(prompt + random_tokens(length)), np.arange(len(prompt), len(prompt) + length))
        for length in lengths
    ]


def two_prompts_and_a_short_one():
    first, second = replies_to(random_tokens(PROMPT), 1, 9, 70), replies_to(random_tokens(PROMPT), 5, 5)
    return [first[0], second[0], *replies_to([1, 2], 4), first[1], second[1], first[2]]


def rows_of(model):
    """Return a list that gets the number of rows of each of its passes."""
    rows = []
    model.register_forward_pre_hook(lambda _, arguments: rows.append(len(arguments[0].tokens)))
    return rows


def likelihood(scores, _):
    return -scores["logprobs"].sum(), {}


@pytest.mark.parametrize(
    ("config", "recompute"),
    [(QWEN3, False), (GRANITE, True), (DEEPSEEK, False), (GPT_OSS, False)],
    ids=["grouped", "recomputed", "latent", "windows"],
)
def test_it_changes_no_log_probability_and_the_gradient_only_by_rounding(world, config, recompute):
    data, results = two_prompts_and_a_short_one(), []
    for tokens in (1, 4096):
        model = random_model(world, config, recompute=recompute)
        runner, rows = MicroBatchRunner(world, tokens), rows_of(model)
        scores = torch.cat([each["logprobs"] for each in runner.score(model, data).values()])
        results.append((sum(rows), scores, [*model.parameters()]))
        Trainer(model, runner, Optimizer(clip_grad=0)).step(data, likelihood)
    (all_rows, expected, alone), (rows, scores, together) = results
    assert rows == all_rows - 3 * (PROMPT - 1)
    assert_same_bits(scores, expected)
    for parameter, other in zip(together, alone, strict=True):
        if parameter.requires_grad:
            assert_near(parameter.main_grad, other.main_grad, 0.02)


def test_a_model_with_recurrent_layers_computes_each_sample_whole(world):
    model, data = random_model(world, QWEN3_5_MOE), replies_to(random_tokens(PROMPT), 2, 3)
    rows = rows_of(model)
    MicroBatchRunner(world, 4096).score(model, data)
    assert rows == [2 * PROMPT + 3]


def test_routes_to_replay_are_shared_only_where_they_agree(world):
    model, data = random_model(world), replies_to(random_tokens(PROMPT), 3, 3, 3)
    rng = np.random.default_rng(0)
    for sample in data:
        sample.routes = rng.permuted(np.tile(np.arange(4), (PROMPT + 2, 2, 1)), axis=2)[..., :2]
    data[2].routes[: PROMPT - 1] = data[0].routes[: PROMPT - 1]
    expected, rows = MicroBatchRunner(world, 1).score(model, data), rows_of(model)
    for number, scores in MicroBatchRunner(world, 4096).score(model, data).items():
        assert_same_bits(scores["logprobs"], expected[number]["logprobs"])
    assert rows == [2 * (PROMPT + 2) + 3]


def test_an_episodes_header_has_the_prefix_of_its_sample(world):
    sampler = sampler_for(world, random_model(world), max_length=512, record_routes=True)
    recording = Recording(Trajectory("policy"))
    [[first]] = sampler.generate([Request(random_tokens(PROMPT), [0], 2)])
    [[second]] = sampler.generate([Request([*first.tokens, 1], [0], 2)])
    recording.add(first)
    recording.add(second)
    [segment] = recording.payload.segments
    sample = Sample(np.array(segment.tokens), np.array(segment.loss_positions), routes=np.array(segment.routes))
    assert recording.trajectory.segments[0].prefix == Samples.of([sample]).headers[0].prefix
    assert recording.trajectory.segments[0].prefix.length == PROMPT - 1


def test_the_drafter_learns_the_same(world, monkeypatch):
    model, data = random_model(world, GRANITE), replies_to(random_tokens(PROMPT), 12, 12, 12)
    spec = describe_drafter(new_drafter_config(model.blueprint.spec, None, 0, drafts=3), model.blueprint.spec)
    rows = rows_of(model)

    def loss():
        start = StoredDrafter(DrafterWeights.random(spec, seed=0), {})
        drafter = DrafterTrainer(spec, start, model, world, Speculation(updates=2, anchors=24), seed=0)
        return MicroBatchRunner(world, 4096, drafter=drafter).backward(model, data, likelihood)["drafter_loss"]

    shared = loss()
    monkeypatch.setattr(micro_batches, "worth_sharing", lambda *_: None)
    assert shared == pytest.approx(loss(), rel=1e-4)
    assert rows == [PROMPT + 35, 3 * (PROMPT + 11)]


@pytest.mark.parametrize(("sharing", "together"), [(1, 8), (2, 4), (8, 2), (16, 2)])
def test_copies_of_keys_count_for_more_where_one_of_several_ranks_may_get_them_all(sharing, together):
    bins = split_by_prefix([801] * 8, [Prefix(800, "")] * 8, 1602, 1, sharing)
    assert max(map(len, bins)) == together


@given(
    st.lists(st.tuples(st.sampled_from([0, 8, 16, 40]), st.integers(1, 30)), min_size=1, max_size=20),
    st.integers(1, 120),
    st.integers(1, 4),
)
def test_packing_keeps_every_sequence_and_the_limit_on_rows(sequences, limit, ranks):
    prefixes = [Prefix(shared, "") if shared else None for shared, _ in sequences]
    bins = split_by_prefix([sum(each) for each in sequences], prefixes, limit, ranks)
    assert sorted(number for members in bins for number in members) == list(range(len(sequences)))
    assert len(bins) % ranks == 0
    for members in bins:
        rows = sum({sequences[number][0] for number in members}) + sum(sequences[number][1] for number in members)
        assert len(members) == 1 or rows <= limit
