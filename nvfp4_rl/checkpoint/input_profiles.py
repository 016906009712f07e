"""A scale search's input profiles. They lie with the weights, so that those always give the same bytes."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.checkpoint.shards import save_tensors
from nvfp4_rl.errors import UserError

PROFILES = "scale_search.profiles"  # a safetensors file. Engines would take one with that ending for weights
_IN_VERSION_2 = "input_profiles.safetensors"  # beside `weights/`


def save_input_profiles(profiles: Mapping[str, Tensor], checkpoint_folder: Path) -> None:
    write_input_profiles(profiles, checkpoint_folder / "weights")


def write_input_profiles(profiles: Mapping[str, Tensor], weights: Path) -> None:
    if profiles:
        save_tensors(dict(profiles), weights / PROFILES)


def stored_input_profiles(weights: Path) -> dict[str, Tensor]:
    """`weights` is a checkpoint's folder of that name, a copy of it, or an export."""
    file = weights / PROFILES
    if saved := Saved.that_holds(weights):
        for name in {f"weights/{PROFILES}", _IN_VERSION_2}.intersection(saved.files()):
            saved.verify([name])
            file = saved.folder / name
    try:
        return load_file(file) if file.exists() else {}
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} is damaged or incomplete: {error}.") from None
