"""Runs with `lora.rank`, in real processes."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nvfp4_rl import quantize
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.assembly import Assembly
from nvfp4_rl.jobs.checks import check_recipe
from nvfp4_rl.jobs.memory import estimate_disk, estimate_memory
from nvfp4_rl.jobs.resuming import resumable
from nvfp4_rl.model.projection import QuantizedProjection
from nvfp4_rl.quant import formats
from tests import forked
from tests.checkpoint.test_export import printed_check, responses_of, tensors_in
from tests.helpers import assert_same_bits
from tests.jobs.test_resume import assert_same_run
from tests.models import GLM, GRANITE, LLAMA, MIXTRAL, QWEN2, QWEN3, random_tokens, reference_model
from tests.processes import TINY, final_weights, records, train

pytestmark = pytest.mark.long

LORA = ["lora.rank=8", "lora.alpha=16", "optimizer.lr=1e-2"]
PPO_WITH_KL = [*LORA, "algorithm.name=ppo", "algorithm.kl=0.1", "pretrain.steps=2", "eval.every=2"]
FIRST_EXPERTS = "decoder.layers.0.mlp.experts.linear_fc1.weight"


def trained_on(folder, config, *settings):
    reference_model(config | {"vocab_size": 257}).bfloat16().save_pretrained(folder / "base")
    (folder / "recipe.yaml").write_text(f"extends: {TINY}\nmodel: {{path: {folder}/base, config: null}}\nsteps: 2")
    forked.train(folder / "run", *LORA, *settings, recipe=folder / "recipe.yaml")
    return folder


def export(folder, layout, *options, check=True):
    return forked.nvfp4_rl("export", folder / "run", folder / layout, "--format", layout, *options, check=check).stdout


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = trained_on(tmp_path_factory.mktemp("qwen3"), QWEN3)
    export(folder, "bf16")
    return folder


def test_ppo_with_a_kl_term_resumes_bit_for_bit_and_exports(tmp_path):
    forked.train(tmp_path / "run", *PPO_WITH_KL, "steps=2")
    forked.train(tmp_path / "run", *PPO_WITH_KL)
    output = forked.train(tmp_path / "unbroken", *PPO_WITH_KL).stdout
    assert "an adapter of 38,912 trained" in output
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    rows = records(tmp_path / "run")
    assert [row["logprob_gap_max"] for row in rows] == [0] * 4
    assert rows[0]["kl"] == 0 < rows[2]["kl"]
    assert all(name.endswith(("lora_a", "lora_b")) for name in final_weights(tmp_path / "run"))
    export(tmp_path, "bf16")
    adapted = responses_of("eval", TINY, f"output_dir={tmp_path}/run", *PPO_WITH_KL)
    assert adapted == responses_of("eval", TINY, f"output_dir={tmp_path}/merged", f"model.path={tmp_path}/bf16")
    assert adapted != responses_of(
        "eval", TINY, f"output_dir={tmp_path}/base", f"model.path={tmp_path}/run/pretrained", *LORA
    )
    shutil.rmtree(tmp_path / "run/pretrained")
    result = forked.nvfp4_rl("eval", TINY, f"output_dir={tmp_path}/run", *PPO_WITH_KL, check=False)
    assert "run/pretrained, which is gone" in result.stdout


def test_an_adapter_goes_on_under_other_layouts(tmp_path):
    settings = [*LORA, "checkpoint.reset_optimizer=true", "algorithm.kl=0.1"]
    forked.finish_ranks(forked.start_ranks(2, tmp_path, *settings, "parallel.expert=2", "steps=2"))
    before = final_weights(tmp_path)
    settings.remove("optimizer.lr=1e-2")
    forked.finish_ranks(forked.start_ranks(2, tmp_path, *settings, "parallel.pipeline=2", "steps=3", "optimizer.lr=0"))
    for name, factor in final_weights(tmp_path).items():
        assert factor.flatten(1).any(1).all()
        assert_same_bits(factor, before[name])
    assert [row["logprob_gap_max"] for row in records(tmp_path)] == [0, 0, 0]


@pytest.mark.parametrize("layer", [0, 1])
def test_a_pipeline_stage_with_nothing_to_train_saves_and_resumes(tmp_path, layer):
    settings = [*LORA, "parallel.pipeline=2", f"model.freeze=[{{layers: {layer}}}]", "eval.every=1"]
    for folder, steps in [("resumed", 1), ("resumed", 2), ("unbroken", 2)]:
        forked.finish_ranks(forked.start_ranks(2, tmp_path / folder, *settings, f"steps={steps}"))
    expected = final_weights(tmp_path / "unbroken")
    assert len(expected) == 8 and all(factor.any() for factor in expected.values())
    for name, factor in final_weights(tmp_path / "resumed").items():
        assert_same_bits(factor, expected[name])


def test_with_overlap_the_samplers_get_the_merged_weights(tmp_path):
    forked.finish_ranks(
        forked.start_ranks(2, tmp_path, *LORA, "rollout.max_staleness=1", "rollout.audit=true", "steps=8")
    )
    rows = records(tmp_path)
    assert {row["logprob_gap_max"] for row in rows if row["logprob_gap_tokens"]} == {0}
    assert any(row["staleness_mean"] < row["step"] - 1 for row in rows)


@pytest.mark.gpu
def test_on_a_gpu_it_trains_and_resumes(tmp_path):
    settings = [*LORA, "launch.device=cuda", "algorithm.kl=0.1", "rollout.release_memory=true"]
    train(tmp_path, *settings, "steps=2")
    train(tmp_path, *settings)
    rows = records(tmp_path)
    assert [row["logprob_gap_max"] for row in rows] == [0] * 4
    assert rows[0]["kl"] == 0 < rows[2]["kl"]


def test_the_exports_are_the_merged_weights_and_their_quantization(qwen3):
    factors, base, merged = final_weights(qwen3 / "run"), tensors_in(qwen3 / "base"), tensors_in(qwen3 / "bf16")
    names = [f"model.layers.0.mlp.experts.2.{part}_proj." for part in ("gate", "up")]
    update = 2 * factors[f"{FIRST_EXPERTS}.lora_b"][2].double() @ factors[f"{FIRST_EXPERTS}.lora_a"][0].double()
    expected = (torch.cat([base[f"{name}weight"] for name in names]) + update).float().bfloat16()
    assert_same_bits(torch.cat([merged[f"{name}weight"] for name in names]), expected)
    changed = {name.split(".")[-2] for name, tensor in merged.items() if not torch.equal(tensor, base[name])}
    assert changed == {f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")}
    q = quantize(expected, scale="tensor", four_over_six="mse", bound=256)
    for layout, codes in [("modelopt", "weight"), ("compressed-tensors", "weight_packed")]:
        export(qwen3, layout)
        tensors = tensors_in(qwen3 / layout)
        assert_same_bits(torch.cat([tensors[name + codes] for name in names]), q.codes)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (QWEN3, []),
        (QWEN2, ["lora.share_factors=false"]),
        (MIXTRAL, ["model.freeze=[{layers: 0}]"]),
        (LLAMA, []),
        (GLM, []),
    ],
    ids=["qwen3", "qwen2", "mixtral", "llama", "glm"],
)
def test_peft_loads_the_adapter_and_computes_the_bf16_exports_logits(tmp_path, config, settings):
    peft = pytest.importorskip("peft")
    trained_on(tmp_path, config, *settings)
    export(tmp_path, "bf16")
    export(tmp_path, "peft")
    base, merged = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / n).float() for n in ("base", "bf16"))
    tokens = torch.tensor([random_tokens(40)])
    before, expected = base(tokens).logits[0], merged(tokens).logits[0]
    actual = peft.PeftModel.from_pretrained(base, tmp_path / "peft")(tokens).logits[0]
    # By token, since rounding may flip a router's choice.
    error, effect = (((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() for logits in (actual, before))
    assert error < min(0.01, effect / 10)


def test_another_base_is_refused_and_a_moved_one_can_be_named(tmp_path):
    folder = trained_on(tmp_path, GRANITE)
    assert "PEFT has no names for them" in export(folder, "peft", check=False)
    moved = shutil.copytree(folder / "base", folder / "moved")
    tensors = load_file(folder / "base/model.safetensors")
    tensors["model.layers.1.block_sparse_moe.input_linear.weight"][3, -1, -1] += 0.5
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "base/model.safetensors")
    arguments = (folder / "recipe.yaml", f"output_dir={folder}/run", *LORA, "steps=3")
    for command in ("train", "eval"):
        result = forked.nvfp4_rl(command, *arguments, check=False)
        assert result.returncode == 2
        assert "base has changed" in result.stdout and "model.layers.1.mlp.experts.gate_up_proj" in result.stdout
    assert "is not the base that" in export(folder, "bf16", check=False)
    shutil.rmtree(folder / "base")
    assert "Name its folder with --base" in export(folder, "bf16", check=False)
    assert not (folder / "bf16").exists()
    assert "Wrote step 2" in export(folder, "bf16", "--base", moved)


def test_a_peft_export_checks_its_base_and_names_a_moved_one(tmp_path):
    folder = trained_on(tmp_path, QWEN3, "model.freeze=['*down_proj']")
    moved = shutil.copytree(folder / "base", folder / "moved")
    reference_model(QWEN3 | {"vocab_size": 257}).save_pretrained(folder / "base")
    assert "is not the base that" in export(folder, "peft", check=False)
    reference_model(QWEN3 | {"vocab_size": 257, "rope_theta": 50}).config.save_pretrained(folder / "base")
    assert "its config has changed" in export(folder, "peft", check=False)
    assert not (folder / "peft").exists()
    export(folder, "peft", "--base", moved)
    assert json.loads((folder / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)
    assert "holds a PEFT adapter" in forked.train(folder / "next", f"model.path={folder}/peft", check=False).stdout


def test_the_printed_check_runs_as_it_is(qwen3, tmp_path):
    output = forked.nvfp4_rl("export", qwen3 / "run", "my export", "--format", "modelopt", cwd=tmp_path).stdout
    assert responses_of(*printed_check(output)) == responses_of("eval", qwen3 / "run/recipe.yaml")


def test_an_adapter_is_no_model_path(qwen3, tmp_path):
    result = forked.train(tmp_path, f"model.path={qwen3}/run/checkpoints/step_00000002/weights", check=False)
    assert "holds only an adapter. Merge it" in result.stdout


@pytest.mark.parametrize("setting", ["lora.rank=0", "lora.rank=16", "lora.alpha=8", "lora.share_factors=false"])
def test_a_run_keeps_its_adapters_settings(qwen3, setting):
    key = setting.partition("=")[0]
    arguments = [f"output_dir={qwen3}/run", *(each for each in LORA if not each.startswith(key)), "steps=3", setting]
    with pytest.raises(UserError, match=rf"{key}: changed from"):
        resumable(load_recipe(qwen3 / "recipe.yaml", arguments))
    assert "changed from" in forked.nvfp4_rl("eval", qwen3 / "recipe.yaml", *arguments, check=False).stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["precision.backward=original"], "an adapter needs 'dequantized'"),
        (["trainer.spec=transformer_engine", "rollout.exact=false"], "needs trainer.spec=nvfp4_rl"),
        (["model.config.moe_intermediate_size=4", "precision.experts=bf16"], "is more than 4, the rank of"),
        (["self_check=true"], "gradients of whole weights"),
        (["model.freeze=['*self_attn', '*experts']"], "lora.rank has nothing to train"),
    ],
)
def test_what_an_adapter_cannot_do_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        check_recipe(load_recipe(TINY, [*LORA, *settings]))


@pytest.mark.parametrize("share_factors", ["true", "false"])
def test_the_plan_counts_the_tensors_that_a_trainer_has(world, share_factors):
    recipe = load_recipe(TINY, [*LORA, f"lora.share_factors={share_factors}", "algorithm.kl=0.1"])
    spec = check_recipe(recipe)
    trainer = Assembly(recipe, spec, world).policy(weights=None, samplers=None).trainer
    tensors = [*trainer.model.parameters(), *trainer.model.buffers()]
    for _, module in trainer.model.named_weights():
        if isinstance(module, QuantizedProjection):
            tensors += formats.to_parts(module.quantized)
        elif getattr(module, "adapter", None):
            tensors.append(module.current())
    planned = estimate_memory(recipe, spec, on_gpu=world.device.type == "cuda")
    assert planned.trainer["weights"] + planned.base == pytest.approx(sum(t.nbytes for t in tensors), rel=1e-3)
    assert planned.trainer["gradients"] == trainer.gradient_bytes
    assert planned.trainer["optimizer"] == sum(tensor.nbytes for tensor in trainer.optimizer_tensors())
    assert estimate_disk(recipe, spec).checkpoint == planned.trainer["optimizer"] * 14 / 12
