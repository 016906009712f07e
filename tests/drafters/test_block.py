"""The block drafter: what it computes in sampler and trainer, its files, and that it learns."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import silu

from nvfp4_rl.checkpoint.speculators import StoredDrafter, read_drafter, write_drafter
from nvfp4_rl.config.recipe import Speculation
from nvfp4_rl.drafters.block_loss import BlockLoss, Lesson, Teacher
from nvfp4_rl.drafters.block_network import BlockNetwork
from nvfp4_rl.drafters.block_weights import DrafterWeights, by_name
from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.block_drafter import describe_drafter, new_drafter_config
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.registry import describe
from nvfp4_rl.model.batch import pack
from nvfp4_rl.rollout.weight_updates import update_drafter, update_sampler
from nvfp4_rl.train.drafter import DrafterTrainer
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from tests.drafters.drafters import (
    DFLASH,
    DSPARK,
    LAYERS,
    NARROW_DSPARK,
    loaded,
    random_tensors,
    read_back,
    write_folder,
)
from tests.engine.drafting import assert_same, drafting_in_turn, generated
from tests.helpers import assert_near, assert_same_bits
from tests.models import GRANITE, QWEN3, at_qwen3s_widths, random_model, sampler_for

TEXT = [(7 * place * place + 3) % 67 for place in range(160)]
EVERY_KIND = pytest.mark.parametrize("config", [DFLASH, DSPARK, NARROW_DSPARK], ids=["dflash", "dspark", "narrow"])
ROUNDING = 0.03  # of two layers in BF16


@pytest.fixture(scope="module")
def model(world):
    return random_model(world)


@torch.no_grad()
def run_policy(model, sequences, taps):
    batch = replace(pack(sequences, model.blueprint.device), taps=dict.fromkeys(taps))
    return batch, model(batch)[:, 0]


def plain_logits(config, model, tokens, anchor):
    """One block in FP64, from the files' tensors. Each draft follows the real token before it."""
    weights = {name.removesuffix(".weight"): each.double() for name, each in random_tensors(config).items()}
    layers, block, taps = config["transformer_layer_config"], config["block_size"], config["aux_hidden_state_layer_ids"]
    policys = (model.embedding.word_embeddings.weight, model.shared_or_own_head())
    embeddings, head = (each.detach().cpu().double() for each in policys)

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weights[name]

    def rotated(heads):
        angles = torch.arange(anchor + block)[-len(heads) :, None, None] * 500.0 ** -(torch.arange(16) / 16)
        pairs = torch.complex(*heads.chunk(2, dim=2)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], 2)

    batch, _ = run_policy(model, [tokens[:anchor]], taps)
    context = norm(torch.cat([batch.taps[tap] for tap in taps], 1).cpu().double() @ weights["fc"].T, "hidden_norm")
    x = embeddings[[tokens[anchor]] + [config["mask_token_id"]] * (block - 1)]
    for number, kind in enumerate(layers.get("layer_types", ["full_attention"] * 2)):
        at = f"layers.{number}"
        both = torch.cat([context, norm(x, f"{at}.input_layernorm")])
        q, k, v = ((both @ weights[f"{at}.self_attn.{part}_proj"].T).unflatten(1, (-1, 32)) for part in "qkv")
        q, k = rotated(norm(q[anchor:], f"{at}.self_attn.q_norm")), rotated(norm(k, f"{at}.self_attn.k_norm"))
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / 32**0.5
        if kind == "sliding_attention":
            scores[:, :, : max(anchor - layers["sliding_window"], 0)] = -torch.inf
            if not config.get("sliding_window_non_causal"):
                scores[:, :, anchor:] += torch.full((block, block), -torch.inf).triu(1)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(2), v.repeat_interleave(2, 1))
        x = x + attended.flatten(1) @ weights[f"{at}.self_attn.o_proj"].T
        gate, up = (norm(x, f"{at}.post_attention_layernorm") @ weights[f"{at}.mlp.{p}_proj"].T for p in ("gate", "up"))
        x = x + (silu(gate) * up) @ weights[f"{at}.mlp.down_proj"].T
    logits = norm(x, "norm") @ weights.get("lm_head", head).T
    if not config.get("sample_from_anchor", config["speculators_model_type"] == "dspark"):
        logits = logits[1:]
    if config.get("markov_rank"):
        previous = tokens[anchor : anchor + len(logits)]
        logits += weights["markov_head.markov_w1"][previous] @ weights["markov_head.markov_w2"].T
    return logits


def trainers_side(model, spec, weights, sequences, anchors, temperature=1.0):
    device = model.blueprint.device
    batch, hidden = run_policy(model, sequences, spec.taps)
    is_scored = torch.ones_like(batch.tokens, dtype=torch.bool)
    anchors = torch.tensor(anchors, device=device)
    lesson = Lesson(batch.tokens, batch.positions, batch.tapped(spec.taps), hidden, is_scored, anchors)
    views = {name: view.requires_grad_() for name, view in by_name(spec, weights.values.to(device)).items()}
    teacher = Teacher(model.embedding.word_embeddings.weight.detach(), model.shared_or_own_head().detach(), temperature)
    network = BlockNetwork(spec, model.blueprint.backend.fastest, 512, views)
    return BlockLoss(network, weights.tokens.to(device), teacher), lesson


@EVERY_KIND
def test_the_trainers_blocks_equal_plain_attention(model, config, tmp_path):
    spec, weights = read_back(tmp_path, config, model)
    loss, lesson = trainers_side(model, spec, weights, [TEXT[50:80], TEXT[:60]], anchors=[30 + 41, 3, 30 + 9])
    for hidden, (tokens, anchor) in zip(
        loss.hidden_states(lesson), [(TEXT, 41), (TEXT[50:], 3), (TEXT, 9)], strict=True
    ):
        previous = torch.tensor(tokens[anchor : anchor + len(hidden)], device=hidden.device)
        logits = loss.network.after(previous, loss.network.logits(hidden, loss.teacher.head))
        assert_near(logits, plain_logits(config, model, tokens, anchor), ROUNDING)


@pytest.mark.parametrize("config", [DFLASH, DSPARK], ids=["dflash", "dspark"])
def test_the_loss_compares_each_draft_with_the_policy_until_the_reply_ends(model, config, tmp_path):
    spec, weights = read_back(tmp_path, config, model)
    loss, lesson = trainers_side(model, spec, weights, [TEXT[:30], TEXT[:20]], [27, 30 + 10], temperature=0.5)
    lesson.is_scored[30 + 12] = False  # as before a tool's answer
    log_p = (model.logits(lesson.hidden).detach().cpu().double() / 0.5).log_softmax(1)[:, weights.tokens]
    expected = 0
    for anchor, drafts in ((27, 3), (10, 2)):
        log_q = (plain_logits(config, model, TEXT, anchor)[:drafts] / 0.5).log_softmax(1)
        p = log_p[anchor : anchor + drafts].exp()
        each = 0.75 * (1 - p.minimum(log_q.exp()).sum(1)) + 0.25 * (p * (p.log() - log_q)).sum(1)
        expected += (each * 0.75 ** torch.arange(drafts)).sum().item()
    total, weight = loss.backward(lesson).tolist()
    assert (total, weight) == (pytest.approx(expected, rel=ROUNDING), pytest.approx(2 + 2 * 0.75 + 0.75**2))
    assert all(view.grad.any() for view in loss.network.weights.values())


@EVERY_KIND
@pytest.mark.parametrize("anchor", [PAGE + 20, 18], ids=["window_begins_a_page", "window_holds_all"])
def test_the_sampler_draws_from_the_same_logits_with_the_policys_noise(world, model, config, anchor, tmp_path):
    spec, weights = read_back(tmp_path, config, model)
    sampler = sampler_for(world, model, drafter=loaded(spec, weights))
    drafter, count, seen = sampler.drafter, spec.most_drafts, []
    propose = drafter.propose

    def watched(anchors, count, states):
        seen.append((drafter.logits(anchors, count, states)[:, 0], propose(anchors, count, states)))
        return seen[-1][1]

    drafter.propose = watched
    [completion] = generated(
        drafting_in_turn(sampler, [count], False), [Request(TEXT[:anchor], [7], 2, SamplingParams(0.6))]
    )
    logits, [drafts] = seen[0]
    tokens = completion.tokens[: anchor + 1] + drafts.tolist()
    on_device = partial(torch.tensor, device=world.device)
    logits = drafter.network().after(on_device(tokens[anchor:-1]), logits)
    assert_near(logits, plain_logits(config, model, tokens, anchor), ROUNDING)
    whole = logits.new_full((count, 67), -torch.inf)
    whole[:, weights.tokens] = logits
    positions = on_device(range(anchor, anchor + count), dtype=torch.int32)
    draws = model.blueprint.backend.sample(whole, on_device([0.6] * count), on_device([7] * count), positions)
    assert draws.tolist() == drafts.tolist()


@pytest.mark.parametrize(
    ("config", "pages", "runs_ahead"), [(DFLASH, 3, True), (DSPARK, 16, False), (NARROW_DSPARK, 4, True)]
)
def test_no_token_changes_with_prefix_hits_preemption_or_nan_in_the_cache(
    world, model, config, pages, runs_ahead, tmp_path
):
    requests = [Request(TEXT[:58], [1, 2, 3], 14), Request(TEXT[:3], [4], 9, stop_tokens=frozenset(range(9)))]
    requests += [Request(TEXT[:120], [5], 12, SamplingParams(0.0))]
    expected = generated(sampler_for(world, model), requests)
    sampler = sampler_for(world, model, cache_tokens=pages * PAGE, drafter=loaded(*read_back(tmp_path, config, model)))
    for state in sampler._executor.states.drafter:
        state.fill_(torch.nan)
    assert_same(generated(drafting_in_turn(sampler, [5, 0, 2], runs_ahead), requests), expected)
    assert sampler.scheduler.cache.pages.unused == pages


@pytest.mark.long
def test_a_drafter_from_nothing_learns_to_save_passes(world):
    model = random_model(world, GRANITE)
    spec = describe_drafter(new_drafter_config(model.blueprint.spec, None, 0, drafts=3), model.blueprint.spec)
    start = StoredDrafter(DrafterWeights.random(spec, seed=0), {})
    trainer = DrafterTrainer(spec, start, model, world, Speculation(updates=20, anchors=24), seed=0)
    sampler = drafting_in_turn(sampler_for(world, model, drafter=loaded(spec, start.weights), releasable=True), [3])

    def responses(first_seed):
        sampler.release()
        update_sampler(sampler, model, 0)
        update_drafter(sampler, trainer.weights)
        sampling = SamplingParams(0.1)
        return generated(sampler, [Request(TEXT[n : n + 4], [first_seed + n], 24, sampling) for n in range(12)])

    before = responses(0)
    samples = [Sample(np.array(each.tokens), np.arange(4, len(each.tokens))) for each in responses(100)]
    runner = MicroBatchRunner(world, 512, temperature=0.1, drafter=trainer)
    losses = [runner.backward(model, samples, lambda scores, _: (scores["logprobs"].sum(), {})) for _ in range(10)]
    after = responses(0)
    assert_same(after, before)
    assert losses[-1]["drafter_loss"] < losses[0]["drafter_loss"] / 2
    assert sum(each.passes for each in after) < sum(each.passes for each in before) / 1.25


@EVERY_KIND
def test_files_are_written_as_they_were_read(config, tmp_path):
    spec = describe_drafter(config, describe(QWEN3))
    tensors = random_tensors(config)
    policys = {"embed_tokens.weight": torch.zeros(67, 128)}
    write_drafter(tmp_path, spec, read_drafter(write_folder(tmp_path / "given", config, tensors | policys), spec))
    written = load_file(tmp_path / "model.safetensors")
    assert written.keys() == tensors.keys()
    for name, tensor in written.items():
        assert_same_bits(tensor, tensors[name])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"speculators_model_type": "eagle3"}, "speculators_model_type is 'eagle3'; supported are dflash and dspark"),
        ({"markov_head_type": "rnn"}, "markov_head_type in its config.json: input should be 'vanilla'"),
        ({"mask_token_id": None}, "mask_token_id in its config.json"),
        ({"mask_token_id": 67}, "must lie within the 67 tokens"),
        ({"aux_hidden_state_layer_ids": [3]}, "layer 3, and the policy has 2"),
        ({"block_size": 1, "sample_from_anchor": False}, "nothing to draft"),
        ({"transformer_layer_config": LAYERS | {"hidden_size": 64}}, "hidden_size is 64, and the policy's is 128"),
        ({"transformer_layer_config": LAYERS | {"vocab_size": 99}}, "vocab_size is 99, and the policy's is 67"),
        ({"transformer_layer_config": LAYERS | {"attention_bias": True}}, "attention_bias is True"),
        ({"transformer_layer_config": LAYERS | {"model_type": "gemma3"}}, "model_type is 'gemma3'"),
    ],
)
def test_a_config_that_cannot_draft_for_the_policy_is_refused(change, cause):
    with pytest.raises(UserError, match=cause):
        describe_drafter(DSPARK | change, describe(QWEN3))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"d2t": torch.full((40,), 28)}, "distinct tokens of the policy"),
        ({"d2t": -torch.arange(40)}, "distinct tokens of the policy"),
        ({"norm.weight": torch.full((128,), torch.nan)}, "not finite"),
        ({"fc.weight": torch.zeros(128, 128)}, r"fc.weight is \[128, 128\] instead of \[128, 256\]"),
        ({"markov_head.gate_proj.weight": torch.zeros(1)}, "unexpected: markov_head.gate_proj.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, cause, tmp_path):
    write_folder(tmp_path, DFLASH, random_tensors(DFLASH) | change)
    with pytest.raises(UserError, match=cause):
        read_drafter(tmp_path, describe_drafter(DFLASH, describe(QWEN3)))


@pytest.mark.gpu
def test_five_layers_change_nothing_at_the_real_widths_past_8k_tokens_and_train_there(world, tmp_path):
    model = at_qwen3s_widths(world)
    widths = {"hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936, "num_hidden_layers": 5}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    windows = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 3, "sliding_window": 2048}
    layers = DFLASH["transformer_layer_config"] | widths | heads | windows
    config = DSPARK | {
        "transformer_layer_config": layers,
        "block_size": 8,
        "draft_vocab_size": 32000,
        "markov_rank": 256,
    }
    spec, weights = read_back(tmp_path, config, model)
    sampler_of = partial(sampler_for, world, model, max_batch=32, max_length=9216, cache_tokens=32768)
    requests = [Request(TEXT * 51, [1, 2], 200), *(Request(TEXT[:n], [n], 6 * n) for n in range(3, 33))]
    expected = generated(sampler_of(), requests)
    sampler = drafting_in_turn(sampler_of(drafter=loaded(spec, weights)), [3, 3, 7, 0, 1])
    assert_same(generated(sampler, requests), expected)

    trainer = DrafterTrainer(spec, StoredDrafter(weights, {}), model, world, Speculation(lr=2e-4), seed=0)
    runner = MicroBatchRunner(world, 17408, drafter=trainer)
    samples = [Sample(np.array(each.tokens), np.arange(8000, len(each.tokens))) for each in expected[:2]]
    losses = [runner.backward(model, samples, lambda scores, _: (scores["logprobs"].sum(), {})) for _ in range(5)]
    assert 0 < losses[-1]["drafter_loss"] < losses[0]["drafter_loss"]
