"""Which files of a model's folder hold its weights. Any that are passed over are named."""

import logging
from collections.abc import Iterable
from pathlib import Path

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.json_files import read_object

ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
CHOSEN_FILE = "transformers_weights"  # the key of a config that names its weights' file, or their index

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack")
_TRAINERS_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")  # of transformers' Trainer

logger = logging.getLogger(__name__)


def weight_files(folder: Path) -> list[Path]:
    check_no_adapter(folder)
    listed = _listed(folder)
    files = sorted(file for file in listed if file.is_file())
    unread = [
        file
        for file in folder.glob("*")
        if file.suffix in _WEIGHT_SUFFIXES and file not in listed and not file.name.startswith((".", *_TRAINERS_STATE))
    ]
    absent = f" It lacks {_names(listed.difference(files), folder)}." if len(files) < len(listed) else ""
    if not files:
        way_out = f" {_names(unread, folder)} cannot be read: save the model with transformers." if unread else ""
        raise UserError(f"{folder} has neither model*.safetensors files nor a Megatron checkpoint.{absent}{way_out}")
    if absent:
        logger.warning(f"{folder} is not complete.{absent}")
    if passed_over := [*unread, *(config.parent for config in folder.glob(f"*/{ADAPTER_CONFIG}"))]:
        used = _names(files, folder)
        logger.warning(f"The weights of {folder} are read from {used}, and not from {_names(passed_over, folder)}.")
    return files


def check_no_adapter(folder: Path) -> None:
    """transformers applies an adapter that lies beside the weights, and verl leaves its own in `lora_adapter/`."""
    for place in (folder, folder / "lora_adapter"):
        if (place / ADAPTER_CONFIG).exists():
            raise UserError(
                f"{place} holds a PEFT adapter, which would not be applied. Merge it into its base with PEFT's "
                f"merge_and_unload, and give that folder. For the base alone, give a folder without {ADAPTER_CONFIG}."
            )


def _listed(folder: Path) -> set[Path]:
    chosen = str(read_object(folder / "config.json").get(CHOSEN_FILE))
    if chosen.endswith(".safetensors"):
        return {_inside(folder, chosen)}
    if chosen.endswith(".safetensors.index.json"):
        return _indexed(folder, _inside(folder, chosen))
    usual = set(folder.glob("model*.safetensors"))
    # As in transformers, a single file wins over an index, which an earlier save may have left.
    has_index = (folder / INDEX).exists() and folder / "model.safetensors" not in usual
    return usual | _indexed(folder, folder / INDEX) if has_index else usual


def _indexed(folder: Path, index: Path) -> set[Path]:
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise UserError(f"{index} needs a weight_map, from each tensor to its file.")
    return {_inside(folder, name) for name in set(places.values())}


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts or len(name.encode(errors="replace")) > 255:
        raise UserError(f"{folder} names {name[:255]!r} as its weights, which is no file inside it.")
    return folder / name


def _names(files: Iterable[Path], folder: Path) -> str:
    names = sorted(str(file.relative_to(folder)) for file in files)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
