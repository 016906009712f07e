"""The quantizer and the expert GEMMs on their own."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.models import QWEN3, random_model
from benchmarks.tables import Row
from benchmarks.timing import bandwidth, kernel_seconds
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.distributed.dispatch import Dispatch
from nvfp4_rl.distributed.world import World
from nvfp4_rl.kernels.combine import sum_rows
from nvfp4_rl.kernels.dequantize import gemm_operand
from nvfp4_rl.kernels.quantize import quantize_rows
from nvfp4_rl.kernels.routing import Groups, top_experts
from nvfp4_rl.kernels.swiglu import swiglu
from nvfp4_rl.model.experts import Experts
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme


def quantizer(world: World) -> Iterator[Row]:
    x = torch.randn(65536, 2048, dtype=torch.bfloat16, device=world.device)
    for name, scheme in (("plain", NVFP4Scheme()), ("four-over-six", NVFP4Scheme("mse", 256))):
        floor = sum(part.nbytes for part in [x, *formats.to_parts(quantize_rows(x, scheme))]) / bandwidth()
        seconds = kernel_seconds(partial(quantize_rows, x, scheme))
        yield {"65,536 x 2,048": name, "us": seconds * 1e6, "floor us": floor * 1e6, "x floor": seconds / floor}


@torch.no_grad()
def experts(world: World) -> Iterator[Row]:
    """Each side's outer scales are applied by its SwiGLU and its combine, so those are timed with the GEMMs."""
    one_layer = QWEN3 | {"num_hidden_layers": 1, "vocab_size": 128}
    sides = [random_model(world, one_layer, p).decoder.layers[0].mlp.experts for p in (BF16, Precision())]
    for tokens in (8, 32, 64, 128, 512, 8192):
        x = torch.randn(tokens, 2048, dtype=torch.bfloat16, device=world.device)
        dispatch = Dispatch(top_experts(torch.randn(tokens, 128, device=x.device), 8), 128, world.alone.ep)
        probs = torch.rand(tokens, 8, device=x.device)
        gemms = [_gemm_seconds(side, x, probs, dispatch.groups) for side in sides]
        whole = [kernel_seconds(partial(side, x, probs, dispatch)) for side in sides]
        yield {
            "tokens": tokens,
            "BF16 us": gemms[0] * 1e6,
            "NVFP4 us": gemms[1] * 1e6,
            "speed-up": gemms[0] / gemms[1],
            "with gather and quantizers": whole[0] / whole[1],
        }


def _gemm_seconds(module: Experts, x: torch.Tensor, probs: torch.Tensor, groups: Groups) -> float:
    rows = x[groups.source]
    inner = rows[:, :768].contiguous()
    linears = (module.linear_fc1, module.linear_fc2)
    if how := module.linear_fc1.quantization:
        (rows, scale1), (inner, scale2) = (
            gemm_operand(
                quantize_rows(operand, how.activations), None, linear.packed.outer_scale, groups.expert, x.dtype
            )
            for operand, linear in zip((rows, inner), linears, strict=True)
        )
        gate_up, down = (partial(linear.packed, offsets=groups.offsets, exact=True) for linear in linears)
    else:
        scale1 = scale2 = None  # type: ignore[assignment]
        gate_up, down = (
            partial(torch._grouped_mm, mat2=linear.weight.mT, offs=groups.offsets[1:]) for linear in linears
        )
    return kernel_seconds(lambda: (swiglu(gate_up(rows), scale1), sum_rows(down(inner), groups.rows, probs, scale2)))
