"""Giving a model its first weights."""

from pathlib import Path

from nvfp4_rl.checkpoint.files import verify_weights
from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.checkpoint.megatron import is_megatron_checkpoint, load_megatron
from nvfp4_rl.distributed.world import World
from nvfp4_rl.model.language_model import LanguageModel


def load_or_initialize(model: LanguageModel, folder: Path | None, seed: int, world: World) -> None:
    """Without a folder, the weights are random."""
    if folder is None:
        model.initialize(seed)
    elif is_megatron_checkpoint(folder):
        verify_weights(folder, world)
        load_megatron(model, folder)
    else:
        load_huggingface(model, folder)
