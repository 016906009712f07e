import json

import pytest
import torch

from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.checkpoint.megatron import load_megatron, save_megatron
from nvfp4_rl.config.precision import BF16
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.batch import pack
from nvfp4_rl.model.language_model import LanguageModel
from tests import forked
from tests.helpers import assert_same_bits
from tests.models import DEEPSEEK, DENSE, GLM, QWEN2, QWEN3, blueprint_for, random_model, random_tokens, reference_model
from tests.processes import python_command, run


@pytest.mark.parametrize(
    ("config", "spec", "layout"),
    [
        (QWEN3, "local", {"expert_model_parallel_size": 2}),
        (QWEN3, "local", {"tensor_model_parallel_size": 2}),
        (DENSE, "local", {"tensor_model_parallel_size": 2}),
        (GLM, "local", {"expert_model_parallel_size": 2}),
        (DEEPSEEK, "local", {"expert_model_parallel_size": 2}),
        pytest.param(QWEN3, "te", {}, marks=[pytest.mark.gpu, pytest.mark.te]),
        pytest.param(DEEPSEEK, "te", {}, marks=[pytest.mark.gpu, pytest.mark.te]),
    ],
    ids=["expert-parallel", "tensor-parallel", "dense", "glm", "deepseek", "transformer-engine", "deepseek-on-te"],
)
def test_a_checkpoint_of_stock_megatron_gives_the_same_logits(world, tmp_path, config, spec, layout):
    reference_model(config).save_pretrained(tmp_path / "original")
    arguments = ("-m", "tests.checkpoint.stock_megatron", tmp_path, spec, json.dumps(layout))
    if spec == "te":
        run(python_command(*arguments))
    else:
        forked.python(*arguments, ranks=2)
    ours, expected = (LanguageModel(blueprint_for(world, config, BF16), world.pg_collection) for _ in range(2))
    load_megatron(ours, tmp_path / "stock")
    load_huggingface(expected, tmp_path / "original")
    batch = pack([random_tokens(30)], world.device)
    with torch.no_grad():
        assert_same_bits(*(model.logits(model(batch)[:, 0]) for model in (ours, expected)))


def test_a_checkpoint_of_another_architecture_is_refused(world, tmp_path):
    save_megatron(random_model(world, QWEN2), tmp_path)
    with pytest.raises(UserError) as error:
        load_megatron(random_model(world, QWEN3 | {"num_experts": 8}), tmp_path)
    assert "missing: decoder.layers.self_attention.q_layernorm.weight" in str(error.value)
    assert "decoder.layers.mlp.shared_experts.gate_weight" in str(error.value)
    assert "decoder.layers.mlp.router.weight is [2, 4, 128] instead of [2, 8, 128]" in str(error.value)
