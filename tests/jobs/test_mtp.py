"""A model's head for multi-token prediction, on its way through runs, checkpoints and exports."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nvfp4_rl.checkpoint.carried import copy_carried, open_carried
from nvfp4_rl.commands.plan import plan
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.registry import describe
from nvfp4_rl.jobs.checks import check_recipe
from tests import forked
from tests.helpers import assert_same_bits
from tests.models import DEEPSEEK, GLM, reference_model, save_with_a_head
from tests.processes import ROOT, TINY, records

MTP = "rollout.speculation.method=mtp"
SMALL = {"vocab_size": 257, "num_hidden_layers": 2}
HEAD = "model.layers.2."


def recipe_in(folder):
    small = "steps: 1\nrollout: {max_tokens: 6}\nprecision: {overrides: []}"
    (folder / "recipe.yaml").write_text(f"extends: {TINY}\nmodel: {{config: null, path: {folder}/model}}\n{small}")
    return folder / "recipe.yaml"


def tensors_in(folder, prefix=""):
    files = map(load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items() if name.startswith(prefix)}


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys() and expected
    for name in expected:
        assert_same_bits(actual[name], expected[name])


def exported(run, layout):
    target = run.with_name(f"{run.name}-{layout}")
    forked.nvfp4_rl("export", run, target, "--format", layout)
    return target


def test_exports_keep_the_head_of_a_run_that_never_used_it(tmp_path):
    save_with_a_head(GLM | SMALL, tmp_path / "model")
    original = tensors_in(tmp_path / "model")
    forked.train(tmp_path / "run", "optimizer.lr=0", recipe=recipe_in(tmp_path))
    shutil.rmtree(tmp_path / "model")
    whole, packed = (exported(tmp_path / "run", layout) for layout in ("bf16", "modelopt"))
    assert_same_tensors(tensors_in(whole), original)
    head = tensors_in(packed, HEAD)
    assert_same_tensors(head, tensors_in(whole, HEAD))
    assert not any(entry.is_dir() for entry in packed.iterdir())

    config = json.loads((packed / "config.json").read_text())
    assert (config["num_nextn_predict_layers"], config["num_mtp_layers"]) == (1, 1)
    ignored = config["quantization_config"]["ignore"]
    matrices = {name.removesuffix(".weight") for name, tensor in head.items() if tensor.dim() == 2}
    unlisted = {name.partition(".experts.")[0] for name in matrices.difference(ignored)}
    assert unlisted == {f"{HEAD}embed_tokens", f"{HEAD}mlp"} and f"{HEAD}mlp.experts.*" in ignored


@pytest.mark.long
def test_it_drafts_in_runs_that_are_fresh_resumed_overlapped_or_begun_from_others_and_in_eval(tmp_path):
    save_with_a_head(DEEPSEEK | SMALL, tmp_path / "model")
    recipe, head = recipe_in(tmp_path), tensors_in(tmp_path / "model", HEAD)
    run = tmp_path / "run"
    forked.train(run, MTP, "pretrain.steps=1", recipe=recipe)
    (tmp_path / "model/model.safetensors").unlink()
    forked.train(run, MTP, "pretrain.steps=1", "steps=2", recipe=recipe)
    assert [row["logprob_gap_max"] for row in records(run)] == [0, 0]
    copies = list(run.rglob("carried/*.safetensors"))
    assert len(copies) == 4 and len({file.stat().st_ino for file in copies}) == 1

    packed = exported(run, "compressed-tensors")
    forked.nvfp4_rl("eval", recipe, MTP, f"model.path={packed}", f"output_dir={tmp_path}/check")

    adapter = tmp_path / "adapter"
    settings = [MTP, f"model.path={run}", "lora.rank=4", "rollout.max_staleness=1", "rollout.sampler_ranks=1"]
    forked.finish_ranks(forked.start_ranks(2, adapter, *settings, recipe=recipe))
    assert not list(adapter.rglob("carried"))
    assert_same_tensors(tensors_in(exported(adapter, "bf16"), HEAD), head)

    copies[0].write_bytes(copies[0].read_bytes()[:-1] + b"!")
    damaged = forked.train(run, "pretrain.steps=1", "steps=3", recipe=recipe)
    assert "is damaged, so later checkpoints" in damaged.stdout
    assert not (run / "checkpoints/step_00000003/weights/carried").exists()


@pytest.mark.long
def test_a_rehearsals_head_is_random(tmp_path):
    save_with_a_head(GLM | SMALL, tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    forked.nvfp4_rl("rehearse", recipe_in(tmp_path), MTP)


def test_a_head_in_block_fp8_is_decoded_and_further_layers_stay(tmp_path):
    save_with_a_head(DEEPSEEK | SMALL, tmp_path)
    stored = tensors_in(tmp_path)
    name = f"{HEAD}mlp.experts.0.up_proj.weight"
    codes = stored[name].to(torch.float8_e4m3fn)
    further = {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}
    encoded = {name: codes, f"{name}_scale_inv": torch.full((1, 1), 2.0)}
    expected = tensors_in(tmp_path, HEAD) | further | {name: codes.bfloat16() * 2}
    save_file(stored | further | encoded, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": [128, 128]}}))
    spec = describe(DEEPSEEK | SMALL)
    (tmp_path / "run").mkdir()
    assert_same_tensors(tensors_in(copy_carried(tmp_path, spec, tmp_path / "run")), expected)
    with open_carried(tmp_path, spec) as head:
        assert head.head_layers == 2


def test_a_model_without_a_whole_head_is_refused_before_its_job_starts(tmp_path):
    def check(*settings):
        check_recipe(load_recipe(recipe_in(tmp_path), [MTP, f"output_dir={tmp_path}/run", *settings]))

    with pytest.raises(UserError, match=r"rollout\.speculation\.method.*qwen3_moe has none"):
        check_recipe(load_recipe(TINY, [MTP]))
    reference_model(GLM | SMALL).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="has no head for multi-token prediction"):
        check()
    save_with_a_head(GLM | SMALL, tmp_path / "model")
    check()
    with pytest.raises(UserError, match="num_nextn_predict_layers is 0"):
        check("model.config.num_nextn_predict_layers=0")
    stored = tensors_in(tmp_path / "model")
    del stored[f"{HEAD}hnorm.weight"]
    save_file(stored, tmp_path / "model/model.safetensors")
    with pytest.raises(UserError, match=f"1 missing: {HEAD}hnorm"):
        check()


def test_plan_counts_deepseeks_head():
    recipe = load_recipe(ROOT / "recipes/deepseek_v3_nvfp4_rl.yaml", [MTP])
    sampler = plan(recipe, check_recipe(recipe))["memory_gib"]["sampler"]
    experts = 256 // 8 * 3 * 2048 * 7168 * (0.5 + 1 / 16)
    in_bf16 = 2 * (187e6 + 3 * 2048 * 7168 + 2 * 7168**2)  # attention, the shared expert and the projection
    cache = sampler["cache"] / 61 * (1 + 7168 / PAGE / 576)
    assert sampler["mtp"] == pytest.approx((experts + in_bf16) / 2**30 + cache, rel=0.01)
