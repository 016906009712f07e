"""From a format in the policy to a Transformer Engine recipe. The package is optional, so it is imported late."""

from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from nvfp4_rl.config.precision import Format, Precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.patches import te_grouped_gemm

_BACKWARD_OVERRIDES = {"dequantized": "dequantized", "original": "high_precision"}
_BLACKWELL = 10
# (weights, activations) -> Transformer Engine's word for that choice
_OPERANDS = {(False, False): "none", (True, False): "weights", (False, True): "activations", (True, True): "all"}
_OLDEST = (2, 19)  # the first whose recipes have every field that we set
_INEXPRESSIBLE = [
    ("activation_scale", "tensor"),
    ("weight_block", "16x16"),
    ("backward", "quantized"),
    ("activations", "bf16"),
    ("scale_search", "weights"),
    ("scale_search", "all"),
]


def check_installed() -> None:
    if find_spec("transformer_engine") is None:
        raise UserError("Transformer Engine is not installed. NVIDIA's PyTorch image has it: see docs/integrations.md.")
    if (version := Version(metadata.version("transformer_engine"))).release < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise UserError(f"Transformer Engine {version} is installed, and its per-token recipes need {oldest} or later.")


def _check_expressible(precision: Precision) -> None:
    for key, value in _INEXPRESSIBLE:
        if getattr(precision, key) == value:
            raise UserError(
                f"our Transformer Engine recipes are per-token with a BF16 backward, and have no '{key}: {value}'."
            )


def te_recipe(format: Format, precision: Precision, major_capability: int) -> Any:
    """Return the recipe for a quantized `format` on a GPU of that compute capability."""
    _check_expressible(precision)
    check_installed()
    from transformer_engine.common import recipe

    backward = _BACKWARD_OVERRIDES[precision.backward]
    if format == "nvfp4" and major_capability >= _BLACKWELL:  # it has no per-token FP8 of its own
        return recipe.NVFP4BlockScaling(**_native_fields(precision), backward_override=backward)

    from nvfp4_rl.integrations.te_quantizer import quantizer_for
    from nvfp4_rl.precision.schemes import quantization

    how = quantization(format, precision)
    assert how is not None, "BF16 needs no recipe"
    te_grouped_gemm.apply()
    factory = partial(quantizer_for, how)
    return recipe.CustomRecipe(qfactory=factory, backward_override=backward, quantization_alignment=16)


def _native_fields(precision: Precision) -> dict[str, Any]:
    """Every field whose default comes from an environment variable."""
    at_256 = _OPERANDS[precision.bound.weights == 256, precision.bound.activations == 256]
    return {
        "disable_rht": True,
        "disable_stochastic_rounding": True,
        "disable_2d_quantization": True,
        "row_scaled_activation": True,
        "nvfp4_4over6": "none" if precision.four_over_six == "none" else "all",
        "nvfp4_4over6_e4m3_use_256": at_256,
        "nvfp4_4over6_err_mode": "MAE" if precision.four_over_six == "mae" else "MSE",
    }
