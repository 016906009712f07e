"""Giving a model its first weights."""

from pathlib import Path

from nvfp4_rl.checkpoint.files import verify_weights
from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.checkpoint.megatron import is_megatron_checkpoint, load_megatron
from nvfp4_rl.distributed.world import World
from nvfp4_rl.families.weight_files import check_no_adapter
from nvfp4_rl.model.language_model import LanguageModel


def load_or_initialize(model: LanguageModel, folder: Path | None, seed: int, world: World) -> None:
    """Without a folder, the weights are random."""
    if folder is None:
        model.initialize(seed)
        return
    verify_weights(folder, world)
    if is_megatron_checkpoint(folder):
        check_no_adapter(folder)
        load_megatron(model, folder)
    else:
        load_huggingface(model, folder)
