"""Writing and reading the FP8 cache within a kernel. `backends/fp8_cache.py` has its layout."""

import triton
import triton.language as tl

from nvfp4_rl.backends.triton.dequantize import widen
from nvfp4_rl.backends.triton.quantize import e4m3_codes
from nvfp4_rl.families import mixers
from nvfp4_rl.quant import fp8

_PAGE = tl.constexpr(mixers.PAGE)
_SCALE_BYTES = tl.constexpr(mixers.SCALE_BYTES)
_LEAST, _GREATEST = tl.constexpr(127 + fp8.LEAST_EXPONENT), tl.constexpr(127 + fp8.GREATEST_EXPONENT)


@triton.jit
def head_start(slot: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Return where a head's bytes begin, in the page of `slot`."""
    return (slot.to(tl.int64) // _PAGE * HEADS + head) * (_PAGE * (SIZE + _SCALE_BYTES))


@triton.jit
def scale_exponent(amax: tl.tensor) -> tl.tensor:
    """Return the scale's, with its bias. 448 is 1.75 times 2^8, so a mantissa above 1.75 must carry."""
    return tl.minimum(tl.maximum((amax.to(tl.int32, bitcast=True) + 0x1FFFFF >> 23) - 8, _LEAST), _GREATEST)


@triton.jit
def encode(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return e4m3_codes(x * (254 - exponent << 23).to(tl.float32, bitcast=True))


@triton.jit
def scales_of(head_ptr: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return a pointer to the bits of a head's scales."""
    return (head_ptr + _PAGE * SIZE).to(tl.pointer_type(tl.int16))


@triton.jit
def load_page(
    head_ptr: tl.tensor, first: tl.tensor, exists: tl.tensor, COLUMNS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Return some columns of a head's page in FP32. Tokens that do not exist get a scale of 0.

    It loads words. Were it to load bytes, Triton would give `tl.dot` another order of sums on some chips.
    """
    token = tl.arange(0, _PAGE)
    scales = (tl.load(scales_of(head_ptr, SIZE) + token, exists, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    starts = head_ptr.to(tl.pointer_type(tl.int32)) + (token * (SIZE // 4) + first // 4)
    words = tl.load(starts[:, None] + tl.arange(0, COLUMNS // 4))
    codes = tl.reshape(words[:, :, None] >> 8 * tl.arange(0, 4), (_PAGE, COLUMNS))
    return widen(codes, 8, 3) * scales[:, None]
