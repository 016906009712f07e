import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.config.precision import BF16
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.batch import pack
from nvfp4_rl.model.language_model import LanguageModel
from tests.helpers import assert_near
from tests.models import GRANITE, MIXTRAL, QWEN2, QWEN3, blueprint_for, random_tokens, reference_model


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
    ],
    ids=["qwen3-per-expert-sharded", "qwen3-stacked", "granite", "qwen2", "mixtral"],
)
@torch.no_grad()
def test_logits_equal_transformers(world, tmp_path, config, saving):
    reference = reference_model(config)
    reference.save_pretrained(tmp_path, **saving)
    sequences = [random_tokens(3), random_tokens(70)]
    expected = torch.cat([reference(torch.tensor([tokens])).logits[0] for tokens in sequences])

    tolerances = {torch.bfloat16: 0.08} | ({torch.float32: 1e-5} if world.device.type == "cpu" else {})
    for dtype, tolerance in tolerances.items():
        model = load(world, tmp_path, dtype=dtype)
        logits = model.logits(model(pack(sequences, world.device))[:, 0])
        assert_near(logits / model.logit_temperature(logits.new_ones(1)), expected, tolerance)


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


def test_a_truncated_file_is_named(world, tmp_path):
    reference_model(QWEN3).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        load(world, tmp_path)
