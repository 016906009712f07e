"""What a checkpoint has beside the policy: a head for multi-token prediction, and a vision encoder.

Neither trains, so they stay as the input's tensors. A run copies them once, and its checkpoints link to that copy.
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
from nvfp4_rl.checkpoint.run_folder import CARRIED
from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.checkpoint.shards import write_shards
from nvfp4_rl.checkpoint.stored_tensors import decoded, open_undecoded
from nvfp4_rl.checkpoint.tensor_check import carried_prefixes, check_tensors
from nvfp4_rl.errors import SettingError, UserError
from nvfp4_rl.families.mtp import head_layers, head_weights, names_a_head
from nvfp4_rl.families.spec import VISION, ModelSpec
from nvfp4_rl.families.weight import Weight

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Carried:
    """What a folder of weights has of them, which may be nothing."""

    folder: Path
    spec: ModelSpec
    stored: dict[str, Any]

    @property
    def head_layers(self) -> int:
        return head_layers(self.stored, self.spec)

    @property
    def vision_modules(self) -> list[str]:
        matrices = (name for name, each in self.stored.items() if name.startswith(VISION) and len(each.get_shape()) > 1)
        return [name.removesuffix(".weight") for name in matrices]

    @cached_property
    def naming(self) -> Naming:
        return Naming.of(self.stored, self.spec.spelling)

    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """Yield them one by one, with block FP8 decoded."""
        for name, tensor in self.stored.items():
            yield {name: tensor[:]}

    def check_head(self) -> None:
        """Refuse one that cannot draft."""
        if not self.head_layers:
            example = next(f"{each.label}.weight" for each in head_weights(self.spec) if each.is_matrix)
            lacks = f"{self.folder} has no head for multi-token prediction, with tensors such as {example}"
            raise SettingError("rollout.speculation.method", f"{lacks}. Choose another method.")
        needed = {name: shape for each in head_weights(self.spec) for name, shape in self.naming.shapes(each).items()}
        found = {name: tuple(self.stored[name].get_shape()) for name in needed if name in self.stored}
        check_tensors(self.folder, found, needed)

    def fill(self, target: Tensor, weight: Weight, experts: range) -> None:
        read_into(target, weight, experts, self.stored, self.naming)


def may_carry(spec: ModelSpec) -> bool:
    return names_a_head(spec) or spec.spelling.is_multimodal


@contextmanager
def open_carried(folder: Path, spec: ModelSpec) -> Iterator[Carried]:
    """`folder` is a Hugging Face model, an export in any format, or a Megatron checkpoint."""
    place = folder / CARRIED if is_megatron_checkpoint(folder) else folder
    with ExitStack() as files:
        stored = open_undecoded(place, files) if may_carry(spec) and place.exists() else {}
        prefixes = carried_prefixes(stored, spec)
        own = {name: tensor for name, tensor in stored.items() if name.startswith(prefixes)}
        yield Carried(folder, spec, decoded(place, own))


def check_head(folder: Path, spec: ModelSpec) -> None:
    """Compare names and shapes, which the files' headers give."""
    with open_carried(folder, spec) as carried:
        carried.check_head()


def copy_carried(folder: Path, spec: ModelSpec, run: Path) -> Path | None:
    """Make the run's copy of those in `folder`, and return it if there are any."""
    copy = run / CARRIED
    saved = Saved.that_holds(folder)
    if saved and not _is_whole(saved):
        return None
    with open_carried(folder, spec) as carried:
        if not carried.stored:
            return None
        shutil.rmtree(copy, ignore_errors=True)
        try:
            if saved:
                link_carried(folder / CARRIED, run)
            else:
                copy.mkdir()
                write_shards(copy, carried.tensors())
        except (OSError, SafetensorError) as error:
            raise UserError(f"could not write {copy}: {error}") from None
    return copy


def link_carried(copy: Path, folder: Path) -> None:
    """Give a folder of weights the tensors. As hard links they take no room, and outlast other checkpoints."""
    if copy.exists():
        shutil.copytree(copy, folder / CARRIED, copy_function=link_or_copy)
    else:  # no reason to lose the trained weights
        logger.warning(
            f"{copy} is gone, so {folder} is saved without any head for multi-token prediction or vision encoder."
        )


def _is_whole(saved: Saved) -> bool:
    """All of a run's checkpoints have the same files, so refusing a damaged copy would leave none to go on from."""
    try:
        saved.verify(saved.files(saved.weights / CARRIED))
    except UserError:
        logger.warning(f"{saved.weights / CARRIED} is damaged, so later checkpoints and their exports will lack it.")
        return False
    return True
