"""`precision.attention` and `precision.cache` in FP8, from the model to the sampler."""

from functools import partial

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.errors import SettingError
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.registry import describe
from nvfp4_rl.model.batch import pack
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import cached_states, resolve
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.engine.drafting import assert_same, drafting_in_turn, generated
from tests.engine.test_drafts import Knowing
from tests.engine.test_exactness import largest_gap
from tests.helpers import assert_near, assert_same_bits
from tests.models import (
    DEEPSEEK,
    DENSE,
    FP8_MIXERS,
    QWEN3,
    QWEN3_5,
    adapted_model,
    blueprint_for,
    random_model,
    random_tokens,
    reference_model,
    sampler_for,
)


def in_fp8(x):
    scale = 2 ** (x.detach().abs().amax(-1, keepdim=True) / 448).log2().ceil()
    return x + ((x / scale).to(torch.float8_e4m3fn).float() * scale - x).detach()


def test_logits_and_gradients_equal_those_of_transformers_on_rounded_values(world, tmp_path):
    """In FP32, since other roundings would flip codes."""
    config = DENSE | {"num_hidden_layers": 1}
    reference = reference_model(config)
    reference.save_pretrained(tmp_path)
    attention = reference.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj):
        projection.weight.data = in_fp8(projection.weight.data)
    transformers.AttentionInterface.register(
        "rounded",
        lambda module, q, k, v, *rest, **keys: sdpa_attention_forward(module, q, in_fp8(k), in_fp8(v), *rest, **keys),
    )
    reference.set_attn_implementation("rounded")
    tokens = torch.tensor(random_tokens(40))
    expected = reference(tokens[None], labels=tokens[None])
    (expected.loss * -39).backward()

    precision = FP8_MIXERS.model_copy(update={"experts": "bf16"})
    model = LanguageModel(blueprint_for(world, config, precision, dtype=torch.float32, plain=True), world.pg_collection)
    load_huggingface(model, tmp_path)
    model.refresh()
    hidden = model(pack([tokens[:-1].tolist()], world.device))[:, 0]
    model.logprobs(hidden, tokens[1:].to(world.device), 1.0)[0].sum().backward()
    assert_near(model.logits(hidden), expected.logits[0, :-1], 1e-4)
    layer = model.decoder.layers[0]
    assert_near(layer.self_attention.linear_proj.weight.grad, attention.o_proj.weight.grad, 1e-4)
    assert_near(layer.input_layernorm.weight.grad, reference.model.layers[0].input_layernorm.weight.grad, 1e-4)


@pytest.mark.parametrize("build", [random_model, adapted_model])
def test_unquantized_it_is_the_bf16_model(world, build):
    model, batch = build(world, QWEN3, FP8_MIXERS), pack([random_tokens(20)], world.device)
    with model.unquantized():
        assert_same_bits(model(batch), build(world, QWEN3, BF16)(batch))


def test_no_gap_with_shared_pages_preemption_and_drafts(world):
    model = random_model(world, QWEN3, FP8_MIXERS)
    requests = [Request(random_tokens(58), [1, 2, 3], 10), Request(random_tokens(58), [4], 10)]
    small = sampler_for(world, model, cache_tokens=3 * PAGE, step_tokens=50)
    expected = generated(small, requests)
    assert small.scheduler.preemptions
    assert largest_gap(model, [expected]) == 0
    drafting = sampler_for(world, model, drafter=partial(Knowing, answers=expected, chance=0.6))
    assert_same(generated(drafting_in_turn(drafting, [7, 2, 0], True), requests), expected)


@pytest.mark.parametrize("borrows", [False, True])
def test_a_sampler_follows_an_adapter(world, borrows):
    model = adapted_model(world, QWEN3, FP8_MIXERS)
    sampler = sampler_for(world, model, borrows_weights=borrows)
    for _, adapter in model.named_adapters():
        adapter.lora_b.data.neg_()
    model.refresh()
    update_sampler(sampler, model, version=1)
    assert largest_gap(model, sampler.generate([Request(random_tokens(9), [1], 9)])) == 0


def test_the_cache_has_the_size_that_is_planned(world):
    model = random_model(world, QWEN3, FP8_MIXERS)
    token_bytes = QWEN3["num_hidden_layers"] * 2 * QWEN3["num_key_value_heads"] * (QWEN3["head_dim"] + 2)
    assert sum(state.token_bytes for state in cached_states(FP8_MIXERS, model.blueprint.spec)) == token_bytes
    assert (
        sum(state.nbytes for state in sampler_for(world, model)._executor.states.layers) == (4096 + PAGE) * token_bytes
    )


@pytest.mark.parametrize("precision", [FP8_MIXERS, BF16])
def test_a_sampler_has_no_views_whose_memory_a_release_would_miss(world, precision):
    sampler = sampler_for(world, random_model(world, QWEN3_5, precision))
    tensors = [*sampler._executor.states.tensors, *sampler.model.parameters(), *sampler.model.buffers()]
    assert all(tensor._base is None for tensor in tensors)


def test_only_a_pattern_keeps_attention_in_bf16():
    overrides = [{"match": "*.0.*.o_proj", "format": "bf16"}, {"layers": 1, "format": "bf16"}]
    plan = resolve(Precision(attention="fp8", experts="bf16", overrides=overrides), describe(QWEN3))
    labels = [choice.weight.label.removeprefix("model.layers.") for choice in plan.quantized]
    assert labels == ["0.self_attn.qkv_proj", "1.self_attn.qkv_proj", "1.self_attn.o_proj"]


def test_latent_attention_refuses_an_fp8_cache():
    with pytest.raises(SettingError, match="latent attention has no FP8 cache"):
        resolve(FP8_MIXERS, describe(DEEPSEEK))
