import json

import pytest
import torch
import transformers

from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.registry import describe
from nvfp4_rl.families.weights import weights_of
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.precision.selectors import parse_layers
from tests.models import DENSE, GLM, GRANITE, QWEN2, QWEN3


def formats(config, *overrides, **precision):
    plan = resolve(Precision(overrides=overrides, **precision), describe(config | {"num_hidden_layers": 12}))
    return {
        c.weight.label.removeprefix("model.layers."): c.format for c in plan.choices.values() if c.weight.is_stacked
    }


def kept(table, format="bf16"):
    return {name for name, found in table.items() if found == format}


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        ("3", 48, [3]),
        ("0-3, 47", 48, [0, 1, 2, 3, 47]),
        ("first 2", 48, [0, 1]),
        ("last 15%", 48, range(41, 48)),
        ("last 15%", 2, [1]),
        ("first 29%", 100, range(29)),  # 0.29 * 100 is 28.999... in floating point
    ],
)
def test_layers(text, count, expected):
    assert parse_layers(text, count) == set(expected)


@pytest.mark.parametrize("pattern", ["*.layers.1.*", "*layers.1*", "model.layers.1", "*1.mlp*"])
def test_layer_1_is_never_layer_10_or_11(pattern):
    assert kept(formats(QWEN3, {"match": pattern, "format": "bf16"})) == {
        "1.mlp.experts.gate_up_proj",
        "1.mlp.experts.down_proj",
    }


def test_the_first_match_wins_and_both_conditions_must_hold():
    table = formats(QWEN3, {"match": "*.down_proj", "layers": "3", "format": "fp8"}, {"layers": "3", "format": "bf16"})
    assert (kept(table, "fp8"), kept(table)) == ({"3.mlp.experts.down_proj"}, {"3.mlp.experts.gate_up_proj"})


def test_a_familys_own_names_work():
    table = formats(GRANITE, {"match": "*.2.block_sparse_moe.input_linear", "format": "bf16"})
    assert kept(table) == {"2.mlp.experts.gate_up_proj"}


def test_a_dense_models_mlp_is_its_expert():
    table = formats(DENSE, {"layers": "last 15%", "format": "bf16"})
    assert (kept(table), len(kept(table, "nvfp4"))) == ({"11.mlp.gate_up_proj", "11.mlp.down_proj"}, 22)


def test_dense_layers_before_experts_stay_bf16_unless_named():
    table = formats(GLM, {"match": "*.0.mlp.down_proj", "format": "nvfp4"}, {"layers": "0-1", "format": "fp8"})
    assert (table["0.mlp.gate_up_proj"], table["0.mlp.down_proj"]) == ("bf16", "nvfp4")
    assert kept(table, "fp8") == {"1.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"}
    with pytest.raises(UserError, match="only a pattern"):
        formats(GLM, {"layers": "0", "format": "fp8"})


def test_shared_experts_stay_bf16_unless_named():
    table = formats(
        QWEN2, {"match": "*.0.mlp.shared_expert.down_proj", "format": "nvfp4"}, {"layers": "0-11", "format": "fp8"}
    )
    assert kept(table, "nvfp4") == {"0.mlp.shared_expert.down_proj"}
    assert len(kept(table)) == 23
    assert all("shared_expert" in name for name in kept(table))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"match": "*.layers.3.mlp.experts.dwn_proj"}, r"nearest names are model\.layers\.3\.mlp\.experts\.down_proj"),
        ({"match": "*.gate_proj"}, r"splits model\.layers\.0\.mlp\.experts\.gate_up_proj"),
        ({"match": "*.q_proj"}, r"splits model\.layers\.0\.self_attn\.qkv_proj"),
        ({"match": "*.o_proj", "format": "fp8"}, "can quantize only experts.*`attention: fp8` is what"),
        ({"layers": "12"}, "has layers 0-11"),
        ({"layers": "5-3"}, "does not name layers"),
    ],
)
def test_a_faulty_override(override, message):
    with pytest.raises(UserError, match=message):
        formats(QWEN3, {"format": "bf16"} | override)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"scale_search": "all", "four_over_six": "none"},
            "scale_search: 'all' does not go with 'four_over_six: none'",
        ),
        ({"scale_search": "weights", "weight_block": "16x16"}, "'weights' does not go with 'weight_block: 16x16'"),
        ({"scale_search": "all", "activations": "bf16"}, "activations: 'bf16' does not go with 'scale_search: all'"),
        ({"activations": "bf16", "backward": "quantized"}, "'bf16' does not go with 'backward: quantized'"),
    ],
)
def test_settings_that_exclude_each_other(keys, message):
    with pytest.raises(UserError, match=message):
        formats(QWEN3, **keys)


def test_pretraining_has_no_scale_search(capsys):
    assert nvfp4_rl(["plan", "quickstart.yaml", "pretrain.precision=nvfp4_search"])
    assert "pretrain.precision.scale_search: it is fitted to the policy's responses" in capsys.readouterr().err


def test_a_width_that_is_no_multiple_of_16():
    with pytest.raises(UserError, match="down_proj has a width of 24"):
        formats(QWEN3 | {"moe_intermediate_size": 24})


@pytest.mark.parametrize(
    "config", [QWEN3, QWEN2, GRANITE, {"model_type": "deepseek_v3"}], ids=lambda c: c["model_type"]
)
def test_the_weights_add_up_to_what_transformers_builds(config):
    complete = transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(complete)
    expected = model.num_parameters() + sum(each.numel() for name, each in model.named_buffers() if "bias" in name)
    for keys in (config, complete.to_dict()):  # as a user types them, and as transformers saves them
        assert sum(weight.size for weight in weights_of(describe(keys)).values()) == expected


def test_plan_of_deepseek_v3(capsys):
    assert nvfp4_rl(["plan", "deepseek_v3_nvfp4_rl.yaml", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["expert_share"] * plan["parameters"] == pytest.approx(58 * 257 * 3 * 7168 * 2048)
    assert plan["expert_share"] == pytest.approx(0.978, abs=0.001)
