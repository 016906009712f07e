"""Whole jobs on the families that are not a stack of like MoE layers, and on a model's own tokenizer files."""

import json

import pytest
import torch
import transformers

from nvfp4_rl.data.chat import byte_tokenizer
from tests import forked
from tests.helpers import assert_same_bits
from tests.models import DEEPSEEK, DENSE, GLM, LLAMA, QWEN2, reference_model
from tests.processes import TINY, final_weights, records


def recipe_for(folder, config, extends=TINY):
    model = reference_model(config | {"vocab_size": 257})
    model.save_pretrained(folder / "model")
    (folder / "recipe.yaml").write_text(f"extends: {extends}\nmodel: {{config: null, path: {folder}/model}}")
    return folder / "recipe.yaml", model


@pytest.mark.parametrize(
    ("config", "ep_size"), [(GLM, 1), (GLM, 2), (DEEPSEEK, 2)], ids=["glm", "glm-shared", "deepseek-shared"]
)
@pytest.mark.long
def test_it_trains_and_resumes_on_uneven_stages_and_its_routers_bias_stays(tmp_path, config, ep_size):
    recipe, model = recipe_for(tmp_path, config)
    settings = ["parallel.pipeline=2", "parallel.expert=2", "megatron.num_layers_in_first_pipeline_stage=1"]
    settings += ["pretrain.steps=2", "optimizer.weight_decay=0.1", "rollout.replay_routing=true"]
    settings += [f"rollout.expert_parallel={ep_size}"]
    for steps in (1, 2):
        forked.finish_ranks(forked.start_ranks(4, tmp_path / "run", *settings, f"steps={steps}", recipe=recipe))
    assert [(row["logprob_gap_max"], row["grad_norm"] > 0) for row in records(tmp_path / "run")] == [(0, True)] * 2
    weights = final_weights(tmp_path / "run")
    layers = model.model.layers
    assert_same_bits(weights["decoder.layers.2.mlp.router.expert_bias"], layers[2].mlp.gate.e_score_correction_bias)
    assert not torch.equal(weights["decoder.layers.0.mlp.linear_fc2.weight"], layers[0].mlp.down_proj.weight.bfloat16())


@pytest.mark.parametrize(("config", "expert"), [(LLAMA, 1), (GLM, 2), (QWEN2, 2)], ids=["dense", "glm", "qwen2"])
@pytest.mark.long
def test_the_self_check_passes_on_two_ranks(tmp_path, config, expert):
    recipe, _ = recipe_for(tmp_path, config, extends="self_check.yaml")
    settings = ["steps=2", "rollout.max_tokens=4", "launch.device=cpu", f"parallel.expert={expert}"]
    ranks = forked.finish_ranks(forked.start_ranks(2, tmp_path / "run", *settings, recipe=recipe))
    assert ranks[0].stdout.count("Self-check passed") == 5


@pytest.mark.parametrize("setting", ["parallel.expert=2", "rollout.expert_parallel=2", "rollout.replay_routing=true"])
def test_a_dense_model_refuses_what_is_for_experts(tmp_path, setting):
    recipe, _ = recipe_for(tmp_path, DENSE)
    result = forked.nvfp4_rl("plan", recipe, setting, "launch.processes=2", check=False)
    assert (result.returncode, "a dense model has no" in result.stdout) == (2, True)


@pytest.mark.parametrize("command", ["plan", "train", "eval"])
def test_no_command_takes_a_checkpoint_of_another_quantization_method(tmp_path, command):
    awq = "model.config.quantization_config.quant_method=awq"
    result = forked.nvfp4_rl(command, TINY, f"output_dir={tmp_path}/run", f"model.path={tmp_path}", awq, check=False)
    assert (result.returncode, "already quantized" in result.stdout) == (2, True)


def test_a_tokenizer_from_elsewhere_keeps_its_files_and_the_model_its_end_tokens(tmp_path):
    recipe, _ = recipe_for(tmp_path, DENSE)
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9], "top_k": 20}))
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    for file in (tmp_path / "tokenizer").glob("*.json"):  # so that no writer would give these bytes
        file.write_text(json.dumps(json.loads(file.read_text()), indent=7))
    forked.train(tmp_path / "run", "steps=1", f"model.tokenizer={tmp_path}/tokenizer", recipe=recipe)
    forked.nvfp4_rl("export", tmp_path / "run", tmp_path / "out", "--format", "bf16")
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation == {"eos_token_id": [7, 9, 256], "top_k": 20}
    for file in (tmp_path / "tokenizer").iterdir():
        assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes()


def test_kimis_own_code_is_never_run_and_its_export_needs_none(tmp_path):
    recipe, _ = recipe_for(tmp_path, DEEPSEEK)
    config = json.loads((tmp_path / "model/config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Config"}, "initializer_range": None}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    own_tokenizer = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(own_tokenizer))
    refused = forked.train(tmp_path / "run", "model.tokenizer=null", recipe=recipe, check=False)
    assert (refused.returncode, "name a folder with a tokenizer.json" in refused.stdout) == (2, True), refused.stdout

    forked.train(tmp_path / "run", "steps=1", recipe=recipe)
    forked.nvfp4_rl("export", tmp_path / "run", tmp_path / "out", "--format", "bf16")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert isinstance(exported, transformers.DeepseekV3ForCausalLM)
