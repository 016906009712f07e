"""The public layer spec, in Megatron's local layers. `test_te_spec.py` has it in Transformer Engine's."""

import inspect
import math
import re
import sys

import pytest
import torch
from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP

import nvfp4_rl.te
from benchmarks.stock_megatron import with_stock_optimizer
from examples.pretrain_with_megatron import additions
from nvfp4_rl.data.chat import byte_tokenizer
from nvfp4_rl.errors import UserError
from nvfp4_rl.integrations.stock_config import NEEDED_VALUES
from nvfp4_rl.model.projection import QuantizedProjection
from tests import forked
from tests.helpers import assert_near, assert_same_bits, randn
from tests.integrations.stock_layers import config_for, gpt_model, prepare
from tests.integrations.stock_worker import by_the_method
from tests.processes import ROOT, python_command, records, run

WORKER = ("-m", "tests.integrations.stock_worker")
EVERY_MLP = {"overrides": [{"match": "*.mlp", "format": "nvfp4"}]}


@pytest.fixture
def here(world, monkeypatch):
    prepare(world.device, monkeypatch.setattr)
    return world.device


def loss_of(model, device):
    tokens = torch.randint(128, (2, 17), generator=torch.Generator().manual_seed(0)).to(device)
    return model(tokens[:, :-1], None, None, labels=tokens[:, 1:])


def test_two_expert_ranks_compute_the_method(device):
    arguments = (*WORKER, "compare_with_the_method", device)
    if device.type == "cpu":
        result = forked.python(*arguments, ranks=2)
    else:
        result = run(python_command(*arguments, ranks=2, device="cuda"))
    assert "As the method" in result.stdout


@pytest.mark.parametrize("keys", [{"precision": "bf16"}, EVERY_MLP], ids=["bf16", "every-mlp"])
def test_checkpoints_are_stock_megatrons(here, tmp_path, keys):
    config = config_for(here, moe_router_topk=4)  # so that no rounding can change a token's experts
    ours, stock = gpt_model(config, here, **keys), gpt_model(config, here, get_gpt_decoder_block_spec(config, False))
    dist_checkpointing.save(ours.sharded_state_dict(), str(tmp_path))
    wanted = {key: shard for key, shard in stock.sharded_state_dict().items() if not key.endswith("_extra_state")}
    stock.load_state_dict(dist_checkpointing.load(wanted, str(tmp_path)), strict=False)
    theirs = dict(stock.named_parameters())
    for name, parameter in ours.named_parameters():
        if ".experts." in name:
            parts = [theirs[name.replace(".experts.", f".experts.local_experts.{each}.")] for each in range(4)]
            assert_same_bits(parameter, torch.stack(parts))
        else:
            assert_same_bits(parameter, theirs[name])
    if keys != EVERY_MLP:
        assert_near(loss_of(ours, here), loss_of(stock, here), 0.005)


def test_shared_experts_and_dense_layers_are_quantized_only_where_named(here):
    layers = gpt_model(config_for(here), here).decoder.layers
    for mlp in (layers[0].mlp, layers[1].mlp.shared_experts):
        assert type(mlp.linear_fc1).__module__.startswith("megatron.")
    layers = gpt_model(config_for(here), here, **EVERY_MLP).decoder.layers
    for mlp, first in ((layers[0].mlp, lambda pair: pair[0]), (layers[1].mlp.shared_experts, lambda out: out)):
        x = randn(20, 2, 128, device=here)
        weights = [mlp.linear_fc1.weight, mlp.linear_fc2.weight]
        wide = [tensor.detach().cpu().float().requires_grad_() for tensor in (x.flatten(0, 1), *weights)]
        out, expected = first(mlp(x)).flatten(0, 1), by_the_method(*wide)
        assert_near(out, expected, 0.06)  # unquantized, it is 0.2 away
        upstream = torch.randn_like(expected)
        grads = torch.autograd.grad(out, weights, upstream.to(out))
        for grad, wanted in zip(grads, torch.autograd.grad(expected, wide[1:], upstream), strict=True):
            assert_near(grad, wanted, 0.06)


def test_dense_layers_between_routed_ones_stay_bf16(here):
    layers = gpt_model(config_for(here, num_layers=4, moe_layer_freq=2), here).decoder.layers
    quantized = [any(isinstance(module, QuantizedProjection) for module in layer.modules()) for layer in layers]
    assert quantized == [True, False, True, False]


def test_weights_are_quantized_once_for_each_change(here, monkeypatch):
    model = gpt_model(config_for(here), here)
    projection = model.decoder.layers[1].mlp.experts.linear_fc1
    calls = []
    quantize = projection.quantize_as
    monkeypatch.setattr(projection, "quantize_as", lambda scheme: calls.append(1) or quantize(scheme))
    ddp, optimizer = with_stock_optimizer(model)
    for group in optimizer.param_groups:
        group["lr"] = 1e-2

    def assert_fresh_after_two_passes(count):
        for _ in range(2):
            loss_of(ddp, here).mean().backward()
        assert len(calls) == count
        assert_same_bits(projection.quantized.codes, quantize(projection.packed.scheme).codes)
        assert projection.packed.outer_scale.dtype == torch.float32

    assert_fresh_after_two_passes(1)
    first = projection.quantized.codes.clone()
    optimizer.step()
    assert_fresh_after_two_passes(2)
    assert not projection.quantized.codes.equal(first)
    projection.load_state_dict({"weight": torch.randn_like(projection.weight)})
    assert_fresh_after_two_passes(3)


@pytest.mark.parametrize("in_fp32", [True, False])
def test_gradients_reach_megatrons_buffers(here, in_fp32):
    model = gpt_model(config_for(here), here, **EVERY_MLP)
    mlps = [parameter for name, parameter in model.named_parameters() if ".linear_fc" in name]
    expected = torch.autograd.grad(loss_of(model, here).mean(), mlps)
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=in_fp32), model)
    for _ in range(2):
        loss_of(ddp, here).mean().backward()
    for parameter, grad in zip(mlps, expected, strict=True):
        assert_near(parameter.main_grad, 2 * grad.float())


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.float16, 64), (torch.bfloat16, 48)], ids=str)
def test_what_the_kernels_cannot_take_runs_in_plain_pytorch_and_says_so(here, recwarn, dtype, size):
    config = config_for(here, params_dtype=dtype, bf16=dtype == torch.bfloat16, moe_ffn_hidden_size=size)
    experts = gpt_model(config, here).decoder.layers[1].mlp.experts
    assert any("plain PyTorch" in str(warning.message) for warning in recwarn) == (here.type == "cuda")
    x = torch.randn(30, 128).to(here, dtype)
    out, _ = experts(x, torch.tensor([0, 0, 30, 0]), torch.ones(30, device=here))
    weights = (projection.weight[2].cpu().float() for projection in (experts.linear_fc1, experts.linear_fc2))
    assert out.dtype == dtype
    assert_near(out, by_the_method(x.cpu().float(), *weights), 0.06)


@pytest.mark.parametrize("name", [*NEEDED_VALUES, "activation_func"])
def test_options_that_change_the_arithmetic_are_refused(here, name):
    config = config_for(here)
    assert hasattr(config, name)
    setattr(config, name, 2)
    with pytest.raises(UserError, match=f"the layer spec needs {name}="):
        nvfp4_rl.te.layer_spec(config)


def test_a_scale_search_is_refused(here):
    with pytest.raises(UserError, match="has no scale_search"):
        nvfp4_rl.te.layer_spec(config_for(here), "nvfp4_search")


def test_every_option_that_stock_experts_read_is_accounted_for():
    honoured = {"hidden_size", "moe_ffn_hidden_size", "ffn_hidden_size", "num_moe_experts", "moe_router_topk"}
    honoured |= {"activation_func", "init_method", "output_layer_init_method"}
    only_with_refused_ones = {"fp4_recipe", "fp8_recipe", "use_fused_weighted_squared_relu"}
    same_arithmetic = {
        *("bias_activation_fusion", "bias_dropout_fusion", "use_te_activation_func", "use_transformer_engine_op_fuser"),
        *("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad", "moe_use_grouped_tensor"),
        *("fine_grained_activation_offloading", "offload_modules", "delay_offload_until_cuda_graph"),
        *("recompute_granularity", "recompute_modules", "deterministic_mode"),
    }
    read = set(re.findall(r"config\.(\w+)", inspect.getsource(TEGroupedMLP) + inspect.getsource(SequentialMLP)))
    assert len(read) > 30
    assert not read - NEEDED_VALUES.keys() - honoured - only_with_refused_ones - same_arithmetic


@pytest.mark.long
def test_the_hosts_logging_and_warnings_stay_as_they_were():
    program = """
import logging, warnings
import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

def settings():
    levels = [logging.getLogger(name).level for name in ("", "megatron", "torch.utils.cpp_extension")]
    return levels, logging.root.manager.disable, list(logging.root.handlers), list(warnings.filters)

swiglu = dict(gated_linear_unit=True, activation_func=torch.nn.functional.silu, add_bias_linear=False)
config = TransformerConfig(
    num_layers=2, hidden_size=64, num_attention_heads=2, num_moe_experts=2, transformer_impl="local", **swiglu
)
parallel_state.set_pipeline_model_parallel_rank(0)
before = settings()
import nvfp4_rl.te
nvfp4_rl.te.layer_spec(config)
print("Unchanged:", settings() == before)
"""
    assert "Unchanged: True" in run([sys.executable, "-c", program]).stdout


def test_the_examples_tokens_are_those_of_the_byte_tokenizer():
    for text in byte_tokenizer().batch_decode(additions(50)):
        assert re.fullmatch(r"\d\d\+\d\d=\d\d\d<\|end\|>", text)


def assert_rl_starts_from_what_was_learnt(folder):
    settings = [f"model.path={folder / 'stock'}", "pretrain.steps=0", "steps=1", "eval.prompts=4"]
    forked.train(folder / "rl", *settings, recipe="quickstart.yaml")
    (step,) = records(folder / "rl")
    assert step["logprob_gap_max"] == 0
    assert step["entropy"] < math.log(10)  # that of guessing a digit
    answers = [episode["response"] for episode in records(folder / "rl", "episodes") if episode["held_out"]]
    assert answers
    assert all(re.fullmatch(r"\d\d\d", answer) for answer in answers)


@pytest.mark.long
def test_rl_takes_the_examples_checkpoint(tmp_path):
    forked.python(*WORKER, "run_the_example", "cpu", tmp_path / "stock", 25, ranks=2)
    assert_rl_starts_from_what_was_learnt(tmp_path)


@pytest.mark.gpu
@pytest.mark.te
def test_the_example_as_it_is_run(tmp_path):
    example = ROOT / "examples/pretrain_with_megatron.py"
    run(python_command(example, tmp_path / "stock", "--steps", 100, ranks=2, device="cuda"))
    assert_rl_starts_from_what_was_learnt(tmp_path)
