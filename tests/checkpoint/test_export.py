import hashlib
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from nvfp4_rl import quantize
from nvfp4_rl.checkpoint import export_formats
from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.checkpoint.nvfp4_export import read_nvfp4_export
from nvfp4_rl.checkpoint.serving import serving_advice
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.registry import describe
from nvfp4_rl.jobs.export import export
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.quant import fp8
from nvfp4_rl.rollout.weight_updates import gather_weights
from tests import forked
from tests.helpers import assert_near, assert_same_bits
from tests.models import (
    DEEPSEEK,
    DENSE,
    GLM,
    GRANITE,
    LLAMA,
    MIXTRAL,
    QWEN2,
    QWEN2_DENSE,
    QWEN3,
    QWEN3_5_MOE,
    blueprint_for,
    multimodal,
    random_tokens,
    reference_model,
)
from tests.processes import TINY, final_weights

# The shards are made small, so that there are several.
PROGRAM = """
import sys
from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.checkpoint import shards

shards.SHARD_BYTES = 300_000
recipe, folder, *formats = sys.argv[1:]
settings = [f"model.path={folder}/original", "steps=1", "optimizer.lr=0"]
assert nvfp4_rl(["train", recipe, f"output_dir={folder}/run", *settings]) == 0
for format in formats:
    assert nvfp4_rl(["export", f"{folder}/run", f"{folder}/{format}", "--format", format]) == 0
"""
LOGITS = """
import os, sys, torch, transformers

os.chdir(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained("./compressed-tensors")
torch.save(model(torch.load("tokens.pt")).logits, "logits.pt")
"""


def exported(folder, config, *formats, precision=None):
    model = reference_model(config | {"vocab_size": 257})
    for parameter in model.parameters():  # and not the buffers: a router's bias is published in FP32
        parameter.data = parameter.bfloat16()
    model.save_pretrained(folder / "original")
    (folder / "recipe.yaml").write_text(f"extends: {TINY}\nmodel: {{config: null}}\nprecision: {precision or {}}")
    return forked.python("-c", PROGRAM, folder / "recipe.yaml", folder, *formats).stdout


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def printed_check(output):
    return shlex.split(output.partition("To check the files: nvfp4-rl ")[2].splitlines()[0])


def responses_of(*arguments):
    output = forked.nvfp4_rl(*arguments, "eval.temperature=1", "eval.save_responses=true").stdout
    return Path(json.loads(output.splitlines()[-1])["responses"]).read_text()


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return folder, exported(folder, QWEN3, "bf16", "modelopt", "compressed-tensors")


@pytest.mark.parametrize(
    "config",
    [GRANITE, QWEN2, MIXTRAL, DENSE, QWEN2_DENSE, LLAMA, GLM, DEEPSEEK],
    ids=lambda config: config["model_type"],
)
def test_import_and_bf16_export_give_back_the_original_tensors(tmp_path, config):
    exported(tmp_path, config, "bf16")
    original, ours = tensors_in(tmp_path / "original"), tensors_in(tmp_path / "bf16")
    assert ours.keys() == original.keys()
    for name, tensor in ours.items():
        assert_same_bits(tensor, original[name])
    if config is DEEPSEEK:  # without these, vLLM routes by a softmax and refuses the router's bias
        written = json.loads((tmp_path / "bf16/config.json").read_text())
        assert (written["scoring_func"], written["topk_method"]) == ("sigmoid", "noaux_tc")


def test_transformers_loads_the_bf16_export_and_its_tokenizer(qwen3):
    folder, tokens = qwen3[0], torch.tensor([random_tokens(20)])
    ours, original = (transformers.AutoModelForCausalLM.from_pretrained(folder / name) for name in ("bf16", "original"))
    assert_same_bits(ours(tokens).logits, original(tokens).logits)
    assert len(list((folder / "bf16").glob("*.safetensors"))) > 1
    assert len({file.stat().st_mode for file in (folder / "bf16").iterdir() if file.is_file()}) == 1
    assert len(transformers.AutoTokenizer.from_pretrained(folder / "bf16").encode("1+1=")) == 4


def test_both_layouts_hold_the_samplers_bytes_with_one_scale_for_gate_and_up(qwen3):
    folder = qwen3[0]
    fused = final_weights(folder / "run")["decoder.layers.mlp.experts.experts.linear_fc1.weight"][0, 2]
    q = quantize(fused, scale="tensor", four_over_six="mse", bound=256)
    for layout, codes, outer, value in [
        ("modelopt", "weight", "weight_scale_2", q.amax / 1536),
        ("compressed-tensors", "weight_packed", "weight_global_scale", 1536 / q.amax),
    ]:
        tensors, names = (
            tensors_in(folder / layout),
            [f"model.layers.0.mlp.experts.2.{p}_proj." for p in ("gate", "up")],
        )
        assert_same_bits(torch.cat([tensors[name + codes] for name in names]), q.codes)
        assert_same_bits(torch.cat([tensors[name + "weight_scale"] for name in names]), q.scales)
        assert tensors[names[0] + outer].item() == tensors[names[1] + outer].item() == pytest.approx(value.item())
        assert tensors["model.layers.1.mlp.experts.2.up_proj.weight"].dtype == torch.bfloat16


def test_compressed_tensors_decodes_our_values_and_ignores_the_right_modules(qwen3):
    compressed_tensors = pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor
    from compressed_tensors.utils.match import match_name

    folder = qwen3[0] / "compressed-tensors"
    stored = json.loads((folder / "config.json").read_text())["quantization_config"]
    config, tensors = compressed_tensors.QuantizationConfig.model_validate(stored), tensors_in(folder)
    module = "model.layers.0.mlp.experts.1.down_proj"
    parts = {name.removeprefix(f"{module}."): tensor for name, tensor in tensors.items() if name.startswith(module)}
    decoded = NVFP4PackedCompressor.decompress(parts, config.config_groups["experts"])["weight"]
    original = tensors_in(qwen3[0] / "original")[f"{module}.weight"]
    assert_near(decoded, quantize(original, scale="tensor", four_over_six="mse", bound=256).dequantize(), 2**-9)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and "embed" not in name:
            ignored = any(match_name(name.rpartition(".")[0], entry) for entry in config.ignore)
            assert ignored == (tensor.dtype == torch.bfloat16), name


def test_the_command_says_how_to_serve_each_format(qwen3):
    _, _, modelopt, compressed = qwen3[1].split("Wrote step")
    assert "--quantization-config.moe.activation=nvfp4_per_token" in modelopt
    assert "FLASHINFER_NVFP4_4OVER6_E4M3_USE_256=1 python -m sglang" in modelopt
    assert "vLLM fixes the activation bound at 448" in modelopt
    assert "nvfp4_per_token" not in compressed  # vLLM would ignore it
    assert f"vllm serve {qwen3[0]}/compressed-tensors --generation-config vllm\n" in compressed
    for advice in (modelopt, compressed):
        assert "--generation-config vllm --moe-backend marlin\n" in advice
        assert "--enable-expert-parallel" in advice and "--ep-size N" in advice
    assert "TensorRT-LLM" in modelopt


@pytest.mark.parametrize(("family", "more"), [("qwen3_moe", ""), ("glm4_moe", " --disable-shared-experts-fusion")])
def test_sglang_is_told_to_keep_bf16_activations(family, more):
    advice = serving_advice("modelopt", Precision(activations="bf16"), family, Path("out"))
    assert f"--model-path out --moe-runner-backend marlin{more}\n" in advice


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_transformers_refuses_packed_experts_but_reads_their_config(qwen3, layout):
    pytest.importorskip("compressed_tensors")
    with pytest.raises(ValueError, match="Export with --format bf16"):
        transformers.AutoModelForCausalLM.from_pretrained(qwen3[0] / layout)
    assert transformers.AutoConfig.from_pretrained(qwen3[0] / layout).num_experts == 4  # as engines do


def test_that_refusal_is_still_needed(qwen3, tmp_path):
    pytest.importorskip("compressed_tensors")
    folder = shutil.copytree(qwen3[0] / "compressed-tensors", tmp_path / "export")
    only_packed = {"num_hidden_layers": 1, "transformers_weights": None}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | only_packed))
    models = map(transformers.AutoModelForCausalLM.from_pretrained, (folder, qwen3[0] / "bf16"))
    loaded, right = (model.model.layers[0].mlp.experts.down_proj.float().norm() for model in models)
    assert loaded > 1000 * right


@pytest.mark.parametrize("layout", ["bf16", "modelopt", "compressed-tensors"])
def test_an_export_has_the_checksum_of_each_file_of_tensors(qwen3, layout):
    files = (qwen3[0] / layout).glob("*.safetensors")
    expected = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    assert json.loads((qwen3[0] / layout / "tensor_checksums.json").read_text()) == expected


@pytest.mark.parametrize("layout", ["bf16", "modelopt"])
def test_an_export_may_be_edited_but_not_damaged(qwen3, tmp_path, layout):
    folder = shutil.copytree(qwen3[0] / layout, tmp_path / "export")
    for name in ("config.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text() + "\n")
    arguments = ["eval", qwen3[0] / "recipe.yaml", f"model.path={folder}", f"output_dir={tmp_path}/check"]
    forked.nvfp4_rl(*arguments)
    shard = folder / "model-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4096] + bytes(4096))
    result = forked.nvfp4_rl(*arguments, check=False)
    assert (result.returncode, f"{shard} has changed" in result.stdout) == (2, True)


def test_a_run_with_only_a_pretraining_stage_exports(tmp_path):
    forked.train(tmp_path / "run", "steps=0", "pretrain.steps=2", "lora.rank=4")
    for layout, source in [("bf16", "run"), ("modelopt", "run/pretrained")]:
        output = forked.nvfp4_rl("export", tmp_path / source, tmp_path / layout, "--format", layout).stdout
        assert "Wrote step 2 of pretraining" in output
        assert not (tmp_path / layout / "state.json").exists()  # it holds the recipe
    own = responses_of("eval", tmp_path / "run/recipe.yaml", "lora.rank=0")
    assert responses_of(*printed_check(output)) == own
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16")


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.expert=2 parallel.context=2 rollout.expert_parallel=2",
        "parallel.pipeline=2",
        "rollout.max_staleness=1",
    ],
)
def test_the_printed_check_of_a_run_on_several_ranks_takes_one_process(tmp_path, layout):
    run, saving = tmp_path / "run", ["eval.temperature=1", "eval.save_responses=true"]
    forked.finish_ranks(forked.start_ranks(2, run, "steps=1", *saving, *layout.split()))
    at_the_end = max((run / "responses").iterdir()).read_text()
    output = forked.nvfp4_rl("export", run, tmp_path / "export", "--format", "modelopt").stdout
    assert responses_of(*printed_check(output)) == responses_of("eval", run / "recipe.yaml") == at_the_end
    refused = forked.nvfp4_rl("train", run / "recipe.yaml", check=False)
    assert "asks for 2 ranks, and this is a single process" in refused.stdout


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_a_sampler_reads_back_the_very_bytes_that_were_trained(world, qwen3, layout):
    precision = load_recipe(TINY).precision
    trained = LanguageModel(blueprint_for(world, QWEN3 | {"vocab_size": 257}, precision), world.pg_collection)
    load_huggingface(trained, qwen3[0] / "original")
    config = json.loads((qwen3[0] / layout / "config.json").read_text())
    sampler = LanguageModel(blueprint_for(world, config, precision, packed_only=True), world.alone)
    actual = dict(read_nvfp4_export(qwen3[0] / layout, sampler))
    for name, parts in gather_weights(trained, trained.blueprint.plan):
        for part, expected in zip(actual[name], parts, strict=True):
            assert_same_bits(part, expected)


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_a_weight_only_export_is_read_only_with_bf16_activations(world, qwen3, layout):
    with_4_bits = load_recipe(TINY).precision
    weight_only = load_recipe(TINY, ["precision.activations=bf16"]).precision
    config = json.loads((qwen3[0] / layout / "config.json").read_text())
    spec = describe(config)

    def read(exported_with, read_with):
        marked = {"quantization_config": export_formats.quantization_config(layout, resolve(exported_with, spec), spec)}
        sampler = LanguageModel(blueprint_for(world, config | marked, read_with, packed_only=True), world.alone)
        return dict(read_nvfp4_export(qwen3[0] / layout, sampler))

    assert read(weight_only, weight_only)
    assert read(with_4_bits, weight_only)  # as vLLM serves any export on Hopper
    with pytest.raises(UserError, match="is marked as weight-only"):
        read(weight_only, with_4_bits)


def test_eval_gives_an_export_the_responses_of_its_run_and_names_another_precision(qwen3, tmp_path):
    folder = qwen3[0]

    export = ["eval", folder / "recipe.yaml", f"model.path={folder}/modelopt", f"output_dir={tmp_path}"]
    assert responses_of(*export) == responses_of("eval", folder / "run/recipe.yaml")
    refusal = forked.nvfp4_rl(*export, "precision.overrides=[]", check=False).stdout
    assert "gives model.layers.1.mlp.experts.0.gate_proj the format nvfp4" in refusal


@pytest.mark.long
def test_an_nvfp4_export_has_the_values_of_attentions_fp8_weights_and_gives_the_runs_responses(tmp_path):
    output = exported(tmp_path, QWEN3, "modelopt", precision={"attention": "fp8", "cache": "fp8"})
    name = "model.layers.0.self_attn.k_proj.weight"
    original, ours = (tensors_in(tmp_path / each)[name] for each in ("original", "modelopt"))
    assert_same_bits(ours, fp8.by_powers_of_two(original).dequantize(original.dtype))
    assert "FP8 cache" in output
    assert responses_of(*printed_check(output)) == responses_of("eval", tmp_path / "run/recipe.yaml")


@pytest.mark.parametrize(
    ("config", "layout", "packed"),
    [
        (LLAMA, "modelopt", "mlp.up_proj.weight"),
        (GRANITE, "compressed-tensors", "block_sparse_moe.experts.3.w3.weight_packed"),
        (MIXTRAL, "modelopt", "block_sparse_moe.experts.3.w2.weight"),
    ],
    ids=["llama", "granite", "mixtral"],
)
@pytest.mark.long
def test_other_families_exports_carry_the_trained_policy_under_vllms_names(tmp_path, config, layout, packed):
    output = exported(tmp_path, config, layout)
    assert responses_of(*printed_check(output)) == responses_of("eval", tmp_path / "run/recipe.yaml")
    tensors = tensors_in(tmp_path / layout)
    assert tensors[f"model.layers.0.{packed}"].dtype == torch.uint8
    ignore = json.loads((tmp_path / layout / "config.json").read_text())["quantization_config"]["ignore"]
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and "embed" not in name:
            assert any(name.startswith(f"{entry}.") for entry in ignore) == (tensor.dtype == torch.bfloat16), name


def test_transformers_runs_a_dense_export_with_the_quantized_weights(tmp_path):
    pytest.importorskip("compressed_tensors")
    output = exported(tmp_path, QWEN2_DENSE, "compressed-tensors")
    assert "The run quantized the activations too" in output
    assert not any("input_global_scale" in name for name in tensors_in(tmp_path / "compressed-tensors"))
    tokens = torch.tensor([random_tokens(20)])
    torch.save(tokens, tmp_path / "tokens.pt")
    forked.python("-c", LOGITS, tmp_path)  # the library fails in a process that has a process group
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "original")
    unquantized = expected(tokens).logits
    mlp = expected.model.layers[0].mlp
    for modules in ([mlp.gate_proj, mlp.up_proj], [mlp.down_proj]):
        q = quantize(torch.cat([each.weight.data for each in modules]), "tensor", four_over_six="mse", bound=256)
        for module, weight in zip(modules, q.dequantize().chunk(len(modules)), strict=True):
            module.weight.data.copy_(weight)
    assert_near(torch.load(tmp_path / "logits.pt"), expected(tokens).logits, 0.02)
    assert (unquantized - expected(tokens).logits).norm() > 0.06 * unquantized.norm()


def test_an_existing_folder_is_left_alone(qwen3):
    with pytest.raises(UserError, match="exists already"):
        export(qwen3[0] / "run", qwen3[0] / "original", "bf16")


def test_the_two_conventions_for_the_global_scale():
    arguments = (None, None, torch.tensor(5376.0), 2688.0)
    assert export_formats.projection("modelopt", *arguments)["weight_scale_2"].tolist() == 2.0
    assert export_formats.projection("compressed-tensors", *arguments)["weight_global_scale"].tolist() == [0.5]


def test_glms_nvfp4_export_names_each_unquantized_matrix_as_its_files_do(tmp_path):
    exported(tmp_path, GLM | {"num_nextn_predict_layers": 1}, "modelopt")
    config = json.loads((tmp_path / "modelopt/config.json").read_text())
    tensors = tensors_in(tmp_path / "modelopt")
    in_bf16 = {name for name, tensor in tensors.items() if tensor.dtype == torch.bfloat16 and tensor.dim() == 2}
    unlisted = {name for name in in_bf16 if name.removesuffix(".weight") not in config["quantization_config"]["ignore"]}
    assert {name.partition(".experts.")[0] for name in unlisted} == {"model.embed_tokens.weight", "model.layers.2.mlp"}
    assert "model.layers.1.mlp.shared_experts.up_proj.weight" in in_bf16
    assert tensors["model.layers.1.mlp.experts.0.up_proj.weight"].dtype == torch.uint8
    assert config["num_nextn_predict_layers"] == 0


def test_bf16_activations_are_exported_as_the_engines_weight_only_schemes(tmp_path):
    presets = pytest.importorskip("compressed_tensors.quantization")
    model = describe(QWEN3)
    plan = resolve(Precision(activations="bf16"), model)
    assert export_formats.quantization_config("modelopt", plan, model)["quant_algo"] == "W4A16_NVFP4"
    stored = export_formats.quantization_config("compressed-tensors", plan, model)
    ours = presets.QuantizationConfig.model_validate(stored).config_groups["experts"]
    theirs = presets.preset_name_to_scheme("NVFP4A16", ["Linear"])
    assert (ours.input_activations, ours.weights.strategy) == (theirs.input_activations, theirs.weights.strategy)
    assert "Warning" not in serving_advice("modelopt", plan.precision, model.family, tmp_path)


def test_no_ignored_name_is_part_of_a_quantized_one():
    model = describe(QWEN3 | {"num_hidden_layers": 12})
    plan = resolve(Precision(overrides=[{"layers": 1, "format": "bf16"}]), model)
    ignore = export_formats.quantization_config("modelopt", plan, model)["ignore"]
    assert {"model.layers.1.mlp.experts", "model.layers.10.self_attn.qkv_proj", "lm_head"} <= set(ignore)
    assert not any(entry in "model.layers.10.mlp.experts.0.gate_proj" for entry in ignore)


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"], ids=["in the file", "in vllm"])
def test_a_multimodal_models_bf16_experts_are_ignored_under_either_name(prefix):
    from compressed_tensors.utils import match_name

    model = describe(multimodal(QWEN3_5_MOE))
    plan = resolve(Precision(overrides=[{"layers": 0, "format": "bf16"}]), model)
    ignore = export_formats.quantization_config("compressed-tensors", plan, model)["ignore"]
    modules = [
        f"{layer}.mlp.experts.3.up_proj" for layer in (f"{prefix}.layers.0", f"{prefix}.layers.1", "mtp.layers.0")
    ]
    assert [any(match_name(module, entry) for entry in ignore) for module in modules] == [True, False, False]


@pytest.mark.parametrize(
    ("config", "precision", "reason"),
    [
        (QWEN3, {"experts": "bf16"}, "no weight is quantized"),
        (QWEN3, {"experts": "fp8"}, "FP8"),
        (QWEN3, {"overrides": [{"match": "*.1.*.down_proj", "format": "bf16"}]}, r"layers \[1\] have two"),
        (QWEN3, {"activation_scale": "tensor"}, "calibration"),
        (QWEN2, {"overrides": [{"match": "*shared_expert.*", "format": "nvfp4"}]}, "only for routed experts"),
    ],
)
def test_a_policy_that_the_format_cannot_express_is_refused(config, precision, reason):
    model = describe(config)
    with pytest.raises(UserError, match=reason):
        export_formats.check_expressible(resolve(Precision(**precision), model), model, "modelopt")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("generation_config.json", "[" * 200_000),
        ("generation_config.json", '{"eos_token_id": [[1]]}'),
        ("tokenizer_config.json", "[" * 200_000),
        ("tokenizer.json", '{"model": 1}'),
        ("tensor_checksums.json", "[" * 200_000),
        ("tensor_checksums.json", '{"../elsewhere": ""}'),
        ("metadata.json", "[" * 200_000),
    ],
    ids=lambda text: text[:22],
)
def test_hostile_json_in_a_models_folder_is_a_mistake(qwen3, tmp_path, name, text):
    folder = shutil.copytree(qwen3[0] / "bf16", tmp_path / "model")
    (folder / name).write_text(text)
    settings = [f"model.path={folder}", "model.tokenizer=null", f"output_dir={tmp_path}/check"]
    result = forked.nvfp4_rl("eval", qwen3[0] / "recipe.yaml", *settings, check=False)
    assert (result.returncode, "Traceback" in result.stdout) == (2, False)
