"""The quantizer and the expert GEMMs on their own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.models import QWEN3, random_model
from benchmarks.tables import Row
from benchmarks.timing import bandwidth, kernel_seconds
from nvfp4_rl.backends.operands import ExpertRows, Scaled
from nvfp4_rl.backends.selection import select_backend
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.distributed.dispatch import Dispatch
from nvfp4_rl.distributed.world import World
from nvfp4_rl.model.experts import Experts
from nvfp4_rl.model.projection import QuantizedProjection
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme


def quantizer(world: World) -> Iterator[Row]:
    backend = select_backend(world.device)
    x = torch.randn(65536, 2048, dtype=torch.bfloat16, device=world.device)
    for name, scheme in (("plain", NVFP4Scheme()), ("four-over-six", NVFP4Scheme("mse", 256))):
        floor = sum(part.nbytes for part in [x, *formats.to_parts(backend.quantize(x, scheme))]) / bandwidth()
        seconds = kernel_seconds(partial(backend.quantize, x, scheme))
        yield {"65,536 x 2,048": name, "us": seconds * 1e6, "floor us": floor * 1e6, "x floor": seconds / floor}


@torch.no_grad()
def experts(world: World) -> Iterator[Row]:
    """Each side's outer scales are applied by its SwiGLU and its combine, so those are timed with the GEMMs."""
    backend = select_backend(world.device)
    one_layer = QWEN3 | {"num_hidden_layers": 1, "vocab_size": 128}
    sides = [random_model(world, one_layer, p).decoder.layers[0].mlp.experts for p in (BF16, Precision())]
    for tokens in (8, 32, 64, 128, 512, 8192):
        x = torch.randn(tokens, 2048, dtype=torch.bfloat16, device=world.device)
        chosen, probs = backend.route(torch.randn(tokens, 128, device=x.device), 8, normalize=True)
        dispatch = Dispatch(backend, chosen, 128, world.alone.ep)
        gemms = [_gemm_seconds(side, x, probs, dispatch.layout) for side in sides]
        whole = [kernel_seconds(partial(side, x, probs, dispatch)) for side in sides]
        yield {
            "tokens": tokens,
            "BF16 us": gemms[0] * 1e6,
            "NVFP4 us": gemms[1] * 1e6,
            "speed-up": gemms[0] / gemms[1],
            "with gather and quantizers": whole[0] / whole[1],
        }


def _gemm_seconds(module: Experts, x: torch.Tensor, probs: torch.Tensor, layout: ExpertRows) -> float:
    rows = x[layout.source]
    gate_up = _gemm_alone(module.linear_fc1, rows, layout)
    down = _gemm_alone(module.linear_fc2, rows[:, :768].contiguous(), layout)
    backend = module.backend
    return kernel_seconds(lambda: (backend.swiglu(gate_up()), backend.combine(down(), layout.rows, probs)))


def _gemm_alone(projection: Any, rows: torch.Tensor, layout: ExpertRows) -> Callable[[], Scaled]:
    """Return the projection's GEMM, on operands that are made beforehand."""
    backend = projection.backend
    if not isinstance(projection, QuantizedProjection):
        return lambda: Scaled(backend.grouped_matmul(rows, projection.weight, layout.offsets))
    assert projection.quantization.activations
    q = backend.quantize(rows, projection.quantization.activations)
    operand = backend.gemm_operand(q, None, projection.packed.for_rows(layout), rows.dtype)
    return partial(projection.packed.multiply, operand, layout)
