"""Top-k and top-p in the sampler, and the trainer's log-probabilities within the sets that it records."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from nvfp4_rl.config.recipe import MOST_KEPT
from nvfp4_rl.engine.requests import KeptSets, Request, SamplingParams, Sets
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.model.batch import pack
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from tests.backends.truncation_cases import assert_truncates_by_definition, awkward_rows
from tests.engine.drafting import assert_same, drafting_in_turn, generated
from tests.engine.test_drafts import TEXT, Knowing
from tests.models import GRANITE, QWEN3, random_model, sampler_for

TRAINING = SamplingParams(0.7, top_p=0.8, records_sets=True)
MIXED_BATCH = [
    Request(TEXT[:58], [1, 2], 14, TRAINING),
    Request(TEXT[:3], [3], 9, replace(TRAINING, top_k=4, top_p=None)),
    Request(TEXT[:9], [4], 17, replace(TRAINING, records_sets=False)),
    Request(TEXT[:5], [5], 20),
    Request(TEXT[:5], [6], 5, replace(TRAINING, temperature=0)),
]


def trainers_logprobs(world, model, completions):
    samples = [
        Sample(np.array(each.tokens), np.arange(len(each.request.prompt), len(each.tokens)), kept=each.kept)
        for each in completions
    ]
    scores = MicroBatchRunner(world, 1000, TRAINING.temperature).score(model, samples)
    return [each["logprobs"].tolist() for each in scores.values()]


def sets_of(completion):
    return np.split(np.frombuffer(completion.kept.tokens, np.int32).copy(), np.cumsum(completion.kept.sizes)[:-1])


@torch.no_grad()
def scaled_logits(model, completion):
    hidden = model(pack([completion.tokens[:-1]], model.blueprint.device))[len(completion.request.prompt) - 1 :, 0]
    return model.logits(hidden).cpu().double() / (TRAINING.temperature * model.blueprint.spec.logit_divisor)


@pytest.fixture(scope="module")
def mixed(world):
    model = random_model(world)
    return model, generated(sampler_for(world, model), MIXED_BATCH)


def test_rows_with_other_settings_change_nothing(world, mixed):
    model, together = mixed
    sampler = sampler_for(world, model)
    assert_same([each for request in MIXED_BATCH for each in generated(sampler, [request])], together)
    assert [len(each.kept.sizes) for each in together] == [14, 14, 9, 0, 0, 0]


@pytest.mark.parametrize("pages", [3, 16])
def test_drafts_and_preemption_change_no_token_and_no_set(world, mixed, pages):
    model, expected = mixed
    drafter = partial(Knowing, answers=expected, chance=0.7)
    sampler = drafting_in_turn(sampler_for(world, model, cache_tokens=pages * PAGE, drafter=drafter), [3, 0, 2])
    completions = generated(sampler, MIXED_BATCH)
    assert_same(completions, expected)
    assert sampler.scheduler.preemptions if pages == 3 else completions[0].passes < 14


def test_the_host_stays_a_step_ahead(world, mixed):
    model, expected = mixed
    sampler = sampler_for(world, model)
    sampler.runs_ahead = True
    completions, ahead = sampler.submit(replace(MIXED_BATCH[0], seeds=[1])), 0
    while sampler.busy:
        sampler.step()
        ahead += sampler._ahead is not None
    assert ahead == 13
    assert_same(completions, expected[:1])


def test_the_trainer_replays_the_sets_even_under_other_weights(world):
    model, moved = random_model(world, GRANITE), random_model(world, GRANITE, seed=1)
    [completion] = generated(sampler_for(world, model), [Request(TEXT[:5], [1], 12, TRAINING)])
    assert trainers_logprobs(world, model, [completion]) == [completion.logprobs]
    for probabilities, kept in zip(scaled_logits(model, completion).softmax(1), sets_of(completion), strict=True):
        assert probabilities[kept].sum() - probabilities[kept].min() < 0.8 <= probabilities[kept].sum()
    rows = zip(scaled_logits(moved, completion), sets_of(completion), completion.response, strict=True)
    expected = [(row[token] - row[kept].logsumexp(0)).item() for row, kept, token in rows]
    assert trainers_logprobs(world, moved, [completion]) == [pytest.approx(expected, abs=1e-5)]


def test_the_widest_and_the_narrowest_sets(world, mixed):
    sampler = sampler_for(world, mixed[0])
    rules = [{}, {"top_k": 1 << 40}, {"top_p": 1.0, "records_sets": True}, {"temperature": 0}, {"top_k": 1}]
    rules += [{"top_p": 1e-6, "records_sets": True}]
    free, *wide, greedy, top_one, tiny_p = generated(
        sampler, [Request([1], [1], 8, SamplingParams(**each)) for each in rules]
    )
    assert_same(wide, [free, free])
    assert top_one.tokens == tiny_p.tokens == greedy.tokens != free.tokens
    assert top_one.logprobs == tiny_p.logprobs == [0] * 8
    assert tiny_p.kept == KeptSets(bytearray(np.array(greedy.response, np.int32)), [1] * 8)


@pytest.mark.parametrize("records_sets", [False, True])
def test_a_nan_is_not_truncated_away(world, mixed, records_sets):
    sampler = sampler_for(world, mixed[0])
    sampler.model.output_layer.weight[5] = torch.nan
    with pytest.raises(FloatingPointError):
        sampler.generate([Request([1], [1], 1, replace(TRAINING, records_sets=records_sets))])


@pytest.mark.parametrize("settings", [{"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}, {"top_k": 513, "records_sets": True}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_a_sample_without_its_sets_is_not_trained_on(world, mixed):
    model, completions = mixed
    with pytest.raises(ValueError, match="only some of the tokens"):
        trainers_logprobs(world, model, completions[2:4])


@pytest.mark.gpu
def test_at_qwen3s_vocabulary(world):
    """In graphs, with drafts. The head is scaled so that some sets have a few tokens, and others meet the cap."""
    model = random_model(world, QWEN3 | {"vocab_size": 151936})
    model.output_layer.weight.data.mul_(2.5)
    assert_truncates_by_definition(model.blueprint.backend, *awkward_rows(151936))
    requests = [Request(TEXT[:5], [7, 8], 12, replace(TRAINING, top_p=0.99)), *MIXED_BATCH]
    expected = generated(sampler_for(world, model), requests)
    recorded = expected[:5]
    sizes = [size for each in recorded for size in each.kept.sizes]
    assert min(sizes) < 8 and max(sizes) == MOST_KEPT
    assert trainers_logprobs(world, model, recorded) == [each.logprobs for each in recorded]
    sampler = sampler_for(world, model, drafter=partial(Knowing, answers=expected, chance=0.7))
    assert_same(generated(drafting_in_turn(sampler, [3]), requests), expected)
    assert (4, Sets.RECORDED) in {(shape.width, shape.sets) for shape in sampler._executor._graphs}
