"""The files of a model's head for multi-token prediction. It is frozen, so it stays as the input's tensors.

A Hugging Face folder has them among its own. A run copies them once, and each of its checkpoints links to that copy.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from nvfp4_rl.checkpoint.branches import link_or_copy
from nvfp4_rl.checkpoint.huggingface import Naming, read_into
from nvfp4_rl.checkpoint.megatron import is_megatron_checkpoint
from nvfp4_rl.checkpoint.run_folder import MTP_HEAD
from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.checkpoint.shards import write_shards
from nvfp4_rl.checkpoint.stored_tensors import decoded, open_undecoded
from nvfp4_rl.checkpoint.tensor_check import check_tensors
from nvfp4_rl.errors import SettingError, UserError
from nvfp4_rl.families.mtp import head_layers, head_weights, names_a_head
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredHead:
    """What a folder of weights has of a head, which may be nothing."""

    folder: Path
    spec: ModelSpec
    stored: dict[str, Any]

    @property
    def layers(self) -> int:
        return len(head_layers(self.stored, self.spec))

    @cached_property
    def naming(self) -> Naming:
        return Naming.of(self.stored, self.spec.spelling)

    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """Yield them one by one, with block FP8 decoded."""
        for name, tensor in self.stored.items():
            yield {name: tensor[:]}

    def check(self) -> None:
        """Refuse one that cannot draft."""
        if not self.stored:
            example = f"model.layers.{len(self.spec.layers)}.eh_proj.weight"
            lacks = f"{self.folder} has no head for multi-token prediction, with tensors such as {example}"
            raise SettingError("rollout.speculation.method", f"{lacks}. Choose another method.")
        needed = {name: shape for each in head_weights(self.spec) for name, shape in self.naming.shapes(each).items()}
        found = {name: tuple(self.stored[name].get_shape()) for name in needed if name in self.stored}
        check_tensors(self.folder, found, needed)

    def fill(self, target: Tensor, weight: Weight, experts: range) -> None:
        read_into(target, weight, experts, self.stored, self.naming)


@contextmanager
def open_head(folder: Path, spec: ModelSpec) -> Iterator[StoredHead]:
    """`folder` is a Hugging Face model, an export in any format, or a Megatron checkpoint."""
    place = folder / MTP_HEAD if is_megatron_checkpoint(folder) else folder
    with ExitStack() as files:
        stored = open_undecoded(place, files) if names_a_head(spec) and place.exists() else {}
        layers = head_layers(stored, spec)
        own = {name: tensor for name, tensor in stored.items() if name.startswith(layers)}
        yield StoredHead(folder, spec, decoded(place, own))


def check_head(folder: Path, spec: ModelSpec) -> None:
    """Compare names and shapes, which the files' headers give."""
    with open_head(folder, spec) as head:
        head.check()


def copy_head(folder: Path, spec: ModelSpec, run: Path) -> Path | None:
    """Make the run's copy of the head in `folder`, and return it if there is one."""
    copy = run / MTP_HEAD
    saved = Saved.that_holds(folder)
    if saved and not _is_whole(saved):
        return None
    with open_head(folder, spec) as head:
        if not head.layers:
            return None
        shutil.rmtree(copy, ignore_errors=True)
        try:
            if saved:
                link_head(folder / MTP_HEAD, run)
            else:
                copy.mkdir()
                write_shards(copy, head.tensors())
        except (OSError, SafetensorError) as error:
            raise UserError(f"could not write {copy}: {error}") from None
    return copy


def link_head(copy: Path, folder: Path) -> None:
    """Give a folder of weights the head. With hard links it takes no room, and stays whole when others are removed."""
    if copy.exists():
        shutil.copytree(copy, folder / MTP_HEAD, copy_function=link_or_copy)
    else:  # no reason to lose the trained weights
        logger.warning(f"{copy} is gone, so {folder} is saved without a head for multi-token prediction.")


def _is_whole(saved: Saved) -> bool:
    """All of a run's checkpoints have the same files, so refusing a damaged head would leave none to go on from."""
    try:
        saved.verify(saved.files(saved.weights / MTP_HEAD))
    except UserError:
        logger.warning(f"{saved.weights / MTP_HEAD} is damaged, so later checkpoints and their exports will lack it.")
        return False
    return True
