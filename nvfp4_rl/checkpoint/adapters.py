"""An adapter's factors as a Megatron distributed checkpoint, which loads under any layout."""

from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from nvfp4_rl.checkpoint.files import verify_weights
from nvfp4_rl.distributed.world import World
from nvfp4_rl.families.adapters import Factors
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import expert_shards


def save_adapters(model: LanguageModel, folder: Path) -> None:
    dist_checkpointing.save(_shards(model), str(folder))


@torch.no_grad()
def load_adapters(model: LanguageModel, folder: Path, world: World) -> None:
    verify_weights(folder, world)
    targets = {key: shard.data for key, shard in _shards(model).items()}
    for key, values in dist_checkpointing.load(_shards(model), str(folder)).items():
        if key in targets:
            targets[key].copy_(values)


def read_factors(folder: Path, name: str, factors: Factors) -> list[Tensor]:
    """Read the whole A and B of the weight `name`. No model is needed."""
    empty = {f"{name}.{factor}": torch.empty(shape, dtype=torch.bfloat16) for factor, shape in factors.shapes.items()}
    shards = {key: ShardedTensor.from_rank_offsets(key, data) for key, data in empty.items()}
    loaded = dist_checkpointing.load(shards, str(folder), validate_access_integrity=False)
    return [loaded[key] for key in empty]


def _shards(model: LanguageModel) -> dict[str, Any]:
    """Each layer has keys of its own, where Megatron stacks the layers: `model.freeze` may leave some without."""
    pg_collection = model.pg_collection
    shards: dict[str, Any] = {}
    for weight, adapter in model.named_adapters():
        for name, factor in adapter.named_parameters():
            key = f"{weight.name}.{name}"
            if adapter.factors.shapes[name][0] > 1:
                shards |= expert_shards(key, factor.data, (), pg_collection)
            else:
                replica = (0, 0, pg_collection.dp.rank())
                shards[key] = ShardedTensor.from_rank_offsets(key, factor.data, replica_id=replica)
    return shards
