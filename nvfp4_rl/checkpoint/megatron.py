"""Model weights as a Megatron distributed checkpoint, under stock Megatron's names and in any layout."""

from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.serialization import load_tensors_metadata

from nvfp4_rl.checkpoint.tensor_check import check_tensors
from nvfp4_rl.families.weights import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.layer import STOCK_NAMES


def is_megatron_checkpoint(folder: Path) -> bool:
    return dist_checkpointing.check_is_distributed_checkpoint(str(folder))


def sharded_parameters(model: LanguageModel) -> dict[str, Any]:
    state = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    return {name: shard for name, shard in state.items() if not name.endswith("_extra_state")}


def _weight_shards(model: LanguageModel) -> dict[str, Any]:
    return {name: shard for name, shard in sharded_parameters(model).items() if name != "value_head"}


def save_megatron(model: LanguageModel, folder: Path) -> None:
    dist_checkpointing.save(_weight_shards(model), str(folder))


def read_weight(folder: Path, weight: Weight, layers: int) -> torch.Tensor:
    """Read one whole parameter from a checkpoint that `save_megatron` wrote. No model is needed."""
    key = weight.name.replace(f".layers.{weight.layer}.", ".layers.")
    for ours, theirs in STOCK_NAMES.items():
        key = key.replace(ours, theirs)
    shape = weight.shape[1:] if weight.kind == "shared" else weight.shape  # stock Megatron stacks only routed experts
    data = torch.empty(shape, dtype=torch.bfloat16)
    offsets = [] if weight.layer is None else [(0, weight.layer, layers)]
    shard = dist_checkpointing.ShardedTensor.from_rank_offsets(key, data, *offsets, prepend_axis_num=len(offsets))
    return dist_checkpointing.load({key: shard}, str(folder), validate_access_integrity=False)[key].view(weight.shape)


@torch.no_grad()
def load_megatron(model: LanguageModel, folder: Path) -> None:
    shards = _weight_shards(model)
    stored = {
        shard.key: tuple(shard.global_shape)
        for shard in load_tensors_metadata(str(folder)).values()
        if not shard.key.startswith(("optimizer.", "chained_"))
    }
    if (local_spec_name := "decoder.layers.mlp.linear_fc1.layer_norm_weight") in stored:
        for shard in shards.values():
            if shard.key == "decoder.layers.pre_mlp_layernorm.weight":
                shard.key = local_spec_name

    everywhere: list[dict[str, tuple[int, ...]]] = [{}] * model.pg_collection.pp.size()
    here = {shard.key: tuple(shard.global_shape) for shard in shards.values()}
    torch.distributed.all_gather_object(everywhere, here, group=model.pg_collection.pp)
    expected = {key: shape for stage in everywhere for key, shape in stage.items()}
    for key in {"embedding.word_embeddings.weight", "output_layer.weight"} & stored.keys() & expected.keys():
        stored[key] = (min(stored[key][0], expected[key][0]), *stored[key][1:])  # Megatron pads the vocabulary
    check_tensors(folder, stored, expected)

    parameters = dict(model.named_parameters())
    loaded = dist_checkpointing.load(shards, str(folder))
    for name in shards:
        parameters[name].copy_(loaded[name])
