"""What a model's folder may hold beside a plain config and its weights."""

import json
import os

import pytest

from nvfp4_rl.config.recipe import Model
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.json_files import check_tokenizer_files, end_tokens
from nvfp4_rl.families.loading import load_spec
from nvfp4_rl.families.weight_files import INDEX, weight_files
from tests.models import DEEPSEEK, QWEN3

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def refusal(folder, **settings):
    with pytest.raises(UserError) as error:
        load_spec(Model(path=str(folder), **settings), defaults={})
    assert "\n" not in str(error.value) and len(str(error.value)) < 500
    return str(error.value)


def fill(folder, *names, **contents):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    for name, content in contents.items():
        (folder / {"index": INDEX, "config": "config.json"}[name]).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 200_000 + "]" * 200_000, "nested more than 32 deep"),
        (json.dumps(QWEN3)[:-1] + ', "x": ' + "[" * 600 + "]" * 600 + "}", "nested more than 32 deep"),
        ("[1]", "must hold a JSON object"),
        ("null", "must hold a JSON object"),
        ('{"vocab_size": ' + "9" * 5000 + "}", "is not valid JSON"),
        (" " * (9 << 20) + "{}", "may have 8 MiB"),
    ],
    ids=["deep", "deep-but-parsed", "list", "null", "long-number", "large"],
)
def test_a_hostile_config_file_is_refused_in_one_line(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_config_that_is_no_file_is_not_read(tmp_path, make):
    make(tmp_path / "config.json")
    assert "is not a regular file" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN3 | {"num_hidden_layers": 10**12}, "num_hidden_layers: input should be less than or equal to 1024"),
        (QWEN3 | {"num_experts": 10**9}, "num_experts: input should be less"),
        (QWEN3 | {"num_labels": 10**9}, "num_labels: input should be less"),
        (QWEN3 | {"hidden_size": "x" * 10**5}, "hidden_size: input should be a valid integer"),
        (QWEN3 | {"rms_norm_eps": float("nan")}, "rms_norm_eps: input should be a finite number"),
        (QWEN3 | {"quantization_config": [1]}, "quantization_config must be a mapping"),
        (QWEN3 | {"rope_parameters": {"rope_theta": "x"}}, "rope_theta must be a positive number"),
        (QWEN3 | {"rope_parameters": YARN | {"factor": 0}}, "factor must be a positive number"),
        (QWEN3 | {"rope_parameters": YARN | {"attention_factor": float("inf")}}, "attention_factor must be a"),
        (DEEPSEEK | {"v_head_dim": None}, "v_head_dim"),
    ],
)
def test_a_hostile_value_is_refused_in_one_line(tmp_path, config, message):
    fill(tmp_path, config=config)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_a_tokenizers_files_have_the_same_limits(tmp_path, name):
    (tmp_path / name).write_text('{"a":' * 200_000)
    with pytest.raises(UserError, match=f"{name} is nested"):
        check_tokenizer_files(tmp_path)


def test_end_tokens_are_numbers():
    assert [end_tokens({"eos_token_id": given}) for given in (None, 0, [1, 2])] == [[], [0], [1, 2]]
    for given in ("</s>", [[1]], 1.5):
        with pytest.raises(UserError, match="eos_token_id must be"):
            end_tokens({"eos_token_id": given})


@pytest.mark.parametrize("typed", [{}, QWEN3])
def test_a_folder_with_only_an_adapter_is_named_as_such(tmp_path, typed):
    fill(tmp_path, "adapter_config.json", "adapter_model.safetensors")
    assert "holds a PEFT adapter" in refusal(tmp_path, config=typed)


@pytest.mark.parametrize("place", ["adapter_config.json", "lora_adapter/adapter_config.json"])
def test_a_base_with_its_adapter_is_refused(tmp_path, place):
    fill(tmp_path, "model.safetensors", place)
    with pytest.raises(UserError, match="holds a PEFT adapter"):
        weight_files(tmp_path)


def test_weights_that_are_not_read_are_named(tmp_path, caplog):
    fill(tmp_path, "training_args.bin", "optimizer.pt", "pytorch_model.bin")
    with pytest.raises(UserError, match=r"checkpoint\. pytorch_model\.bin cannot be read"):
        weight_files(tmp_path)
    fill(tmp_path, "model.safetensors", "tuned.safetensors", "checkpoint-5/adapter_config.json")
    assert weight_files(tmp_path) == [tmp_path / "model.safetensors"]
    assert "and not from checkpoint-5, pytorch_model.bin, tuned.safetensors." in caplog.text


def test_a_stale_index_gives_way_to_a_single_file(tmp_path, caplog):
    fill(tmp_path, "model.safetensors", index={"weight_map": {"a": "gone.safetensors"}})
    assert (weight_files(tmp_path), caplog.text) == ([tmp_path / "model.safetensors"], "")


@pytest.mark.parametrize(
    ("places", "message"),
    [([], "needs a weight_map"), ({"a": "../x.safetensors"}, "no file inside it"), ({"a": "b"}, "It lacks b")],
)
def test_an_index_that_leads_nowhere_is_refused(tmp_path, places, message):
    fill(tmp_path, index={"weight_map": places})
    with pytest.raises(UserError, match=message):
        weight_files(tmp_path)
