import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

from nvfp4_rl.config.migrations import upgrade_model_config
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.recipe import Model
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.loading import check_typed_keys, load_spec
from nvfp4_rl.families.registry import describe, describe_shipped
from nvfp4_rl.families.weights import weights_of
from tests.models import DENSE, GLM, GPT_OSS, GRANITE, LLAMA, MIXTRAL, QWEN2, QWEN3, QWEN3_5

DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def test_old_and_new_config_keys_mean_the_same():
    old = describe(QWEN3 | {"rope_theta": 1e6, "rope_scaling": None})
    renamed = {"num_local_experts": 4, "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}
    assert old == describe(without(QWEN3, "num_experts") | renamed)
    assert (old.moe.experts, old.rope.theta) == (4, 1e6)


@pytest.mark.parametrize(
    "config",
    [
        MIXTRAL,
        DEEPSEEK,
        DEEPSEEK | {"q_lora_rank": None},
        DEEPSEEK | {"n_shared_experts": 2},
        without(QWEN3, "num_key_value_heads") | {"num_attention_heads": 8},
        without(QWEN2, "shared_expert_intermediate_size"),
        without(GRANITE, "num_key_value_heads"),
        without(DENSE, "head_dim"),
        without(LLAMA, "head_dim", "num_key_value_heads"),
        without(GLM, "head_dim", "attention_bias", "use_qk_norm"),
    ],
)
def test_a_missing_or_null_key_means_what_it_means_to_transformers(config):
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    stored = dict(reference.named_parameters(), **{k: v for k, v in reference.named_buffers() if "bias" in k})
    assert sum(weight.size for weight in weights_of(describe(config)).values()) == sum(
        map(torch.numel, stored.values())
    )


@pytest.mark.parametrize("file", sorted((SHIPPED / "models").glob("*/*.json")), ids=lambda file: file.stem)
def test_a_shipped_config_means_the_same_without_transformers(file):
    config = json.loads(file.read_bytes())
    assert describe_shipped(config) == describe(config)


@pytest.mark.parametrize(
    "config", [QWEN3, QWEN2, GRANITE, MIXTRAL, GLM | {"n_group": 2}], ids=lambda c: c["model_type"]
)
@pytest.mark.parametrize(
    "count", [{"num_experts": 6}, {"num_local_experts": 6}, {"num_experts": 6, "num_local_experts": 4}], ids=str
)
def test_every_family_takes_both_names_for_its_experts(config, count):
    assert describe(without(config, "num_experts", "num_local_experts", "n_routed_experts") | count).moe.experts == 6


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"max_position_embeddings": 4e3}, {"max_position_embeddings": 4000}),
        ({"tie_word_embeddings": 1}, {"tie_word_embeddings": True}),
        ({"rms_norm_eps": "1e-5"}, {"rms_norm_eps": 1e-5}),
        ({"head_dim": 64.0}, {"head_dim": 64}),
        ({"rope_theta": "1e6"}, {"rope_theta": 1e6}),
        ({"num_key_value_heads": None}, {"num_key_value_heads": 4}),
        ({"torch_dtype": "auto"}, {}),
        ({"layer_types": ["full_attention"] * 4}, {}),
    ],
    ids=str,
)
def test_a_config_as_people_type_it(typed, meant):
    actual, expected = (replace(describe(QWEN2 | keys), config={}) for keys in (typed, meant))
    assert repr(actual) == repr(expected)  # unlike ==, this tells 64 from 64.0


def test_a_model_without_a_config_file_must_give_its_sizes():
    with pytest.raises(UserError, match="needs num_hidden_layers"):
        load_spec(Model(config=without(QWEN3, "num_hidden_layers") | {"num_layers": 2}), defaults={})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN3 | {"rotary_base": 1e6}, "qwen3_moe has no such key"),
        (QWEN3 | {"rms_norm_esp": 1e-5}, "Did you mean 'rms_norm_eps'"),
        (DENSE | {"num_experts": 4}, "qwen3 has no such key"),
        (DENSE | {"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e4}}, "right one in rope_parameters"),
        (DENSE | {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "right one in rope_scaling"),
        (
            QWEN3_5 | {"partial_rotary_factor": 0.5, "rope_parameters": {"partial_rotary_factor": 0.25}},
            "give way to rope_parameters.partial_rotary_factor",
        ),
        (
            QWEN3_5 | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "full_attention_interval": 2},
            "give way to layer_types",
        ),
        (QWEN3_5 | {"mtp_num_hidden_layers": 1, "num_nextn_predict_layers": 0}, "give way to mtp_num_hidden_layers"),
        (QWEN3_5 | {"mtp_num_hidden_layers": "x"}, "mtp_num_hidden_layers: input should be a valid integer"),
        (GPT_OSS | {"swiglu_limit": -1}, "swiglu_limit: input should be greater than 0"),
    ],
)
def test_a_typed_key_that_would_have_no_effect_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        check_typed_keys(config, describe(config))


@pytest.mark.parametrize("file", sorted((SHIPPED / "models").glob("*/*.json")), ids=lambda file: file.stem)
def test_a_published_config_can_be_typed_whole(file):
    config = json.loads(file.read_bytes()) | {"rotary_base": None}
    check_typed_keys(config, describe(config))


def test_yarn_beside_rope_parameters_is_used_and_adds_positions():
    both = describe(DENSE | {"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": YARN})
    assert both.rope.amplitude == pytest.approx(1 + 0.1 * math.log(4))
    assert both.max_positions == 2048


def test_a_checkpoint_of_version_1_keeps_the_defaults_it_was_made_with():
    config = without(QWEN2, "num_key_value_heads", "max_position_embeddings", "shared_expert_intermediate_size")
    spec = describe(upgrade_model_config(config, format_version=1))
    assert (spec.layers[0].mixer.kv_heads, spec.max_positions, spec.moe.shared) == (4, 32768, None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            QWEN3 | {"model_type": "qwen3moe"},
            "train are deepseek_v3, glm4_moe, gpt_oss, granitemoe, llama, mixtral,.* Did you mean 'qwen3_moe'",
        ),
        (QWEN3 | {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        (QWEN3 | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        (QWEN3 | {"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        (DEEPSEEK | {"num_key_value_heads": 2}, "num_key_value_heads is 2; only 128"),
        (DEEPSEEK | {"head_dim": 128}, "head_dim is 128; only 64"),
        (DEEPSEEK | {"attention_bias": True}, "attention_bias is True"),
        (LLAMA | {"mlp_bias": True}, "mlp_bias is True"),
        (GLM | {"n_group": 5}, "n_group, 5, must divide"),
        (GLM | {"topk_group": 1, "num_experts_per_tok": 4}, "leave num_experts_per_tok experts"),
        (GLM | {"first_k_dense_replace": 3}, "no layer has experts"),
        (QWEN3 | {"moe_intermediate_size": "wide"}, "moe_intermediate_size"),
        (QWEN3 | {"hidden_size": 0}, "hidden_size: input should be greater than 0"),
        (QWEN3 | {"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        (MIXTRAL | {"sliding_window": 0}, "sliding_window must be at least 1"),
        (GPT_OSS | {"sliding_window": None}, "layer_types has 'sliding_attention'"),
        (QWEN3_5 | {"linear_num_key_heads": 3}, "must be a multiple of linear_num_key_heads"),
        (QWEN3_5 | {"linear_key_head_dim": 0}, "linear_key_head_dim: input should be greater than 0"),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate is False"),
        (QWEN3_5 | {"model_type": "qwen3_5"}, "needs a text_config"),
    ],
)
def test_a_config_that_describes_no_model(config, message):
    with pytest.raises(UserError, match=message):
        describe(config)


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "nemotron_h", "deepseek_v2", "qwen3vl_moe"])
def test_another_architecture_is_not_taken_for_a_typo(model_type):
    with pytest.raises(UserError, match="The families that train are") as error:
        describe(QWEN3 | {"model_type": model_type})
    assert "Did you mean" not in str(error.value)
