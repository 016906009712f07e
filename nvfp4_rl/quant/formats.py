"""What the quantized formats have in common: `value = unscaled * amax / peak`, with `unscaled` exact in BF16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_rl.quant import fp8, nvfp4, weight_search
from nvfp4_rl.quant.fp8 import FP8Scheme, FP8Tensor
from nvfp4_rl.quant.minifloat import E2M1_MAX, E4M3_MAX
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme, NVFP4Tensor

Quantized = NVFP4Tensor | FP8Tensor
Scheme = NVFP4Scheme | FP8Scheme


def encode(x: Tensor, amax: Tensor, scheme: Scheme, profile: Tensor | None = None) -> Quantized:
    if isinstance(scheme, FP8Scheme):
        return fp8.encode(x, amax)
    return nvfp4.encode(x, amax, scheme) if profile is None else weight_search.encode(x, amax, scheme, profile)


def amax_of_runs(x: Tensor, runs: int) -> Tensor:
    """Return the largest magnitude in each of `runs` equal runs of rows."""
    if not len(x):
        return x.new_zeros(runs, dtype=torch.float32)
    low, high = torch.aminmax(x.reshape(runs, -1), dim=1)
    return torch.maximum(low.abs(), high.abs()).float()


def peak(q: Quantized) -> float:
    return E2M1_MAX * q.bound if isinstance(q, NVFP4Tensor) else E4M3_MAX


def unscaled(q: Quantized) -> Tensor:
    return nvfp4.unscaled(q) if isinstance(q, NVFP4Tensor) else q.codes.bfloat16()


def width(q: Quantized) -> int:
    return q.codes.shape[1] * (2 if isinstance(q, NVFP4Tensor) else 1)


def to_parts(q: Quantized) -> list[Tensor]:
    """Return the tensors to store or send, `amax` last. Collectives and indexing lack the FP8 type."""
    payload = [q.codes, q.scales] if isinstance(q, NVFP4Tensor) else [q.codes]
    return [*(part.view(torch.uint8) for part in payload), q.amax]


def from_parts(parts: Sequence[Tensor], scheme: Scheme) -> Quantized:
    if isinstance(scheme, NVFP4Scheme):
        codes, scales, amax = parts
        return NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), amax, scheme.bound)
    codes, amax = parts
    return FP8Tensor(codes.view(torch.float8_e4m3fn), amax)


def empty(rows: int, columns: int, runs: int, scheme: Scheme, device: torch.device) -> Quantized:
    """Allocate a quantized `[rows, columns]` matrix with `runs` entries in `amax`."""
    widths = (columns // 2, columns // BLOCK) if isinstance(scheme, NVFP4Scheme) else (columns,)
    payload = [torch.empty(rows, size, dtype=torch.uint8, device=device) for size in widths]
    return from_parts([*payload, torch.empty(runs, dtype=torch.float32, device=device)], scheme)
