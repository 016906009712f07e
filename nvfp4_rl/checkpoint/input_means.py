"""The means of a scale search. Every checkpoint of a run has them, so that its weights always give the same bytes."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from nvfp4_rl.checkpoint.saved import Saved

_FILE = "input_means.safetensors"


def save_input_means(means: Mapping[str, Tensor], checkpoint: Path) -> None:
    if means:
        save_file(dict(means), checkpoint / _FILE)


def stored_input_means(saved: Saved | None) -> dict[str, Tensor]:
    if saved is None or _FILE not in saved.files():
        return {}
    saved.verify([_FILE])
    return load_file(saved.folder / _FILE)
