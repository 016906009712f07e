"""Transformer Engine's reference results."""

import json
from pathlib import Path

from safetensors.torch import load_file

_FOLDER = Path(__file__).parent / "golden"
MANIFEST = json.loads((_FOLDER / "manifest.json").read_text())
VECTORS = load_file(_FOLDER / "vectors.safetensors")
MODES = {mode["name"]: mode for mode in MANIFEST["modes"]}


def quantize_options(layout, mode):
    error = mode["four_over_six"]
    return {
        "scale": "token" if layout == "token_1d" else "tensor",
        "block": "16x16" if layout == "tensor_2d" else "1x16",
        "four_over_six": error and error.lower(),
        "bound": mode["e4m3_max"],
        "fast_error": mode["fast_error"],
    }
