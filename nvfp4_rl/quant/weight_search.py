"""The scale search for weights: block after block, each also making up for the errors of those before it.

This is GPTQ's error feedback, on the few directions of `input_profile.py`. The result is ordinary NVFP4. Every sum
has a fixed order, since another rounding in one block would change the rest of its row.
"""

import torch
from torch import Tensor

from nvfp4_rl.quant.input_profile import DIRECTIONS, PARTS
from nvfp4_rl.quant.minifloat import divide, encode_scale, unpack_e2m1
from nvfp4_rl.quant.nvfp4 import BLOCK, CACHED_VALUES, NVFP4Scheme, NVFP4Tensor, encode_rows


def encode(x: Tensor, amax: Tensor, scheme: NVFP4Scheme, profile: Tensor) -> NVFP4Tensor:
    """Quantize `[E * N, K]`, where each expert has its own `amax` and its own profile."""
    experts = x.unflatten(0, (len(amax), -1))
    together = len(experts) if x.is_cuda else max(1, CACHED_VALUES // (experts.shape[1] * BLOCK))
    groups = zip(experts.split(together), amax.split(together), profile.split(together), strict=True)
    codes, scales = zip(*(_encode_experts(*group, scheme) for group in groups), strict=True)
    return NVFP4Tensor(torch.cat(codes), torch.cat(scales), amax, scheme.bound)


def _encode_experts(weights: Tensor, amax: Tensor, profile: Tensor, scheme: NVFP4Scheme) -> tuple[Tensor, Tensor]:
    experts, rows, _ = weights.shape
    row_amax = amax.repeat_interleave(rows)
    step = divide(1.0, encode_scale(row_amax[:, None], scheme.peak), weights.device)
    carried = weights.new_zeros(experts, rows, DIRECTIONS, dtype=torch.float32)  # the error so far, by direction
    all_codes, all_scales = [], []
    for block, parts in zip(weights.split(BLOCK, 2), profile.float().unbind(1), strict=True):
        importance, spread, correction = parts.split(PARTS, 1)
        wanted = _add_product(block.float(), carried, correction)
        codes, scales = encode_rows(wanted.flatten(0, 1), row_amax, scheme, importance.expand_as(wanted).flatten(0, 1))
        decoded = (unpack_e2m1(codes) * scales.float()) * step
        carried = _add_product(carried, block - decoded.view_as(block), spread)
        all_codes.append(codes)
        all_scales.append(scales)
    return torch.cat(all_codes, 1), torch.cat(all_scales, 1)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return `total + left @ right`, adding one rounded product at a time."""
    for column, row in zip(left.split(1, 2), right.split(1, 1), strict=True):
        total = total + column * row
    return total
