"""Stock Megatron's layers on Transformer Engine, with our experts, against our own layers."""

import pytest
import torch

import nvfp4_rl.te
from nvfp4_rl.checkpoint.megatron import load_megatron, save_megatron
from nvfp4_rl.config.precision import BF16
from nvfp4_rl.model.batch import pack
from tests.helpers import assert_near, randn
from tests.models import MIXED, QWEN3, blueprint_for, random_model, random_tokens
from tests.processes import records, train

pytestmark = [pytest.mark.gpu, pytest.mark.te]
ALL_EXPERTS = QWEN3 | {"num_experts_per_tok": 4}  # so that no rounding can change a token's experts


def twins(world, folder, precision, **options):
    from nvfp4_rl.integrations.te_model import TELanguageModel

    save_megatron(ours := random_model(world, ALL_EXPERTS, precision), folder)
    stock = TELanguageModel(blueprint_for(world, ALL_EXPERTS, precision, exact=False, **options), world.pg_collection)
    load_megatron(stock, folder)
    return ours, stock


@pytest.mark.parametrize("recompute", [False, True])
def test_unquantized_it_is_the_same_model(world, tmp_path, recompute):
    batch, upstream = pack([random_tokens(70), random_tokens(9)], world.device), randn(79, 1, 128, device="cuda")
    results = []
    for model in twins(world, tmp_path, BF16, recompute=recompute):
        (hidden := model(batch)).backward(upstream)
        grads = {
            weight.name: module.weight.grad for weight, module in model.named_weights() if weight.layer is not None
        }
        results.append(grads | {"hidden": hidden})
    assert results[0].keys() == results[1].keys()
    for name, expected in results[0].items():
        assert_near(results[1][name], expected, 0.05)


@pytest.mark.parametrize("layer", [0, 1], ids=["nvfp4", "bf16-and-fp8"])
def test_its_experts_follow_the_policy(world, tmp_path, layer):
    ours, stock = (model.decoder.layers[layer].mlp for model in twins(world, tmp_path, MIXED))
    x = randn(50, 128, device="cuda")
    actual = stock(x[:, None])[0][:, 0]
    assert_near(actual, ours(x, pack([[0] * 50], world.device)), [0.05, 0.015][layer])  # BF16's would be 0.2 and 0.04


def test_the_public_spec_builds_a_stock_gpt_model(world):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 3, "hidden_size": 128, "num_attention_heads": 4, "moe_ffn_hidden_size": 64}
    swiglu = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "add_bias_linear": False}
    config = TransformerConfig(
        **sizes, **swiglu, num_moe_experts=4, moe_layer_freq=[0, 1, 1], bf16=True, params_dtype=torch.bfloat16
    )
    model = GPTModel(config, nvfp4_rl.te.layer_spec(config), 128, 64, position_embedding_type="rope").cuda().bfloat16()
    tokens = torch.randint(128, (2, 32), device="cuda")
    model(tokens, None, None, labels=tokens).mean().backward()
    projections = [layer.mlp.experts.linear_fc1 for layer in model.decoder.layers[1:]]
    assert [hasattr(projection, "packed") for projection in projections] == [True, False]  # the last layer is BF16
    assert all(0 < projection.weight.grad.norm() < torch.inf for projection in projections)


def test_a_run_on_it_saves_and_resumes(tmp_path):
    settings = ["launch.device=cuda", "trainer.spec=transformer_engine", "rollout.exact=false"]
    assert "trained with FusedAdam from transformer_engine" in train(tmp_path, *settings, "steps=2").stdout
    assert "Resuming" in train(tmp_path, *settings).stdout
    assert all(0 < row["logprob_gap_mean"] < 0.1 and row["grad_norm"] > 0 for row in records(tmp_path))
