import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model

from nvfp4_rl.checkpoint.huggingface import Naming, load_huggingface
from nvfp4_rl.config.precision import BF16
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.batch import pack
from nvfp4_rl.model.language_model import LanguageModel
from tests.helpers import assert_near, assert_same_bits
from tests.models import (
    DEEPSEEK,
    DENSE,
    GLM,
    GPT_OSS,
    GRANITE,
    LLAMA,
    MIXTRAL,
    MOONLIGHT,
    QWEN2,
    QWEN2_DENSE,
    QWEN3,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    blueprint_for,
    multimodal,
    random_tokens,
    reference_model,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EVERY_EXPERT = {"num_experts_per_tok": 4}  # so that no rounding changes a route
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def load(world, folder, **options):
    config = json.loads((folder / "config.json").read_text())
    model = LanguageModel(blueprint_for(world, config, BF16, **options), world.pg_collection)
    load_huggingface(model, folder)
    return model


@pytest.mark.parametrize(
    ("config", "saving"),
    [
        (QWEN3 | {"rope_theta": 1e6}, {"max_shard_size": "200KB"}),
        (QWEN3 | {"norm_topk_prob": False}, {"save_original_format": False}),
        (GRANITE, {}),
        (QWEN2, {}),
        (MIXTRAL, {}),
        (DENSE | {"rope_scaling": YARN}, {}),
        (QWEN2_DENSE | {"rope_scaling": {"type": "linear", "factor": 2.0}}, {}),
        (LLAMA | {"rope_scaling": LLAMA3}, {}),
        (GLM, {}),
        (GLM | {"rope_scaling": YARN, "n_group": 1, "topk_group": 1}, {"save_original_format": False}),
        (DEEPSEEK | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}, {}),
        (MOONLIGHT, {}),
        (DEEPSEEK | {"rope_interleave": False, "v_head_dim": 64}, {}),
        (QWEN3_NEXT | {"attention_bias": True, "norm_topk_prob": False}, {}),
        (multimodal(QWEN3_5 | {"tie_word_embeddings": True}), {}),
        (multimodal(QWEN3_5_MOE | EVERY_EXPERT), {"save_original_format": False}),
        (QWEN3_5_MOE, {}),
        (GPT_OSS, {}),
        (MIXTRAL | EVERY_EXPERT | {"sliding_window": 9}, {}),
        (QWEN2_DENSE | WINDOWS, {}),
        (QWEN2 | WINDOWS, {}),
        (QWEN3 | WINDOWS, {}),
    ],
    ids=[
        "qwen3-per-expert-sharded",
        "qwen3-stacked",
        "granite",
        "qwen2",
        "mixtral",
        "dense-qwen3-yarn",
        "dense-qwen2-linear",
        "llama3",
        "glm",
        "glm-stacked-yarn",
        "deepseek-yarn",
        "moonlight",
        "deepseek-rotating-halves",
        "qwen3-next-biased",
        "qwen3.5-multimodal-tied",
        "qwen3.5-multimodal-stacked",
        "qwen3.5-text-only",
        "gpt-oss",
        "mixtral-window",
        "dense-qwen2-window",
        "qwen2-window",
        "qwen3-window",
    ],
)
@torch.no_grad()
def test_logits_equal_transformers(world, tmp_path, config, saving):
    reference = reference_model(copy.deepcopy(config))
    reference.save_pretrained(tmp_path, **saving)
    sequences = [random_tokens(3), random_tokens(70)]
    expected = torch.cat([reference(torch.tensor([tokens])).logits[0] for tokens in sequences])

    tolerances = {torch.bfloat16: 0.08} | ({torch.float32: 1e-5} if world.device.type == "cpu" else {})
    for dtype, tolerance in tolerances.items():
        model = load(world, tmp_path, dtype=dtype)
        logits = model.logits(model(pack(sequences, world.device))[:, 0])
        assert_near(logits / model.logit_temperature(logits.new_ones(1)), expected, tolerance)


@pytest.mark.parametrize("config", [DEEPSEEK, MOONLIGHT], ids=["deepseek", "moonlight"])
def test_the_gradients_of_latent_attention_equal_transformers(world, tmp_path, config):
    reference = reference_model(config | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 6})
    reference.model.layers[0].mlp.gate.e_score_correction_bias[:6] += 9  # so that no rounding changes a route
    reference.save_pretrained(tmp_path)
    tokens = torch.tensor(random_tokens(90))
    (reference(tokens[None], labels=tokens[None]).loss * -89).backward()
    model = load(world, tmp_path)
    hidden = model(pack([tokens[:-1].tolist()], world.device))[:, 0]
    model.logprobs(hidden, tokens[1:].to(world.device), 1.0)[0].sum().backward()
    of_attention = {weight.label: module for weight, module in model.named_weights() if ".self_attn." in weight.label}
    assert len(of_attention) == len(list(reference.model.layers[0].self_attn.parameters()))
    for label, module in of_attention.items():
        assert_near(module.weight.grad, reference.get_submodule(label).weight.grad, 0.04)


@pytest.mark.parametrize("config", [QWEN3_NEXT, QWEN3_5_MOE, GPT_OSS], ids=lambda config: config["model_type"])
def test_every_gradient_of_a_hybrid_equals_transformers(world, tmp_path, config):
    reference = reference_model(config | EVERY_EXPERT)
    reference.save_pretrained(tmp_path)
    tokens = torch.tensor(random_tokens(90))
    (reference(tokens[None], labels=tokens[None]).loss * -89).backward()
    is_exact = world.device.type == "cpu"
    model = load(world, tmp_path, dtype=torch.float32 if is_exact else torch.bfloat16)
    hidden = model(pack([tokens[:-1].tolist()], world.device))[:, 0]
    model.logprobs(hidden, tokens[1:].to(world.device), 1.0)[0].sum().backward()

    expected = {name: each.grad for name, each in reference.named_parameters() if not name.endswith("A_log")}
    naming = Naming.of(expected, model.blueprint.spec.spelling)
    trained = [(weight, module.weight.grad) for weight, module in model.named_weights() if not weight.is_fixed]
    actual = {name: part for weight, grad in trained for name, part in naming.split(weight, grad.cpu()).items()}
    assert actual.keys() == expected.keys()
    for name, grad in actual.items():
        in_bf16 = 0.3 if name.endswith("dt_bias") else 0.15  # four sums whose terms nearly cancel
        assert_near(grad, expected[name], 1e-4 if is_exact else in_bf16)


def save_as_mxfp4(folder):
    """Replace gpt-oss's experts by random codes. Return their values, by OCP's table."""
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(118, 124, codes.shape[:3])
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = scales.byte()
        values[name] = (table[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return values


def test_mxfp4_experts_are_decoded_exactly(world, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    reference_model(GPT_OSS).save_pretrained(tmp_path)
    values, stored = save_as_mxfp4(tmp_path), load_file(tmp_path / "model.safetensors")
    model = load(world, tmp_path)
    assert model.blueprint.spec.quantized_as is None
    for weight, module in model.named_weights():
        if weight.is_stacked:
            [(name, ours)] = Naming(model.blueprint.spec.spelling).split(weight, module.weight).items()
            assert_same_bits(ours, values[name].bfloat16())
            assert_same_bits(ours, convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"]))

    save_file(stored | {f"{name}_scales": stored[f"{name}_scales"][..., 1:].clone()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="MXFP4 has 16 bytes for each scale"):
        load(world, tmp_path)


def test_kimis_name_and_its_stored_frequencies_change_nothing(world, tmp_path):
    reference_model(DEEPSEEK).save_pretrained(tmp_path)
    expected = load(world, tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "kimi_k2"}))
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(frequencies, tmp_path / "model-frequencies.safetensors")
    model = load(world, tmp_path)
    batch = pack([random_tokens(9)], world.device)
    assert_same_bits(model(batch), expected(batch))
    assert model.blueprint.spec.config["model_type"] == "kimi_k2"


def test_missing_extra_and_misshapen_tensors_are_named(world, tmp_path):
    reference_model(QWEN3).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    tensors |= {"model.extra": torch.ones(1), "model.norm.weight": torch.ones(5)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError) as error:
        load(world, tmp_path)
    assert "1 missing: model.layers.1.mlp.experts.3.up_proj.weight" in str(error.value)
    assert "1 unexpected: model.extra" in str(error.value)
    assert "model.norm.weight is [5] instead of [128]" in str(error.value)


def test_a_tied_model_with_a_head_of_its_own_is_refused(world, tmp_path):
    reference_model(QWEN2_DENSE).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    assert_same_bits(load(world, tmp_path).shared_or_own_head().cpu(), head.bfloat16())
    head[-1, -1] += 1
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="tie_word_embeddings=false"):
        load(world, tmp_path)


def under_the_heads_name(model, folder):
    save_model(model, folder / "model.safetensors")
    assert "model.embed_tokens.weight" not in load_file(folder / "model.safetensors")


def without_a_head(model, folder):
    model.model.save_pretrained(folder)


def in_a_file_that_an_index_names(model, folder):
    save_model(model, folder / "part-1.safetensors")
    index = {
        "metadata": {},
        "weight_map": dict.fromkeys(load_file(folder / "part-1.safetensors"), "part-1.safetensors"),
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def in_a_file_that_the_config_names(model, folder):
    reference_model(QWEN2_DENSE).save_pretrained(folder)
    save_model(model, folder / "tuned.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "tuned.safetensors"}))


@pytest.mark.parametrize(
    "save", [under_the_heads_name, without_a_head, in_a_file_that_an_index_names, in_a_file_that_the_config_names]
)
@torch.no_grad()
def test_other_ways_to_store_a_model_load_as_in_transformers(world, tmp_path, save):
    model = reference_model(QWEN2_DENSE)
    model.config.save_pretrained(tmp_path)
    save(model, tmp_path)
    tokens = random_tokens(9)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([tokens])).logits[0]
    ours = load(world, tmp_path)
    assert_near(ours.logits(ours(pack([tokens], world.device))[:, 0]), expected, 0.08)


def test_a_drafting_layer_is_kept_or_passed_over_openly_and_no_other_is(world, tmp_path, caplog):
    reference_model(GLM).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    further = {name.replace(".2.", ".3.", 1): each.clone() for name, each in tensors.items() if "layers.2." in name}
    save_file(tensors | further, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"{len(further)} unexpected"):
        load(world, tmp_path)
    save_file(tensors | further | {"model.layers.3.eh_proj.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with caplog.at_level("INFO", "nvfp4_rl"):
        load(world, tmp_path)
        assert "Passing over" not in caplog.text
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
        load(world, tmp_path)
    assert f"Passing over {len(further) + 1} tensors in" in caplog.text


@pytest.fixture
def block_fp8(tmp_path):
    """Return a checkpoint as DeepSeek ships them, whose last blocks are partial, and its tensors."""
    reference = reference_model(LLAMA)
    reference.config.save_pretrained(tmp_path / "decoded")
    reference.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    reference.config.save_pretrained(tmp_path / "fp8")
    decoded = reference.state_dict()
    encoded = dict(decoded)
    for name in [name for name in decoded if "_proj" in name]:
        codes = torch.randn(decoded[name].shape).to(torch.float8_e4m3fn)
        scales = torch.rand([-(-size // 128) for size in codes.shape])
        encoded |= {name: codes, f"{name}_scale_inv": scales}
        decoded[name] = codes.float() * torch.kron(scales, torch.ones(128, 128))[: len(codes), : codes.shape[1]]
    save_file(decoded, tmp_path / "decoded/model.safetensors")
    return tmp_path / "fp8", encoded


def test_block_fp8_is_decoded(world, tmp_path, block_fp8):
    folder, tensors = block_fp8
    save_file(tensors, folder / "model.safetensors")
    ours, expected = load(world, folder), load(world, tmp_path / "decoded")
    for actual, wanted in zip(ours.parameters(), expected.parameters(), strict=True):
        assert_same_bits(actual, wanted)
    assert "quantization_config" not in ours.blueprint.spec.config


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_ue8m0_scales_are_powers_of_two(world, block_fp8, dtype):
    folder, tensors = block_fp8
    name = "model.layers.1.mlp.down_proj.weight"
    exponents = torch.tensor([[124], [129]], dtype=torch.uint8).view(dtype)
    save_file(tensors | {f"{name}_scale_inv": exponents}, folder / "model.safetensors")
    modules = {weight.label: module for weight, module in load(world, folder).named_weights()}
    expected = tensors[name].float() * torch.tensor([1 / 8] * 128 + [4] * 64)[:, None]
    assert_same_bits(modules[name.removesuffix(".weight")].weight[0], expected.bfloat16())


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, "and block FP8 with its"), (torch.ones(1, 1), r"need \[2, 1\]"), (torch.ones(2, 1).int(), "is I32")],
)
def test_fp8_is_never_read_without_its_scales(world, block_fp8, scales, message):
    folder, tensors = block_fp8
    name = "model.layers.1.mlp.down_proj.weight_scale_inv"
    del tensors[name]
    save_file(tensors if scales is None else tensors | {name: scales}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load(world, folder)


def test_a_truncated_file_is_named(world, tmp_path):
    reference_model(QWEN3).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        load(world, tmp_path)
