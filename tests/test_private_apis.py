"""What we use of our dependencies beyond their promises. Each use stands in one module, which says so.

Where a test elsewhere runs the use on a CPU already, `HOMES` names that test.
"""

import ast
import faulthandler
import inspect
import os
import re
import resource
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from nvfp4_rl.backends.gpu import attention_backward
from nvfp4_rl.backends.gpu.hopper import Hopper
from nvfp4_rl.backends.gradients import accumulator, for_autograd
from nvfp4_rl.backends.operands import Attended, Softmax
from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.distributed import transport
from nvfp4_rl.distributed.world import Rendezvous
from nvfp4_rl.jobs.rehearse.collectives import _Twins
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from nvfp4_rl.train.megatron_internals import gradient_buffers, reduced_span
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.trainer import Trainer
from tests import forked
from tests.backends.test_attention import sequences_of
from tests.helpers import assert_near
from tests.models import random_model
from tests.processes import ROOT

PACKAGE = ROOT / "nvfp4_rl"
HOMES = {
    "_flash_attention_backward": "backends/gpu/attention_backward.py",
    "_scaled_dot_product_cudnn_attention_backward": "backends/gpu/attention_backward.py",
    "_get_model_param_range_map": "train/megatron_internals.py",
    "model_param_gbuf_map": "train/megatron_internals.py",
    "chained_optimizers": "train/megatron_internals.py",
    "is_stub_optimizer": "train/megatron_internals.py",
    "grad_data": "train/megatron_internals.py",
    "grad_added_to_main_grad": "backends/gradients.py",
    "zero_out_wgrad": "backends/gradients.py",
    "allreduce": "backends/gradients.py",  # tests/train/test_layouts.py
    "ProcessGroupNCCL": "distributed/transport.py",
    "ProcessGroupNCCL2": "distributed/transport.py",
    "_timeout": "distributed/transport.py",
    "_prepare": "launch/privacy.py",  # tests/launch/test_local.py
    "_unpickler": "patches/object_collectives.py",  # tests/distributed/test_world.py
    "create_group": "distributed/shared_groups.py",  # tests/distributed/test_world.py
    "ProcessGroupGloo": "distributed/transport.py",  # tests/jobs/test_overlap.py
    "_sync_sub_optimizers_state_to_hdo": "patches/adam_state.py",  # tests/train/test_adam_state.py
    "_SelectorTransport": "patches/collected_transports.py",  # tests/patches/test_collected_transports.py
    "_getframe": "patches/cpu_tensor_methods.py",
    "_version": "integrations/stock_modules.py",  # tests/integrations/test_stock_spec.py
    "_quantizer": "integrations/te_quantizer.py",
    "sympy_numeric_eq": "envs/math/sympy_grader.py",  # tests/envs/test_math_grading.py
    "get_pct_val": "envs/math/sympy_grader.py",  # tests/envs/test_math_grading.py
    "parse_expr": "envs/math/sympy_grader.py",  # tests/envs/test_equivalence.py
}
OUR_OWN = {"_locations", "_keys", "_asked", "_owner", "_states", "_is_for_own_loop", "_trains"}
OUR_OWN |= {"_make", "_replace", "_asdict", "_exit"}  # public in Python

ALSO_OUR_OWN = {"_timeout", "_prepare"}  # on `self`, these are not the libraries'

FLASH_BACKWARD = (
    "aten::_flash_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, "
    "Tensor logsumexp, Tensor cum_seq_q, Tensor cum_seq_k, SymInt max_q, SymInt max_k, float dropout_p, "
    "bool is_causal, Tensor rng_state, Tensor unused, *, float? scale=None, SymInt? window_size_left=None, "
    "SymInt? window_size_right=None"
)


def private_uses(source):
    """Yield the names of `HOMES`, and those with an underscore that are imported or taken from another object."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            is_private = re.match("_[^_]", node.attr)
            if (node.attr in HOMES and node.attr not in ALSO_OUR_OWN) or (is_private and not is_own):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = ast.unparse(node.args[1]).strip("'")
            if name in HOMES or re.match("_[^_]", name):
                yield name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from re.findall(r"\b_[^_\W]\w*", ast.unparse(node))


def test_each_stands_in_one_module():
    found = set()
    for folder, _, names in PACKAGE.walk(follow_symlinks=True):
        for path in (folder / name for name in names if name.endswith(".py")):
            module = str(path.relative_to(PACKAGE))
            found |= {(name, module) for name in private_uses(path.read_text()) if name not in OUR_OWN}
    assert found == set(HOMES.items())


def test_flash_attentions_backward_takes_what_we_give_it():
    schema = str(torch.ops.aten._flash_attention_backward.default._schema)
    assert re.fullmatch(re.escape(FLASH_BACKWARD) + r"(, [^,=]+=[^,]+)*\) -> \(Tensor, Tensor, Tensor\)", schema)
    q = torch.empty(16, 4, 32, dtype=torch.bfloat16, device="meta")
    k = q.new_empty(16, 2, 32)
    starts = q.new_empty(3, dtype=torch.int32)
    out, log_sum, rng_state, *_ = torch.ops.aten._flash_attention_forward(
        q, k, k, starts, starts, 9, 9, 0.0, True, False
    )
    # Our own forward stands in for this one, and its backward makes up the generator's state.
    assert (log_sum.shape, log_sum.dtype) == ((4, 16), torch.float32)
    assert (rng_state.shape, rng_state.dtype) == ((2,), torch.uint64)
    sequences = sequences_of([9, 7], [9, 7], q.device)
    grads = Hopper(q.device).attention_gradients(out, q, k, k, Attended(out, log_sum), sequences, Softmax(1))
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


def test_cudnns_backward_takes_what_we_give_it(monkeypatch):
    monkeypatch.delattr(attention_backward, "_flash_backward")
    q = torch.empty(5000, 4, 32, dtype=torch.bfloat16, device="meta")
    k = q.new_empty(5000, 2, 32)
    heads_first = [x.transpose(0, 1)[None] for x in (q, k, k)]
    _, theirs, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*heads_first, None, True)
    assert (theirs.shape, theirs.dtype) == ((1, 4, 5000, 1), torch.float32)
    log_sum = theirs[0, :, :, 0]
    sequences = sequences_of([4096, 904], [4096, 904], q.device)
    grads = Hopper(q.device).attention_gradients(q, q, k, k, Attended(q, log_sum), sequences, Softmax(1))
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


def binds(function, *arguments):
    """Say whether the bindings take these arguments. A child calls them: without a GPU, the call may abort."""
    if not (child := os.fork()):
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            function(*arguments)
        finally:
            os._exit(int(sys.exc_info()[0] is TypeError))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != 1


@pytest.mark.no_gpu  # with one, tests/jobs/test_nccl.py runs the real thing
def test_an_nccl_back_end_is_built_and_used_as_gloos_is(monkeypatch):
    nccl = dist.ProcessGroupNCCL
    recorder = Mock(Options=nccl.Options)
    for name in [name for name, value in vars(dist).items() if value is nccl]:
        monkeypatch.setattr(dist, name, recorder)
    ranks, device = Rendezvous.alone(), torch.device("cuda", 3)
    transport._backend(ranks, device)
    store, rank, size, options, *given_device = recorder.call_args.args
    assert (type(options), options._timeout) == (nccl.Options, ranks.timeout)
    assert binds(nccl, *recorder.call_args.args)
    assert not binds(nccl, store, rank, size, "no options")
    assert given_device == ([device] if binds(nccl, store, rank, size, options, device) else [])
    for method in ("broadcast", "abort"):  # which the tests of overlap run with Gloo
        assert inspect.getattr_static(nccl, method) is inspect.getattr_static(dist.ProcessGroupGloo, method)


def test_the_rehearsals_ranks_replace_private_methods_that_a_process_group_has():
    replaced = {name for name in vars(_Twins) if re.match("_[^_]", name)} - {"_nothing"}
    assert replaced
    assert replaced <= set(dir(dist.ProcessGroup))


AMONG_TWINS = """
import torch
import torch.distributed as dist
from nvfp4_rl.jobs.rehearse.collectives import BACKEND

dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=2)
own, whole, swapped = torch.ones(2), torch.zeros(4), torch.zeros(4)
dist.all_gather_into_tensor(whole, own)
dist.all_to_all_single(swapped, whole)
dist.reduce_scatter_tensor(own, whole)
with dist._coalescing_manager():
    dist.all_gather_into_tensor(whole, own)
with dist._coalescing_manager():
    dist.reduce_scatter_tensor(own, whole)
assert swapped.tolist() == [1] * 4
"""
TENSORS_BETWEEN_RANKS = """
import torch
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world

with start_world(Rendezvous.of_job(), Parallel(), "cpu") as world:
    own = {"values": torch.full([2], world.rank, dtype=torch.bfloat16)}
    assert [each["values"].tolist() for each in world.gather([own])] == [[0, 0], [1, 1]]
    assert [each["values"].tolist() for each in world.exchange([(1 - world.rank, own)])] == [[1 - world.rank] * 2]
"""


def test_the_rehearsals_ranks_answer_under_the_names_that_pytorch_calls():
    forked.python("-c", AMONG_TWINS)


def test_tensors_pass_between_ranks_although_megatron_replaces_their_unpickling():
    forked.python("-c", TENSORS_BETWEEN_RANKS, ranks=2)


def test_the_spans_of_one_rank_are_its_whole_gradient_buffers(world):
    model = random_model(world)
    frozen = model.output_layer.weight.requires_grad_(False)
    trainer = Trainer(model, MicroBatchRunner(world, 64), Optimizer())
    for buffer in gradient_buffers(trainer.ddp):
        buffer.fill_(3.0)
    assert reduced_span(trainer.optimizer, frozen) is None
    for parameter in set(model.parameters()) - {frozen}:
        assert reduced_span(trainer.optimizer, parameter) == slice(0, parameter.numel())
        assert (parameter.main_grad == 3).all()


@pytest.mark.parametrize("has_second_use", [False, True])
def test_megatron_adds_autograds_gradient_only_for_a_weight_with_a_second_use(world, has_second_use):
    model = random_model(world)
    Trainer(model, MicroBatchRunner(world, 64), Optimizer())
    weight = model.output_layer.weight
    weight.zero_out_wgrad = has_second_use
    for_autograd(weight, accumulator(weight).add_(2.0))
    weight.backward(torch.ones_like(weight))
    assert weight.main_grad.unique().tolist() == [3.0 if has_second_use else 2.0]


@pytest.mark.no_gpu  # only a CPU's world is patched
def test_only_megatron_is_told_that_a_cpu_tensor_is_on_a_gpu(world):
    answers = [eval("x.type()", {"__name__": name, "x": torch.ones(1)}) for name in ("megatron.core", "another")]
    assert answers == ["torch.cuda.FloatTensor", "torch.FloatTensor"]


@pytest.mark.te
def test_transformer_engine_hands_our_quantizer_its_gemm_and_leaves_its_tensors_whole():
    from transformer_engine.pytorch.custom_recipes.gemm import custom_gemm
    from transformer_engine.pytorch.utils import clear_tensor_data

    from nvfp4_rl.integrations.te_quantizer import _RowQuantizer

    x = _RowQuantizer(NVFP4Scheme(), runs=None).quantize_impl(torch.randn(16, 64).bfloat16())
    weight = _RowQuantizer(NVFP4Scheme(), runs=1).quantize_impl(torch.randn(32, 64).bfloat16())
    bias = 10 * torch.randn(32)
    clear_tensor_data(weight)
    product = custom_gemm(weight, x, workspace=None, out_dtype=torch.float16, bias=bias)[0]
    assert product.dtype == torch.float16
    assert_near(product, x.dequantize(dtype=torch.float32) @ weight.dequantize(dtype=torch.float32).T + bias)


@pytest.mark.te
def test_transformer_engines_grouped_gemm_takes_the_arguments_that_our_patch_reads():
    from transformer_engine.pytorch.cpp_extensions import general_grouped_gemm

    names = list(inspect.signature(general_grouped_gemm).parameters)
    assert names[:3] == ["A", "B", "out"]
    assert {"grad", "bias", "use_bias", "m_splits"} <= set(names)
