"""The sampler's log-probabilities against those of the trainer's differentiable forward pass.

On a CPU both sides run the reference, so these check the cache, the packing and the weight updates. Only on a GPU do
they check the kernels too.
"""

import json
from dataclasses import replace
from itertools import batched

import numpy as np
import pytest
import torch

from nvfp4_rl.backends.triton.attention import CHUNK
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.model.batch import pack
from nvfp4_rl.quant.input_profile import random_profile
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.models import (
    DEEPSEEK,
    DENSE,
    FP8_MIXERS,
    GLM,
    GPT_OSS,
    GRANITE,
    LLAMA,
    MIXED,
    MIXTRAL,
    MOONLIGHT,
    QWEN2,
    QWEN2_DENSE,
    QWEN3,
    QWEN3_5,
    QWEN3_5_MOE,
    at_qwen3s_widths,
    blueprint_for,
    random_model,
    random_tokens,
    sampler_for,
)


def requests(temperature=1.0, lengths=(1, 5, 64, 100), max_tokens=40):
    sampling = SamplingParams(temperature)
    return [Request(random_tokens(n), [n, n + 1000], max_tokens, sampling, frozenset({0})) for n in lengths]


def largest_gap(model, groups, replay=False):
    completions, device = [completion for group in groups for completion in group], model.blueprint.device
    batch = pack([completion.tokens[:-1] for completion in completions], device)
    if replay:
        batch = replace(batch, routes=torch.from_numpy(np.concatenate([c.routes for c in completions])).to(device))
    hidden = model(batch)[:, 0].split(batch.sequences.key_lengths.tolist())
    responses = torch.cat([rows[len(c.request.prompt) - 1 :] for rows, c in zip(hidden, completions, strict=True)])
    targets = torch.tensor([token for c in completions for token in c.response], device=device)
    logprobs, _ = model.logprobs(responses, targets, completions[0].request.sampling.temperature)
    assert logprobs.requires_grad
    sampled = torch.tensor([logprob for c in completions for logprob in c.logprobs])
    return (logprobs.cpu() - sampled).abs().max().item()


@pytest.mark.parametrize(
    ("config", "precision", "temperature"),
    [
        (QWEN3, MIXED, 1.0),
        (QWEN3, Precision(), 0.7),
        (QWEN3, BF16, 1.3),
        (GRANITE, MIXED, 0.3),
        (QWEN2, MIXED, 1.0),
        (DENSE, Precision(), 1.0),
        (LLAMA, MIXED, 1.0),
        (GLM, Precision(), 1.0),
        (QWEN2_DENSE, Precision(), 1.0),
        (MIXTRAL, Precision(), 1.0),
        (DEEPSEEK, Precision(), 1.0),
        (MOONLIGHT, MIXED, 1.0),
        (QWEN3_5, Precision(), 1.0),
        (GPT_OSS, MIXED, 1.0),
        (QWEN3, FP8_MIXERS, 1.0),
        (QWEN3_5, FP8_MIXERS, 1.0),
        (GPT_OSS, FP8_MIXERS, 1.0),
        (DEEPSEEK, Precision(attention="fp8"), 1.0),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else None,
)
def test_no_gap_in_any_packing(world, config, precision, temperature):
    model = random_model(world, config, precision)
    groups = sampler_for(world, model).generate(requests(temperature))
    assert largest_gap(model, groups) == 0
    assert largest_gap(model, groups[::-1]) == 0
    assert largest_gap(model, [groups[1][:1]]) == 0


@pytest.mark.parametrize("config", [QWEN3, LLAMA], ids=["experts", "dense"])
@pytest.mark.parametrize(
    "keys",
    [
        {"scale_search": "all"},
        {"scale_search": "weights", "activations": "bf16"},
        {"experts": "fp8", "activations": "bf16"},
    ],
    ids=["search", "weight-only", "fp8-weight-only"],
)
def test_no_gap_with_a_scale_search_or_bf16_activations(world, config, keys):
    model = random_model(world, config, Precision(**keys))
    model.use_input_profiles({each.name: random_profile(*each.shape[::2]) for each in model.blueprint.plan.searched})
    groups = sampler_for(world, model).generate(requests())
    assert largest_gap(model, groups) == 0
    assert largest_gap(model, [groups[1][:1]]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["portable", "blackwell"])
@pytest.mark.parametrize(
    ("config", "precision"),
    [*((each, MIXED) for each in (QWEN3, QWEN2, LLAMA, DEEPSEEK, QWEN3_5_MOE, GPT_OSS)), (QWEN3, FP8_MIXERS)],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value.cache,
)
def test_no_gap_on_other_chips_kernels(world, config, precision, kernels):
    model = random_model(world, config | {"max_position_embeddings": 2048}, precision, kernels=kernels)
    sampler = sampler_for(world, model, max_length=2048, step_tokens=300)
    groups = sampler.generate(requests(lengths=(1, 64, 100, 2 * CHUNK - 20)))
    assert largest_gap(model, groups) == 0
    assert largest_gap(model, [groups[1][:1]]) == 0


@pytest.mark.parametrize("config", [QWEN3, DEEPSEEK], ids=["grouped", "latent"])
def test_no_gap_with_chunks_and_prefix_hits(world, config):
    model = random_model(world, config)
    sampler = sampler_for(world, model, step_tokens=24)
    first = sampler.generate(requests(max_tokens=10))
    later = sampler.generate(Request(group[1].tokens + random_tokens(30), [1, 2], 10) for group in first)
    assert [[completion.prefilled for completion in group] for group in later] == [[31, 1]] * 4
    assert largest_gap(model, first + later) == 0


class ForgetfulMemory:
    """Loses a sampler's tensors as `ReleasableMemory` does, which needs a GPU."""

    def __init__(self, sampler):
        self.tensors = [*sampler._executor.states.layers, *sampler.model.parameters(), *sampler.model.buffers()]

    def release(self):
        for tensor in self.tensors:
            tensor.data.view(torch.uint8).fill_(0xFF)  # a NaN in every floating-point format

    def restore(self):
        pass


def test_sequences_in_flight_outlast_a_release(world):
    model, prompts = random_model(world), requests(max_tokens=10)
    sampler = sampler_for(world, model, releasable=True, keeps_cache=True)
    if world.device.type == "cpu":
        sampler._memory = ForgetfulMemory(sampler)
    groups = [sampler.submit(request) for request in prompts]
    for _ in range(4):
        sampler.step()
    assert sampler.scheduler.running
    sampler.release()
    update_sampler(sampler, model, 0)
    while sampler.busy:
        sampler.step()
    assert largest_gap(model, groups) == 0


def test_no_gap_after_each_release_and_weight_update(world):
    first, second = random_model(world, seed=1), random_model(world, seed=2)
    sampler, prompts = sampler_for(world, first, releasable=True), requests(max_tokens=10)
    if world.device.type == "cpu":
        sampler._memory = ForgetfulMemory(sampler)
    frozen = frozenset({"decoder.final_layernorm.weight"})  # the same in both models, and lost like any other
    responses, graphs = [], []
    for version, model in enumerate([first, second, first]):
        update_sampler(sampler, model, version, frozen)
        down = model.decoder.layers[0].mlp.experts.linear_fc2
        assert not down.quantized and {each.untyped_storage().nbytes() for each in down.packed.operands.values()} == {0}
        groups = sampler.generate(prompts)
        assert largest_gap(model, groups) == 0
        responses.append([completion.tokens for group in groups for completion in group])
        graphs.append(dict(sampler._executor._graphs))
        sampler.release()
    assert responses[0] == responses[2] != responses[1]
    with pytest.raises(RuntimeError, match="has released its memory"):
        sampler.step()
    assert bool(graphs[0]) == (world.device.type == "cuda")
    if world.device.type == "cuda":
        assert all(graphs[2][size] is captured for size, captured in graphs[0].items())


def test_no_gap_after_each_weight_update_without_a_release(world):
    sampler = sampler_for(world, random_model(world, seed=1))
    for version, seed in enumerate([1, 2]):
        model = random_model(world, seed=seed)
        update_sampler(sampler, model, version)
        assert largest_gap(model, sampler.generate(requests(max_tokens=10))) == 0


def test_a_changed_block_scale_in_the_sampler_gives_a_gap(world):
    model = random_model(world)
    sampler, down = sampler_for(world, model), model.decoder.layers[0].mlp.experts.linear_fc2
    scales = down.quantized.scales.view(torch.uint8).clone()
    scales[5, 2] -= 1
    changed = replace(down.quantized, scales=scales.view(torch.float8_e4m3fn))
    sampler.model.decoder.layers[0].mlp.experts.linear_fc2.packed.load(changed)
    assert largest_gap(model, sampler.generate(requests())) > 0


@pytest.mark.parametrize(("scale", "causal"), [("token", True), ("tensor", False)])
def test_a_per_tensor_scale_lets_later_tokens_change_earlier_ones(world, scale, causal):
    model, tokens = random_model(world, precision=Precision(activation_scale=scale)), random_tokens(60)
    alone, continued = (model(pack([tokens[:length]], world.device))[:3] for length in (3, 60))
    assert torch.equal(alone, continued) == causal


def test_the_trainer_can_replay_the_routes_of_a_sampler_in_another_precision(world):
    config = QWEN3 | {"num_experts": 16}
    model = random_model(world, config, BF16, exact=False)
    quantized = blueprint_for(world, config, Precision(), exact=False)
    groups = sampler_for(world, model, blueprint=quantized, record_routes=True).generate(requests())
    assert 0 < largest_gap(model, groups, replay=True) < largest_gap(model, groups)


@pytest.mark.parametrize("config", [QWEN3, GLM], ids=["qwen3", "after-a-dense-layer"])
def test_recorded_routes_are_those_of_the_trainer_despite_preemption(world, config):
    model = random_model(world, config)
    sampler = sampler_for(world, model, cache_tokens=192, record_routes=True)
    (group,) = sampler.generate([Request(random_tokens(60), [1, 2, 3], 20)])
    assert sampler.scheduler.preemptions
    for completion in group:
        batch = replace(pack([completion.tokens[:-1]], world.device), chosen=[])
        model(batch)
        assert np.array_equal(torch.stack(batch.chosen, 1).cpu(), completion.routes)
    assert largest_gap(model, [group], replay=True) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_no_gap_at_the_real_widths_past_8k_tokens(world, format):
    model = at_qwen3s_widths(world, attention=format, cache=format)
    sampler = sampler_for(world, model, max_batch=320, max_length=9216, cache_tokens=131072, step_tokens=3000)
    batches = set()
    launch = sampler._executor.launch
    sampler._executor.launch = lambda step, **after: batches.add(step.tokens) or launch(step, **after)

    def prompt(length):
        return random_tokens(length, 151936)

    # One sequence ends at each step, so every batch occurs. The long ones decode across the edges of chunks.
    long = [Request(prompt(8192 - 100), [1, 2], 400), Request(prompt(CHUNK - 9), [3], CHUNK + 20)]
    shrinking = [Request(prompt(1 + length % 23), [length], length) for length in range(2, 312)]
    groups = sampler.generate(long + shrinking)
    assert batches >= set(range(1, 300))
    hits = sampler.generate([Request(groups[0][0].tokens + prompt(700), [4, 5], 9)])
    assert [completion.prefilled for completion in hits[0]] == [701, 1]
    for some in (groups[:2], groups[2:3], hits, *batched(groups[2:], 60)):
        assert largest_gap(model, some) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_no_gap_at_the_real_widths_and_128k_tokens(world, format):
    length = 1 << 17
    model = at_qwen3s_widths(world, length, attention=format, cache=format)
    sampler = sampler_for(world, model, max_length=length, cache_tokens=length + 4096)
    [[first, second]] = sampler.generate([Request(random_tokens(length - 600, 151936), [1, 2], 600)])
    assert largest_gap(model, [[first]]) == largest_gap(model, [[second]]) == 0


@pytest.mark.gpu
def test_no_gap_at_a_dense_models_real_widths(world):
    """Qwen3-8B's, whose down projection Hopper multiplies in pieces."""
    widths = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    last_in_bf16 = Precision(overrides=[{"layers": "last 15%", "format": "bf16"}])
    model = random_model(world, DENSE | widths | {"head_dim": 128, "initializer_range": 0.02}, last_in_bf16)
    sampler = sampler_for(world, model, max_batch=160, cache_tokens=32768)
    groups = sampler.generate(Request(random_tokens(1 + length % 23), [length], length) for length in range(2, 152))
    assert largest_gap(model, groups) == 0
    assert largest_gap(model, groups[:1]) == 0


@pytest.mark.gpu
def test_no_gap_at_deepseeks_real_widths_past_4k_tokens(world):
    """With a quarter of the experts, so that the test fits beside others."""
    config = json.loads((SHIPPED / "models/deepseek-ai/DeepSeek-V3.json").read_text())
    config |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 64}
    model = random_model(world, config, Precision())
    model.embedding.word_embeddings.weight.data.normal_()
    sampler = sampler_for(world, model, max_batch=64, max_length=4800, cache_tokens=16384, step_tokens=1500)
    long = Request(random_tokens(4096 - 30, 129280), [1, 2], 170)
    shrinking = [Request(random_tokens(1 + length % 23, 129280), [length], length) for length in range(2, 62)]
    groups = sampler.generate([long, *shrinking])
    hits = sampler.generate([Request(groups[0][0].tokens + random_tokens(300, 129280), [4], 9)])
    assert hits[0][0].prefilled == 301
    for some in (groups[:1], hits, groups[1:]):
        assert largest_gap(model, some) == 0
