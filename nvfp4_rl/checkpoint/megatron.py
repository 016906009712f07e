"""Model weights as a Megatron distributed checkpoint, under stock Megatron's names and in any layout."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.serialization import load_tensors_metadata

from nvfp4_rl.checkpoint.tensor_check import check_tensors, only_the_policys
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.json_files import read_object
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.stock_names import stock_names, stored_key

_FACTORS = (".lora_a", ".lora_b")  # an adapter's, which has a checkpoint of its own


def is_megatron_checkpoint(folder: Path) -> bool:
    """Other writers have a `metadata.json` too."""
    return "sharded_backend" in read_object(folder / "metadata.json")


def sharded_parameters(model: LanguageModel) -> dict[str, Any]:
    state = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    return {name: shard for name, shard in state.items() if not name.endswith(("_extra_state", *_FACTORS))}


def _weight_shards(model: LanguageModel) -> dict[str, Any]:
    return {name: shard for name, shard in sharded_parameters(model).items() if name != "value_head"}


def save_megatron(model: LanguageModel, folder: Path) -> None:
    dist_checkpointing.save(_weight_shards(model), str(folder))


def megatron_reader(folder: Path, spec: ModelSpec) -> Callable[[Weight], torch.Tensor]:
    """Return a function that reads one whole parameter. No model is needed."""
    stored = _stored_shapes(folder)

    def read(weight: Weight) -> torch.Tensor:
        is_stacked = spec.is_uniform and weight.layer is not None
        key = weight.name.replace(f".layers.{weight.layer}.", ".layers.") if is_stacked else weight.name
        for ours, theirs in stock_names(spec.layers[weight.layer or 0]).items():
            key = key.replace(ours, theirs)
        key = stored_key(key, stored)
        if key not in stored:
            raise UserError(f"{folder} has no tensor {key}.")
        offsets = [(0, weight.layer, len(spec.layers))] if is_stacked else []
        data = torch.empty(stored[key][len(offsets) :], dtype=torch.float32 if weight.is_fixed else torch.bfloat16)
        shard = dist_checkpointing.ShardedTensor.from_rank_offsets(key, data, *offsets, prepend_axis_num=len(offsets))
        loaded = dist_checkpointing.load({key: shard}, str(folder), validate_access_integrity=False)[key]
        if loaded.numel() < weight.size:
            raise UserError(f"{key} in {folder} is {list(loaded.shape)}, which is too small for {list(weight.shape)}.")
        return loaded.flatten()[: weight.size].view(weight.shape)  # Megatron pads the vocabulary

    return read


@torch.no_grad()
def load_megatron(model: LanguageModel, folder: Path) -> None:
    shards = _weight_shards(model)
    stored = only_the_policys(folder, _stored_shapes(folder), model.blueprint.spec)
    for shard in shards.values():
        shard.key = stored_key(shard.key, stored)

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
        parameters[name].copy_(loaded[name].view_as(parameters[name]))  # a lone expert is stored without its axis


def _stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    shapes = {
        shard.key: tuple(shard.global_shape)
        for shard in load_tensors_metadata(str(folder)).values()
        if not shard.key.startswith(("optimizer.", "chained_"))
    }
    if any(key.endswith(_FACTORS) for key in shapes):
        raise UserError(f"{folder} holds only an adapter. Merge it into its base with `nvfp4-rl export --format bf16`.")
    return shapes
