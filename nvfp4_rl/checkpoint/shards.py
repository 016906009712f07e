"""Writing tensors as Hugging Face's shards and their index, with one shard in memory at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nvfp4_rl.families.weight_files import INDEX

SHARD_BYTES = 4 << 30


def write_shards(folder: Path, parameters: Iterable[dict[str, Tensor]]) -> None:
    """The tensors of one parameter stay in one shard."""
    index: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_batched(parameters), 1):
        save_tensors(shard, folder / (file := f"model-{number:05}.safetensors"))
        index |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": index})


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write it like any other file: with a new file's mode, and with an `OSError` if the disk is full."""
    path.touch()
    mode = path.stat().st_mode  # safetensors renames a temporary file, which only its owner could read
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _batched(parameters: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for tensors in parameters:
        if shard and sum(tensor.nbytes for tensor in (shard | tensors).values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= tensors
    yield shard
