"""The public quantizers, for any PyTorch program: a fused kernel where there is one, and else `quant/nvfp4.py`.

Both are PyTorch operators, so `torch.compile` calls them as they are. Its own fusions would round differently.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from nvfp4_rl.backends.triton import quantize as kernels
from nvfp4_rl.quant import nvfp4
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme, NVFP4Tensor

_Options = tuple[str | None, int, bool, int, bool]  # of a scheme, in the types that an operator takes
_AMPERE = (8, 0)
_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def quantize(
    x: Tensor,
    scale: Literal["token", "tensor"] = "token",
    block: Literal["1x16", "16x16"] = "1x16",
    four_over_six: Literal["mse", "mae"] | None = None,
    bound: int = 448,
    fast_error: bool = False,
    scale_search: bool = False,
) -> NVFP4Tensor:
    """Quantize `x` to NVFP4. Without `scale_search`, that is bit for bit as Transformer Engine's reference does.

    A NaN or infinity goes into `amax`, so every value under that scale decodes as non-finite.

    Args:
        x: floating-point `[..., K]`, with `K` a multiple of 16. Leading dimensions become the `M` rows.
        scale: one FP32 scale for each row, or one for the whole tensor.
        block: the values that share an E4M3 scale. "16x16" needs `scale="tensor"`.
        four_over_six: map each block's maximum to 4 or to 6, whichever has less of this error.
        bound: the largest block scale of the 6-candidate: 448, or 256 under four-over-six.
        fast_error: compare the two candidates before the FP32 scale is undone, not after.
        scale_search: also try the next E4M3 value on each side of both candidates, by the same error.
    """
    options = _checked(x, scale, block, four_over_six, bound, fast_error, scale_search)
    codes, scales, amax = _quantize(x.detach(), scale == "token", *options)
    return NVFP4Tensor(codes, scales, amax, bound)


def fake_quantize(
    x: Tensor,
    scale: Literal["token", "tensor"] = "token",
    block: Literal["1x16", "16x16"] = "1x16",
    four_over_six: Literal["mse", "mae"] | None = None,
    bound: int = 448,
    fast_error: bool = False,
    scale_search: bool = False,
) -> Tensor:
    """Return the values that `quantize` makes of `x`, in its shape and type. The gradient passes straight through.

    A product of two such tensors therefore has the method's backward, on the dequantized operands.
    """
    options = _checked(x, scale, block, four_over_six, bound, fast_error, scale_search)
    return _fake_quantize(x, scale == "token", *options)


@torch.library.custom_op("nvfp4_rl::quantize", mutates_args=())
def _quantize(
    x: Tensor, per_token: bool, error: str | None, bound: int, fast_error: bool, block_rows: int, search: bool
) -> tuple[Tensor, Tensor, Tensor]:
    scheme = _scheme(error, bound, fast_error, block_rows, search)
    rows = x.reshape(-1, x.shape[-1])
    if _runs_fused(x, scheme):
        with torch.cuda.device(x.device):  # Triton launches on the current one
            q = kernels.quantize_any_width(rows, scheme, per_token)
    else:
        q = nvfp4.quantize(rows, scheme, per_token)
    return q.codes, q.scales, q.amax


@torch.library.custom_op("nvfp4_rl::fake_quantize", mutates_args=())
def _fake_quantize(
    x: Tensor, per_token: bool, error: str | None, bound: int, fast_error: bool, block_rows: int, search: bool
) -> Tensor:
    scheme = _scheme(error, bound, fast_error, block_rows, search)
    rows = x.reshape(-1, x.shape[-1])
    if _runs_fused(x, scheme):
        with torch.cuda.device(x.device):
            values = kernels.fake_quantize(rows, scheme, per_token)
    else:
        values = nvfp4.quantize(rows, scheme, per_token).dequantize(x.dtype)
    return values.view(x.shape).detach()  # autograd would not let the caller change a view in place


@_quantize.register_fake
def _quantized_shapes(x: Tensor, per_token: bool, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.numel() // x.shape[-1], x.shape[-1]
    return (
        x.new_empty(rows, width // 2, dtype=torch.uint8),
        x.new_empty(rows, width // BLOCK, dtype=torch.float8_e4m3fn),
        x.new_empty(rows if per_token else 1, dtype=torch.float32),
    )


_fake_quantize.register_fake(lambda x, *_: x.new_empty(x.shape))
_fake_quantize.register_autograd(lambda _, grad: (grad, None, None, None, None, None, None))


def _scheme(error: Any, bound: int, fast_error: bool, block_rows: int, search: bool) -> NVFP4Scheme:
    return NVFP4Scheme(error, bound, fast_error, block_rows, search=search)


def _runs_fused(x: Tensor, scheme: NVFP4Scheme) -> bool:
    if not x.is_cuda or torch.version.hip or torch.cuda.get_device_capability(x.device) < _AMPERE:
        return False
    return x.numel() > 0 and x.dtype in _KERNEL_DTYPES and kernels.has_kernel(scheme)


def _checked(
    x: Tensor, scale: str, block: str, four_over_six: str | None, bound: int, fast_error: bool, scale_search: bool
) -> _Options:
    _check_choice("scale", scale, ("token", "tensor"))
    _check_choice("block", block, ("1x16", "16x16"))
    _check_choice("four_over_six", four_over_six, (None, "mse", "mae"))
    _check_choice("bound", bound, (448, 256))
    _check_choice("scale_search", scale_search, (False, True))
    if four_over_six is None and (bound != 448 or fast_error or scale_search):
        raise ValueError(
            "bound=256, fast_error=True and scale_search=True only apply with four_over_six='mse' or 'mae'"
        )
    if not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, not {x.dtype}")
    if x.ndim == 0 or x.shape[-1] == 0 or x.shape[-1] % BLOCK:
        raise ValueError(f"x's width must be a positive multiple of {BLOCK}; its shape is {list(x.shape)}")
    rows = x.numel() // x.shape[-1]
    if block == "16x16" and scale == "token":
        raise ValueError("block='16x16' spans 16 tokens, so it needs scale='tensor'")
    if block == "16x16" and rows % BLOCK:
        raise ValueError(f"block='16x16' needs a multiple of {BLOCK} rows; x has {rows}")
    return four_over_six, int(bound), bool(fast_error), BLOCK if block == "16x16" else 1, bool(scale_search)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
