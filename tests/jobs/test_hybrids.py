"""Whole jobs on Qwen3.5 and gpt-oss, from checkpoints in their published forms."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.jobs.memory import estimate_memory
from nvfp4_rl.jobs.planning import model_spec
from tests import forked
from tests.checkpoint.test_export import printed_check, responses_of
from tests.checkpoint.test_huggingface import save_as_mxfp4
from tests.jobs.test_mtp import MTP, assert_same_tensors, exported, recipe_in, tensors_in
from tests.models import GPT_OSS, QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, multimodal, reference_model, save_with_qwens_head
from tests.processes import records

BYTES = {"vocab_size": 257}


def save(config, folder):
    if config["model_type"] != "gpt_oss":
        return save_with_qwens_head(config, folder)
    return reference_model(config).bfloat16().save_pretrained(folder)


@pytest.mark.parametrize(
    "config",
    [
        multimodal(QWEN3_5_MOE | BYTES),
        GPT_OSS | BYTES,
        pytest.param(multimodal(QWEN3_5 | BYTES | {"tie_word_embeddings": True}), marks=pytest.mark.long),
        pytest.param(QWEN3_NEXT | BYTES, marks=pytest.mark.long),
    ],
    ids=lambda config: config["model_type"],
)
@pytest.mark.long
def test_exports_give_back_every_tensor_and_the_policy(tmp_path, config):
    save(config, tmp_path / "model")
    original, recipe = tensors_in(tmp_path / "model"), recipe_in(tmp_path)
    forked.train(tmp_path / "run", "optimizer.lr=0", recipe=recipe)
    assert records(tmp_path / "run")[0]["logprob_gap_max"] == 0
    own = responses_of("eval", recipe, f"output_dir={tmp_path}/run")
    shutil.rmtree(tmp_path / "model")

    whole = exported(tmp_path / "run", "bf16")
    assert_same_tensors(tensors_in(whole), original)
    [architecture] = json.loads((whole / "config.json").read_text())["architectures"]
    _, loading = getattr(transformers, architecture).from_pretrained(whole, output_loading_info=True)
    assert not loading["missing_keys"]

    output = forked.nvfp4_rl("export", tmp_path / "run", tmp_path / "packed", "--format", "modelopt").stdout
    assert responses_of(*printed_check(output)) == own
    ignored = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]["ignore"]
    for name, tensor in tensors_in(tmp_path / "packed").items():
        if tensor.ndim == 2 and "embed_tokens" not in name and "scale" not in name:
            assert (tensor.dtype == torch.bfloat16) == (name.removesuffix(".weight") in ignored or "mtp" in name), name


@pytest.mark.long
@pytest.mark.parametrize("config", [multimodal(QWEN3_5_MOE | BYTES), GPT_OSS | BYTES], ids=["qwen3.5", "gpt-oss"])
def test_it_trains_drafts_and_resumes_on_stages_that_share_experts(tmp_path, config):
    save(config, tmp_path / "model")
    settings = ["parallel.pipeline=2", "parallel.expert=2", "rollout.expert_parallel=2", "pretrain.steps=1"]
    settings += [
        "megatron.num_layers_in_first_pipeline_stage=1",
        MTP if "text_config" in config else "trainer.recompute=true",
    ]
    for steps in (1, 2):
        ranks = forked.start_ranks(4, tmp_path / "run", *settings, f"steps={steps}", recipe=recipe_in(tmp_path))
        forked.finish_ranks(ranks)
    assert [(row["logprob_gap_max"], row["grad_norm"] > 0) for row in records(tmp_path / "run")] == [(0, True)] * 2
    before, after = tensors_in(tmp_path / "model"), tensors_in(exported(tmp_path / "run", "bf16"))
    assert before.keys() == after.keys()
    for name in before:
        torch.testing.assert_close(after[name], before[name], atol=0.02, rtol=0)
        is_carried_or_fixed = any(part in name for part in ("mtp.", "visual", "A_log"))
        assert torch.equal(before[name], after[name]) == is_carried_or_fixed or before[name].ndim == 1, name


@pytest.mark.long
@pytest.mark.parametrize("config", [multimodal(QWEN3_5_MOE | BYTES), GPT_OSS | BYTES], ids=["qwen3.5", "mxfp4"])
def test_an_adapter_trains_with_a_drafter_and_merges_into_its_base(tmp_path, config):
    save(config, tmp_path / "model")
    names = tensors_in(tmp_path / "model").keys()
    if config["model_type"] == "gpt_oss":
        save_as_mxfp4(tmp_path / "model")
    settings = ["lora.rank=4", "steps=2", "rollout.speculation.method=drafter"]
    forked.train(tmp_path / "run", *settings, recipe=recipe_in(tmp_path))
    assert [(row["logprob_gap_max"], row["grad_norm"] > 0) for row in records(tmp_path / "run")] == [(0, True)] * 2
    whole = exported(tmp_path / "run", "bf16")
    assert tensors_in(whole).keys() == names
    assert "quantization_config" not in json.loads((whole / "config.json").read_text())


def test_a_tensor_that_nothing_uses_is_named(tmp_path):
    save(multimodal(QWEN3_5 | BYTES), tmp_path / "model")
    more = {"model.language_model.layers.0.linear_attn.conv1d.bias": torch.zeros(256)}
    save_file(tensors_in(tmp_path / "model") | more, tmp_path / "model/model.safetensors")
    result = forked.train(tmp_path / "run", recipe=recipe_in(tmp_path), check=False)
    assert (result.returncode, f"1 unexpected: {min(more)}" in result.stdout) == (2, True)


def test_a_multimodal_configs_keys_may_be_typed_with_or_without_their_section():
    def spec(*settings):
        return model_spec(load_recipe(SHIPPED / "qwen3_5_moe_nvfp4_rl_1gpu.yaml", settings))

    short = spec("model.config.num_hidden_layers=4")
    assert short == spec("model.config.text_config.num_hidden_layers=4")
    assert (len(short.layers), short.hidden_size, short.ffn.experts, short.rope.theta) == (4, 2048, 256, 1e7)


def test_plan_counts_the_states_of_qwen3_5_and_the_windows_of_gpt_oss():
    def cache(name):
        sizes = ["rollout.cache_tokens=640000", "rollout.cache_sequences=10", "rollout.speculation.method=none"]
        recipe = load_recipe(SHIPPED / f"{name}_nvfp4_rl_1gpu.yaml", sizes)
        return estimate_memory(recipe, model_spec(recipe)).sampler["cache"]

    # 20 KiB for a token. For a sequence 60 MiB, and six tokens' inputs to each of 30 layers.
    assert cache("qwen3_5_moe") == 640_000 * 20 * 1024 + 10 * (60 * 2**20 + 6 * 30 * 2 * (8192 + 64))
    # Twelve layers keep everything. The others have four pages for each sequence, and a step's 8,192 tokens.
    assert cache("gpt_oss") == (640_000 + 10 * 4 * 64 + 8192) * 12 * 2048


@pytest.mark.long
def test_context_ranks_share_a_recurrent_layers_heads_without_a_gap(tmp_path):
    save(multimodal(QWEN3_5_MOE | BYTES), tmp_path / "model")
    recipe = recipe_in(tmp_path)
    forked.finish_ranks(
        forked.start_ranks(2, tmp_path / "run", "parallel.context=2", "rollout.audit=true", recipe=recipe)
    )
    assert records(tmp_path / "run")[0]["logprob_gap_max"] == 0
    refusal = forked.nvfp4_rl("plan", recipe, "launch.processes=4", "parallel.context=4", check=False).stdout
    assert "must divide the model's linear_num_key_heads" in refusal
