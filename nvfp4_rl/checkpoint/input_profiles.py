"""A scale search's input profiles. Every checkpoint has them, so that its weights always give the same bytes."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from nvfp4_rl.checkpoint.saved import Saved

_FILE = "input_profiles.safetensors"


def save_input_profiles(profiles: Mapping[str, Tensor], checkpoint: Path) -> None:
    if profiles:
        save_file(dict(profiles), checkpoint / _FILE)


def stored_input_profiles(saved: Saved | None) -> dict[str, Tensor]:
    if saved is None or _FILE not in saved.files():
        return {}
    saved.verify([_FILE])
    return load_file(saved.folder / _FILE)
