"""Keys or values in FP8, with a power of two as the scale of each token and head. No token depends on another.

A cache is uint8 `[slots, heads, size + 2]`, but that shape holds only from page to page. Within a page each head's
bytes lie together, so that a kernel fetches them in one piece: first all tokens' codes, then their BF16 scales.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4_rl.families.mixers import PAGE, SCALE_BYTES
from nvfp4_rl.quant import fp8
from nvfp4_rl.quant.minifloat import E4M3_MAX, divide


def is_fp8(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def empty(shape: Sequence[int], device: torch.device) -> Tensor:
    """Allocate one with room for `[..., tokens, heads, size]`."""
    *parts, tokens, heads, size = shape
    return torch.empty(*parts, -(-tokens // PAGE) * PAGE, heads, size + SCALE_BYTES, dtype=torch.uint8, device=device)


def write(cache: Tensor, slots: Tensor, x: Tensor) -> None:
    """Store `[T, heads, size]`."""
    q = fp8.by_powers_of_two(x.flatten(0, 1))
    codes, scales = _parts(cache)
    codes[slots // PAGE, slots % PAGE] = q.codes.view(torch.uint8).view(x.shape)
    scales[slots // PAGE, slots % PAGE] = divide(q.amax, E4M3_MAX, x.device).bfloat16().view(x.shape[:2])


def read(cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    codes, scales = (part[slots // PAGE, slots % PAGE] for part in _parts(cache))
    return (codes.view(torch.float8_e4m3fn).bfloat16() * scales[..., None]).to(dtype)


def rounded(x: Tensor) -> Tensor:
    """Return what a cache would give back. The gradient passes straight through."""
    values = fp8.by_powers_of_two(x.detach().flatten(0, 1)).dequantize(torch.bfloat16).view(x.shape)
    return values + (x - x.detach())


def _parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of the codes `[pages, PAGE, heads, size]` and of the scales `[pages, PAGE, heads]`."""
    slots, heads, width = cache.shape
    size = width - SCALE_BYTES
    codes, scales = cache.view(slots // PAGE, heads, -1).split([PAGE * size, PAGE * SCALE_BYTES], 2)
    return codes.unflatten(2, (PAGE, size)).transpose(1, 2), scales.view(torch.bfloat16).transpose(1, 2)
