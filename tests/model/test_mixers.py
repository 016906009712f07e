"""Each layer has a state of its own, and a batch says where its keys are."""

from dataclasses import replace

import pytest
import torch

from nvfp4_rl.backends.operands import Sequences
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.registry import describe
from nvfp4_rl.jobs.memory import estimate_memory
from nvfp4_rl.model.batch import Batch, pack
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import resolve
from tests.engine.test_exactness import largest_gap, requests
from tests.helpers import assert_near
from tests.models import DEEPSEEK, QWEN3, random_model, random_tokens, sampler_for
from tests.processes import TINY

LATENT = DEEPSEEK | {"num_hidden_layers": 2}


def test_layers_of_two_kinds_are_cached_planned_and_sampled_exactly(world):
    spec = describe(QWEN3)
    grouped, latent = spec.layers[0].mixer, describe(LATENT).layers[0].mixer
    spec = replace(spec, layers=(spec.layers[0], replace(spec.layers[1], mixer=latent)))
    model = LanguageModel(Blueprint(spec, resolve(Precision(), spec), world.device), world.pg_collection)
    model.initialize(0)
    model.refresh()
    sampler = sampler_for(world, model, cache_tokens=4096, step_tokens=50)
    assert largest_gap(model, sampler.generate(requests(max_tokens=6))) == 0

    token_bytes = 2 * (2 * grouped.kv_heads * grouped.head_size + 64 + 16)
    assert sum(state.nbytes for state in sampler._executor.states.layers) == (4096 + PAGE) * token_bytes
    recipe = load_recipe(TINY, ["rollout.cache_tokens=4096"])
    assert estimate_memory(recipe, spec).sampler["cache"] == 4096 * token_bytes


def with_one_prefix(prefix, endings, device):
    """The prefix is a sequence. Each ending is another, whose keys begin with the prefix's."""
    queries = [len(prefix), *map(len, endings)]
    keys = [len(prefix)] + [len(prefix) + len(ending) for ending in endings]
    rows = torch.arange(sum(queries)).split(queries)
    key_rows = torch.cat([rows[0], *(torch.cat([rows[0], own]) for own in rows[1:])])
    positions = torch.cat([torch.arange(all_keys - own, all_keys) for own, all_keys in zip(queries, keys, strict=True)])

    def given(values):
        return torch.as_tensor(values).to(device, torch.int32)

    starts = [given(torch.tensor([0, *counts]).cumsum(0)) for counts in (queries, keys)]
    sequences = Sequences(starts[0], given(keys), queries, key_starts=starts[1], keys=keys)
    tokens = prefix + [token for ending in endings for token in ending]
    return Batch(given(tokens), given(positions), sequences, key_rows=given(key_rows))


@pytest.mark.parametrize("config", [QWEN3, LATENT], ids=["grouped", "latent"])
def test_a_prefix_that_is_computed_once_gives_the_same_bits_and_the_same_gradient(world, config):
    model, prefix, endings = random_model(world, config), random_tokens(70), [random_tokens(n) for n in (1, 9, 66)]
    whole = model(pack([prefix + ending for ending in endings], world.device))[:, 0]
    whole = torch.cat([rows[len(prefix) :] for rows in whole.split([len(prefix) + len(each) for each in endings])])
    shared = model(with_one_prefix(prefix, endings, world.device))[len(prefix) :, 0]
    assert torch.equal(shared, whole)

    direction = torch.randn_like(whole)
    parameters = [parameter for name, parameter in model.named_parameters() if "self_attention" in name]
    gradients = (torch.autograd.grad(hidden, parameters, direction) for hidden in (shared, whole))
    for ours, expected in zip(*gradients, strict=True):
        assert_near(ours, expected, 0.03)
