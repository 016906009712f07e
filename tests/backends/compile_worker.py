"""Compile a back end's kernels for one chip, at Qwen3-30B-A3B's widths, on a machine with no GPU and no CUDA toolkit.

The product's own launch code runs on CPU tensors that pose as CUDA ones. Each kernel is compiled, and none is run.
"""

import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.cuda import compiling, launching
from nvfp4_rl.backends.differentiable import combine, swiglu
from nvfp4_rl.backends.gpu.hopper import Hopper
from nvfp4_rl.backends.operands import (
    DeltaRule,
    Rotary,
    RowWeights,
    Scaled,
    ScoreGradients,
    Sequences,
    Softmax,
    Truncation,
)
from nvfp4_rl.backends.selection import GPU_BACKENDS
from nvfp4_rl.backends.triton.quantize import fake_quantize
from nvfp4_rl.families.mixers import GatedDeltaNet
from nvfp4_rl.families.spec import Clamp, MoE, SigmoidRouter
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.fp8 import FP8Scheme
from nvfp4_rl.quant.input_profile import random_profile
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # for one program, by NVIDIA's programming guide
TENSOR_MEMORY_COLUMNS = 512
HIDDEN, EXPERT_SIZE, EXPERTS, VOCABULARY = 2048, 768, 128, 151936
SCHEMES = (NVFP4Scheme("mse", 256), FP8Scheme())


def pose_for_triton(chip, compiled):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = launch(function, *args, warmup=True, **kwargs)
        name = f"{function.__module__}.{function.__name__}".removeprefix("nvfp4_rl.backends.triton.")
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_KIB[chip] << 10, name
        assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, name
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]), name
        if name == "attention._attention_kernel":  # another width would sum the inner dimension in another order
            assert set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])) <= {"2"}
        instructions = re.findall(r"(?:tcgen05\.mma|wgmma\.mma_async|mma\.sync)\S*", kernel.asm["ptx"])
        compiled[name] = sorted({*instructions, *compiled.get(name, [])})

    triton.JITFunction.run = compile_only


def pose_for_humming(chip, compiled):
    import humming.device
    import humming.ops.gemm
    import humming.utils.cuda
    from humming.kernel.humming import HummingKernel
    from humming.kernel.repack_weight import RepackWeightKernel
    from humming.utils.smem import estimate_smem_size_config

    def record(kernel, **_):
        kernel.kernel_id = 0
        if isinstance(kernel, HummingKernel):  # which is its own three configs
            assert estimate_smem_size_config(kernel, kernel, kernel) <= SHARED_KIB[chip] << 10
        assert Path(kernel.kernel_filename).read_bytes()
        compiled.append(type(kernel).__name__)

    card = SimpleNamespace(
        index=0,
        is_ppu=False,
        sm_major=chip // 10,
        sm_minor=chip % 10,
        sm_version=chip,
        sm_count=132,
        max_registers_per_sm=65536,
        max_threads_per_sm=1536 if chip in (89, 120) else 2048,
        max_threads_per_block=1024,
        max_smem_size=SHARED_KIB[chip] << 10,
    )
    from_pip = [tree for tree in humming.utils.cuda.find_all_cuda_paths() if tree["source"] == "pypi"]
    humming.utils.cuda.find_all_cuda_paths = lambda: from_pip
    humming.device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda _: card)
    humming.ops.gemm.launch_kernel = lambda inputs, **_: inputs.new_zeros(len(inputs), HIDDEN)
    HummingKernel.register_kernel = RepackWeightKernel.__call__ = record
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = lambda _: nullcontext()
    torch.Tensor.get_device = lambda _: 0


def pose_for_cuda(chip, compiled):
    def compile_only(kernel, *_):
        assert chip == 90
        if kernel not in compiled:
            compiled[kernel] = compiling.compile_text(compiling.source(kernel.name, kernel.constants))[1]

    launching.Kernel.launch = compile_only
    launching.processors = lambda: 132


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def unpaged(tokens):
    return Sequences(int32(0, tokens), int32(tokens), [tokens], key_starts=int32(0, tokens), keys=[tokens])


def forward_and_backward(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def attention_kernels(backend):
    rotary = Rotary(torch.zeros(4, 128), 128, bf16(128), bf16(128), 1e-6)
    q, k, v = backend.split_heads(bf16(32, 4, 10, 128), torch.zeros(32, dtype=torch.int32), rotary)
    forward_and_backward(q, k, v)
    for size in (128, 32) if isinstance(backend, Hopper) else (128,):  # its own kernel does not take heads of 32
        q, k, v = (each[..., :size].contiguous() for each in (q, k, v))
        backend.attention(q, k, v, unpaged(32), Softmax(1.0))
        for count in (1, 4, 32):
            backend.attention(
                q[:count], k, v, Sequences(int32(0, count), int32(32), [count], int32(*range(128))[None]), Softmax(1.0)
            )


def fp8_kernels(backend):
    """At the heads of Qwen3-30B-A3B, Granite and Qwen3.5."""
    for size in (128, 64, 256):
        rotary = Rotary(torch.zeros(4, size), size, bf16(size), bf16(size), 1e-6)
        cache = fp8_cache.empty((64, 4, size), "cpu")
        slots = torch.zeros(32, dtype=torch.int32)
        q = backend.split_heads_into(bf16(32, 4, 10, size), slots, rotary, cache, cache, slots)
        for count in (1, 4, 32) if size == 128 else (1, 32):
            paged = Sequences(int32(0, count), int32(32), [count], int32(*range(128))[None])
            backend.attention(q[:count], cache, cache, paged, Softmax(1.0))
    for rows, outputs, inputs in [(1, 5120, HIDDEN), (32, HIDDEN, 4096), (64, 5120, 2880), (200, 48, HIDDEN)]:
        weight = formats.empty(outputs, inputs, outputs, FP8Scheme(), backend.device)
        backend.fp8_matmul(bf16(rows, inputs), weight, torch.bfloat16, onto=bf16(rows, outputs))


def hybrid_kernels(backend):
    """At the widths of Qwen3.5-35B-A3B, and then of gpt-oss."""
    net = GatedDeltaNet(heads=32, key_heads=16, key_size=128, value_size=128, taps=4)
    backend.delta_rule(
        bf16(16, net.inputs), DeltaRule(net, bf16(8192, 4), torch.zeros(32), bf16(32)), unpaged(16), None
    )
    forward_and_backward(backend.gate(bf16(16, 4096), bf16(16, 4096), by_silu=True))
    paged = Sequences(int32(0, 1), int32(16), [1], int32(*range(128))[None])
    for heads, kv_heads, size, softmax in [
        (16, 2, 256, Softmax(1.0)),
        (64, 8, 64, Softmax(1.0, 128, bf16(64))),
        (64, 8, 64, Softmax(1.0, None, bf16(64))),
    ]:
        for count, sequences in ((16, unpaged(16)), (1, paged)):
            backend.attention(bf16(count, heads, size), *bf16(2, 16, kv_heads, size), sequences, softmax)
    backend.add_bias(Scaled(bf16(1, 5760), torch.ones(1)), bf16(32, 5760), int32(0))
    backend.activated_operand(Scaled(bf16(1, 5760)), SCHEMES[0], RowWeights(torch.ones(1), int32(0)), Clamp(7.0, 1.702))
    forward_and_backward(swiglu(backend, Scaled(bf16(1, 5760)), Clamp(7.0, 1.702)))


def latent_attention_kernels(backend):
    """At DeepSeek-V3's widths."""
    backend.matmul_by_head(bf16(1, 128, 128), bf16(128, 128, 512).mT)
    backend.matmul_by_head(bf16(128, 128, 128), bf16(128, 128, 512).mT)
    backend.latent_attention(bf16(64, 128, 576), bf16(64, 576), 512, unpaged(64), 1.0)
    paged = Sequences(int32(0, 1), int32(64), [1], int32(0)[None])
    backend.latent_attention(bf16(1, 128, 576), bf16(64, 576), 512, paged, 1.0)


def token_kernels(backend):
    backend.matmul(bf16(16, HIDDEN), bf16(5120, HIDDEN), torch.bfloat16, onto=bf16(16, 5120))
    backend.matmul(bf16(1, HIDDEN), bf16(EXPERTS, HIDDEN), torch.float32)
    backend.matmul(bf16(1024, HIDDEN), bf16(5120, HIDDEN), torch.float32)
    forward_and_backward(backend.rms_norm(bf16(16, HIDDEN), bf16(HIDDEN), 1e-6))
    logits, tokens, ones = torch.zeros(1, VOCABULARY), torch.zeros(1, dtype=torch.int64), torch.ones(1)
    backend.truncate(logits, ones, Truncation(int32(0), ones.double(), int32(0)))
    backend.sample(logits, ones, tokens, int32(0))
    backend.score(logits, tokens, ones)
    backend.logit_gradient(logits, ScoreGradients(tokens, ones, ones, ones, ones, ones), torch.bfloat16)


def expert_kernels(backend):
    chosen, probs = backend.route(torch.zeros(2, EXPERTS), 8, normalize=True)
    by_groups = MoE(EXPERTS, 8, EXPERT_SIZE, True, sigmoid=SigmoidRouter(8, 4, 2.5))
    backend.route_by_sigmoid(torch.zeros(2, EXPERTS), torch.zeros(EXPERTS), by_groups)
    layout = backend.group_by_expert(chosen, EXPERTS)
    layout.source.zero_()  # no kernel has filled it
    weights = RowWeights(torch.ones(EXPERTS), layout.expert.zero_())
    backend.quantized_operand(bf16(2, HIDDEN), layout.source, SCHEMES[0], weights)
    backend.activated_operand(Scaled(bf16(16, 2 * EXPERT_SIZE), torch.ones(16)), SCHEMES[0], weights)
    backend.quantized_operand(bf16(2, HIDDEN), layout.source, None, weights)
    backend.activated_operand(Scaled(bf16(16, 2 * EXPERT_SIZE), torch.ones(16)), None, weights)
    search = NVFP4Scheme("mse", 256, search=True)
    backend.quantized_operand(bf16(2, HIDDEN), layout.source, search, weights)
    backend.quantize(bf16(2, HIDDEN), search, 1, random_profile(1, HIDDEN))
    fake_quantize(bf16(2, HIDDEN), SCHEMES[0], per_token=True)
    backend.grouped_matmul(bf16(16, EXPERT_SIZE), bf16(16, HIDDEN, EXPERT_SIZE), layout.offsets)
    backend.grouped_matmul(bf16(16, 200), bf16(16, HIDDEN, 200), layout.offsets)
    if not isinstance(backend, Hopper):  # on Hopper these are PyTorch's
        backend.grouped_matmul(bf16(1024, EXPERT_SIZE), bf16(2, HIDDEN, EXPERT_SIZE), layout.offsets)
        backend.grouped_input_gradient(bf16(1024, HIDDEN), bf16(2, HIDDEN, EXPERT_SIZE), layout.offsets)
    for scheme in SCHEMES:
        q = backend.quantize(bf16(2, HIDDEN), scheme)
        backend.gemm_operand(q, layout.source, weights, torch.bfloat16)
        backend.dequantize(q, None, torch.bfloat16)
    forward_and_backward(swiglu(backend, Scaled(bf16(16, 2 * EXPERT_SIZE), torch.ones(16))))
    forward_and_backward(combine(backend, Scaled(bf16(16, HIDDEN)), layout.rows, probs, onto=bf16(2, HIDDEN)))
    total = torch.zeros(1, HIDDEN, EXPERT_SIZE)
    backend.add_grouped_weight_gradient(total, bf16(16, HIDDEN), bf16(16, EXPERT_SIZE), layout.offsets)


def packed_gemms(backend, scheme, row_counts, experts=2, inputs=EXPERT_SIZE):
    """Each count of rows for one expert has a schedule of its own."""
    weights = backend.packed_weights((experts, HIDDEN, inputs), scheme, is_dense=experts == 1)
    for rows in row_counts:
        q = formats.empty(experts * rows, inputs, experts * rows, scheme, backend.device)
        met = RowWeights(weights.outer_scale, torch.zeros(experts * rows, dtype=torch.int32))
        weights(backend.gemm_operand(q, None, met, torch.bfloat16).values, int32(*range(0, experts * rows + 1, rows)))


if __name__ == "__main__":
    out, chip, *names = sys.argv[1:]
    triton_kernels, humming_kernels, cuda_kernels, by_format = {}, [], {}, {}
    pose_for_triton(int(chip), triton_kernels)
    pose_for_humming(int(chip), humming_kernels)
    pose_for_cuda(int(chip), cuda_kernels)
    torch.Tensor.is_cuda = property(lambda _: True)  # Humming asks
    for name in names:
        backend = GPU_BACKENDS[name](torch.device("cpu"))  # nothing runs, so the tensors may lie anywhere
        of_mixers = attention_kernels, fp8_kernels, hybrid_kernels, latent_attention_kernels
        for kernels in (*of_mixers, token_kernels, expert_kernels):
            kernels(backend)
        for scheme, *sizes in [
            (SCHEMES[0], (4, 12, 24, 128, 512)),
            (SCHEMES[0], (4, 64, 512), 1, 4096),
            (SCHEMES[1], (4, 512)),
        ]:
            humming_kernels.clear()
            packed_gemms(backend, scheme, *sizes)
            kind = type(scheme).__name__
            by_format[kind] = sorted({*humming_kernels, *by_format.get(kind, [])})
    reports = [(kernel.name, report) for kernel, report in cuda_kernels.items()]
    Path(out).write_text(json.dumps({"triton": triton_kernels, "humming": by_format, "cuda": reports}))
