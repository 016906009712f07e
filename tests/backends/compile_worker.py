"""Compile every GPU kernel for sm_90, at Qwen3-30B-A3B's widths, on a machine with no GPU and no CUDA toolkit.

The product's own launch code runs on CPU tensors that pose as CUDA ones. Each kernel is compiled, and none is run.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nvfp4_rl.backends.differentiable import combine, swiglu
from nvfp4_rl.backends.hopper.backend import Hopper
from nvfp4_rl.backends.operands import Rotary, RowWeights, Scaled, ScoreGradients, Sequences
from nvfp4_rl.families.spec import MoE, SigmoidRouter
from nvfp4_rl.quant.fp8 import FP8Scheme
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme

H100 = SimpleNamespace(
    index=0,
    is_ppu=False,
    sm_major=9,
    sm_minor=0,
    sm_version=90,
    sm_count=132,
    max_registers_per_sm=65536,
    max_threads_per_sm=2048,
    max_threads_per_block=1024,
    max_smem_size=232448,
)
HIDDEN, EXPERT_SIZE, EXPERTS, VOCABULARY = 2048, 768, 128, 151936
HOPPER = Hopper(torch.device("cpu"))  # nothing runs, so the tensors may lie anywhere
SCHEMES = (NVFP4Scheme("mse", 256), FP8Scheme())


def pose_as_hopper_for_triton(compiled):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = launch(function, *args, warmup=True, **kwargs)
        assert kernel.metadata.shared <= H100.max_smem_size
        compiled[f"{function.__module__}.{function.__name__}"] = len(kernel.asm["cubin"])

    triton.JITFunction.run = compile_only


def pose_as_hopper_for_humming(compiled):
    import humming.device
    import humming.ops.gemm
    import humming.utils.cuda
    from humming.kernel.humming import HummingKernel
    from humming.kernel.repack_weight import RepackWeightKernel

    def record(kernel, **_):
        kernel.kernel_id = 0
        compiled.setdefault(type(kernel).__name__, set()).add(Path(kernel.kernel_filename).read_bytes())

    from_pip = [tree for tree in humming.utils.cuda.find_all_cuda_paths() if tree["source"] == "pypi"]
    humming.utils.cuda.find_all_cuda_paths = lambda: from_pip
    humming.device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda _: H100)
    humming.ops.gemm.launch_kernel = lambda **_: None
    HummingKernel.register_kernel = RepackWeightKernel.__call__ = record
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = lambda _: nullcontext()
    torch.Tensor.get_device = lambda _: 0


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def forward_and_backward(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def attention_kernels():
    rotary = Rotary(torch.zeros(4, 128), 128, bf16(128), bf16(128), 1e-6)
    q, k, v = HOPPER.split_heads(bf16(16, 4, 10, 128), torch.zeros(16, dtype=torch.int32), rotary)
    forward_and_backward(q, k, v)
    HOPPER.attention(q, k, v, Sequences(int32(0, 16), int32(16), [16]), 1.0)
    HOPPER.attention(q[:1], k, v, Sequences(int32(0, 1), int32(16), [1], int32(*range(128))[None]), 1.0)


def latent_attention_kernels():
    """At DeepSeek-V3's widths."""
    HOPPER.matmul_by_head(bf16(1, 128, 128), bf16(128, 128, 512).mT)
    HOPPER.latent_attention(bf16(64, 128, 576), bf16(64, 576), 512, Sequences(int32(0, 64), int32(64), [64]), 1.0)
    paged = Sequences(int32(0, 1), int32(64), [1], int32(0)[None])
    HOPPER.latent_attention(bf16(1, 128, 576), bf16(64, 576), 512, paged, 1.0)


def token_kernels():
    HOPPER.matmul(bf16(16, HIDDEN), bf16(5120, HIDDEN), torch.bfloat16, onto=bf16(16, 5120))
    forward_and_backward(HOPPER.rms_norm(bf16(16, HIDDEN), bf16(HIDDEN), 1e-6))
    logits, tokens, ones = torch.zeros(1, VOCABULARY), torch.zeros(1, dtype=torch.int64), torch.ones(1)
    HOPPER.sample(logits, ones, tokens, int32(0))
    HOPPER.score(logits, tokens, ones)
    HOPPER.logit_gradient(logits, ScoreGradients(tokens, ones, ones, ones, ones, ones), torch.bfloat16)


def expert_kernels():
    chosen, probs = HOPPER.route(torch.zeros(2, EXPERTS), 8, normalize=True)
    by_groups = MoE(EXPERTS, 8, EXPERT_SIZE, True, sigmoid=SigmoidRouter(8, 4, 2.5))
    HOPPER.route_by_sigmoid(torch.zeros(2, EXPERTS), torch.zeros(EXPERTS), by_groups)
    layout = HOPPER.group_by_expert(chosen, EXPERTS)
    weights = RowWeights(torch.ones(EXPERTS), layout.expert)
    HOPPER.quantized_operand(bf16(2, HIDDEN), layout.source, SCHEMES[0], weights)
    HOPPER.activated_operand(Scaled(bf16(16, 2 * EXPERT_SIZE), torch.ones(16)), SCHEMES[0], weights)
    HOPPER.grouped_matmul(bf16(16, EXPERT_SIZE), bf16(16, HIDDEN, EXPERT_SIZE), layout.offsets)
    for scheme in SCHEMES:
        q = HOPPER.quantize(bf16(2, HIDDEN), scheme)
        HOPPER.gemm_operand(q, layout.source, weights, torch.bfloat16)
        HOPPER.dequantize(q, None, torch.bfloat16)
    forward_and_backward(swiglu(HOPPER, Scaled(bf16(16, 2 * EXPERT_SIZE), torch.ones(16))))
    forward_and_backward(combine(HOPPER, Scaled(bf16(16, HIDDEN)), layout.rows, probs, onto=bf16(2, HIDDEN)))
    total = torch.zeros(1, HIDDEN, EXPERT_SIZE)
    HOPPER.add_grouped_weight_gradient(total, bf16(16, HIDDEN), bf16(16, EXPERT_SIZE), layout.offsets)


def packed_gemms(scheme, row_counts, experts=2):
    """Each count of rows for one expert has a schedule of its own."""
    weights = HOPPER.packed_weights((experts, HIDDEN, EXPERT_SIZE), scheme)
    for rows in row_counts:
        weights(bf16(experts * rows, EXPERT_SIZE), int32(*range(0, experts * rows + 1, rows)))


if __name__ == "__main__":
    triton_kernels, humming_kernels = {}, {}
    pose_as_hopper_for_triton(triton_kernels)
    pose_as_hopper_for_humming(humming_kernels)
    torch.Tensor.is_cuda = property(lambda _: True)  # Humming asks
    attention_kernels()
    latent_attention_kernels()
    token_kernels()
    expert_kernels()
    packed_gemms(SCHEMES[0], (4, 12, 24, 128, 512))
    packed_gemms(SCHEMES[0], (4,), experts=1)
    packed_gemms(SCHEMES[1], (4, 512))
    counts = {name: len(cubins) for name, cubins in humming_kernels.items()}
    Path(sys.argv[1]).write_text(json.dumps({"triton": triton_kernels, "humming": counts}))
