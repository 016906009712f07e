"""Drafts from a model's own head for multi-token prediction."""

from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from nvfp4_rl.checkpoint.carried import open_carried
from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.drafters.mtp import Mtp
from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import PackedProjection
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.engine.drafting import assert_same, drafting_in_turn, generated, mtp
from tests.helpers import assert_near
from tests.models import (
    DEEPSEEK,
    GLM,
    QWEN3_NEXT,
    blueprint_for,
    random_model,
    sampler_for,
    save_with_a_head,
    save_with_qwens_head,
)

TEXT = [(7 * place * place + 3) % 67 for place in range(70)]
FAMILIES = {"glm": GLM | {"num_hidden_layers": 2}, "deepseek": DEEPSEEK | {"num_hidden_layers": 2}}
QWENS_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


@pytest.fixture(params=FAMILIES)
def config(request):
    return FAMILIES[request.param]


def stored_head(folder, policy):
    with open_carried(folder, policy.blueprint.spec) as head:
        return Mtp(policy, 4096, head.fill)


def logits_by_transformers(longer, stored, tokens, drafts):
    """Return those that each draft after `tokens` is drawn from. `longer` has the head's layer as its last."""

    def through(layers, embedded):
        body = longer.model
        positions = torch.arange(len(embedded))[None]
        x, mask = embedded[None], torch.full((len(embedded),) * 2, -torch.inf).triu(1)[None, None]
        for layer in layers:
            its_mask = None if hasattr(layer, "linear_attn") else mask
            x = layer(x, attention_mask=its_mask, position_embeddings=body.rotary_emb(x, positions))
        return x[0]

    is_qwens = "mtp.fc.weight" in stored

    def own(name):
        return stored[f"mtp.{QWENS_NAMES[name]}.weight" if is_qwens else f"model.layers.2.{name}.weight"].float()

    def norm(name, x):
        weight = own(name) + is_qwens
        return torch.nn.functional.rms_norm(x, weight.shape, weight, longer.config.rms_norm_eps)

    *own_layers, heads_layer = longer.model.layers
    embedded = longer.model.embed_tokens(torch.tensor(tokens + drafts))
    hidden = longer.model.norm(through(own_layers, embedded[: len(tokens) - 1]))
    for _ in drafts:
        joined = torch.cat([norm("enorm", embedded[1 : len(hidden) + 1]), norm("hnorm", hidden)], 1)
        outputs = through([heads_layer], joined @ own("eh_proj").T)
        hidden = torch.cat([hidden, norm("shared_head.norm", outputs[-1:])])
    return longer.lm_head(hidden[-len(drafts) :])


@pytest.mark.parametrize("config", [*FAMILIES.values(), QWEN3_NEXT], ids=[*FAMILIES, "qwen3-next"])
@torch.no_grad()
def test_its_logits_equal_those_from_transformers_layers(world, tmp_path, config):
    """Over a page's end, and after rejected drafts."""
    save = save_with_qwens_head if config is QWEN3_NEXT else save_with_a_head
    if world.device.type == "cuda":  # in BF16, a near tie would choose other experts than the reference does
        experts = config.get("n_routed_experts") or config["num_experts"]
        config = config | {"num_experts_per_tok": experts, "n_group": 1, "topk_group": 1}
    longer = save(config, tmp_path)
    dtype, tolerance = (torch.float32, 1e-5) if world.device.type == "cpu" else (torch.bfloat16, 0.05)
    model = LanguageModel(blueprint_for(world, config, BF16, dtype=dtype), world.pg_collection)
    load_huggingface(model, tmp_path)
    sampler = drafting_in_turn(sampler_for(world, model, drafter=partial(stored_head, tmp_path)), [3], runs_ahead=False)
    sampler._executor._graph_pool = None  # a replay would not call these
    drafter, logits, proposals = sampler.drafter, [], []
    propose = drafter.propose
    drafter._logits = lambda output: logits.append(model.logits(output)) or logits[-1]
    drafter.propose = lambda anchors, *rest: (
        proposals.append((int(anchors.positions), propose(anchors, *rest))) or proposals[-1][1]
    )
    (completion,) = generated(sampler, [Request(TEXT[:61], [1], 10)])

    stored = load_file(tmp_path / "model.safetensors")
    expected = [
        logits_by_transformers(longer, stored, completion.tokens[: position + 1], drafts[0].tolist())
        for position, drafts in proposals
    ]
    assert proposals[0][0] < PAGE < proposals[-1][0]
    assert_near(torch.cat(logits), torch.cat(expected), tolerance)


@pytest.mark.parametrize(("pages", "runs_ahead"), [(3, False), (16, True)], ids=["preempted", "ahead"])
def test_it_changes_no_token_whatever_its_memory_held(world, config, pages, runs_ahead):
    requests = [
        Request(TEXT[:58], [1, 2], 12),
        Request(TEXT[:3], [3], 6, stop_tokens=frozenset(range(9))),
        Request(TEXT, [5], 3, SamplingParams(0.8, top_k=5)),
    ]
    sampler_of = partial(sampler_for, world, random_model(world, config), step_tokens=50, record_routes=True)
    sampler = drafting_in_turn(sampler_of(cache_tokens=pages * PAGE, drafter=mtp), [3, 0, 1], runs_ahead)
    for tensor in (sampler.drafter.outputs, *sampler._executor.states.drafter):
        tensor.fill_(torch.nan)
    assert_same(generated(sampler, requests), generated(sampler_of(), requests))
    assert bool(sampler.scheduler.preemptions) == (pages == 3)


def test_its_routed_experts_take_the_policys_format_and_no_override(world):
    def packed(precision):
        head = sampler_for(world, random_model(world, FAMILIES["glm"], precision), drafter=mtp).drafter.head
        return [name for name, module in head.named_modules() if isinstance(module, PackedProjection)]

    last_in_bf16 = Precision(overrides=[{"layers": 1, "format": "bf16"}])
    assert packed(last_in_bf16) == ["layer.mlp.experts.linear_fc1", "layer.mlp.experts.linear_fc2"]
    assert packed(BF16) == []


def forgetful_model(world, config):
    """Its layers add nothing, so that its next token depends only on the last one, and on the noise."""
    model = random_model(world, config | {"rms_norm_eps": 1e-6}, Precision())
    for weight, module in model.named_weights():
        if "linear_proj" in weight.name or "linear_fc2" in weight.name:
            module.weight.data.zero_()
    model.refresh()
    return model


def right_head(policy):
    """For a forgetful model. It passes on the embedding, through an attention that is added as 0."""

    def fill(target, weight, experts):
        if weight.name == "eh_proj.weight":
            target.copy_(torch.eye(*weight.shape))
        elif "linear_proj" in weight.name or "linear_fc2" in weight.name:
            target.zero_()
        else:
            target.fill_(1.0 if len(weight.shape) == 1 else 0.01)

    return Mtp(policy, 4096, fill)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_head_that_is_right_has_its_drafts_accepted_also_after_a_release(world, config, runs_ahead):
    model = forgetful_model(world, config)
    with closing(sampler_for(world, model, releasable=True, drafter=right_head)) as sampler:
        drafting_in_turn(sampler, [4], runs_ahead)
        for _ in range(2):
            first, twin = generated(sampler, [Request(TEXT[:53], [1, 2], 26, SamplingParams(1.3))])
            assert len(set(first.tokens[53:])) > 10
            # The twin copies the prompt, so its first pass has no output to draft from. One near tie may be lost.
            assert first.passes <= 1 + 25 // 5 + 1 and twin.passes <= 1 + 25 // 5 + 1

            for tensor in (
                *sampler.drafter.parameters(),
                *sampler.drafter.buffers(),
                *sampler._executor.states.drafter,
            ):
                tensor.data.view(torch.uint8).fill_(255)  # NaN. A CPU would lose nothing by itself
            sampler.release()
            sampler.version = None
            update_sampler(sampler, model, 0)
