"""Giving a sampler the trainer's weights, one parameter at a time. Quantized experts travel as packed bytes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nvfp4_rl.distributed.resharding import reshard
from nvfp4_rl.drafters.block import BlockDrafter
from nvfp4_rl.drafters.block_weights import DrafterWeights
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.weights import stage_of_each_layer
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import Packed, QuantizedProjection, current_weight
from nvfp4_rl.precision.plan import Choice, PrecisionPlan
from nvfp4_rl.precision.schemes import quantization
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Scheme


def update_sampler(
    sampler: Sampler, trained: LanguageModel, version: int, frozen: frozenset[str] = frozenset()
) -> None:
    """Every trainer rank must call this. `frozen` weights are sent only to a sampler that has none."""
    skipped = frozenset() if sampler.version is None else frozen
    if sampler.is_releasable and not sampler.borrows_weights:
        trained.release_quantized()
    with sampler.updating(version) as model:
        if sampler.borrows_weights:
            _lend_weights(trained, model)
        else:
            load_weights(model, gather_weights(trained, model.blueprint.plan, skipped, model.pg_collection.ep.size()))


def update_drafter(sampler: Sampler, weights: Callable[[], DrafterWeights] | None) -> None:
    """Call this after the policy's update, which restores a sampler's memory. Only a block drafter has `weights`."""
    if isinstance(sampler.drafter, BlockDrafter):
        assert weights, "nothing provides the drafter's weights"
        sampler.drafter.load(weights())


@torch.no_grad()
def load_weights(model: LanguageModel, weights: Iterator[tuple[str, list[Tensor]]]) -> None:
    modules = {weight.name: module for weight, module in model.named_weights()}
    for name, parts in weights:
        module = modules[name]
        if isinstance(module, Packed):
            module.load(parts)
        else:
            module.weight.copy_(parts[0])
        del parts  # or two gathered parameters would be alive at once


def gather_weights(
    trained: LanguageModel, plan: PrecisionPlan, skipped: frozenset[str] = frozenset(), ep_size: int = 1
) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield every parameter on every rank, in the format that `plan` gives it.

    Of routed experts a rank gets only the share that falls to it among `ep_size` neighbours.
    """
    group = trained.pg_collection.ep
    shares = [rank % ep_size for rank in dist.get_process_group_ranks(group)]
    for choice, parts in _from_every_stage(trained, plan, skipped):
        if choice.weight.is_routed:
            parts = [reshard(part, group, shares, ep_size) for part in parts]
        yield choice.weight.name, parts


def gather_on_first_rank(
    trained: LanguageModel, plan: PrecisionPlan, skipped: frozenset[str], ep_size: int
) -> Iterator[list[Tensor]]:
    """The same in the plan's order, for the first rank to pass on. Every rank must call this.

    Routed experts come share after share, and only to the first rank of each expert group.
    """
    group = trained.pg_collection.ep
    for choice, parts in _from_every_stage(trained, plan, skipped):
        if not choice.weight.is_routed:
            yield parts
            continue
        for share in range(ep_size):
            yield [reshard(part, group, [share] + [None] * (group.size() - 1), ep_size) for part in parts]


def _from_every_stage(
    trained: LanguageModel, plan: PrecisionPlan, skipped: frozenset[str]
) -> Iterator[tuple[Choice, list[Tensor]]]:
    """Yield every parameter. Routed experts are those that this rank has of its own layers."""
    # Not under `torch.no_grad`, whose wrapper would hold each parameter until the next one is gathered.
    groups = trained.pg_collection
    modules = {weight.name: module for weight, module in trained.named_weights()}
    layers = stage_of_each_layer(len(trained.blueprint.spec.layers), groups.pp.size(), vars(trained.config))
    for name, choice in plan.choices.items():
        if name in skipped:
            continue
        owner = choice.weight.stage(layers)
        if owner == groups.pp.rank():
            parts = _local_parts(modules[name], _scheme(choice, plan))
        else:
            parts = empty_parts(choice, plan, trained.blueprint, groups.ep.size())
        if groups.pp.size() > 1:
            for part in parts:
                dist.broadcast(part, group=groups.pp, group_src=owner)
        yield choice, parts


def empty_parts(choice: Choice, plan: PrecisionPlan, blueprint: Blueprint, expert_ranks: int = 1) -> list[Tensor]:
    """Allocate the tensors in which one rank's share of a parameter travels."""
    shape = choice.weight.shape
    scheme = _scheme(choice, plan)
    if choice.weight.is_routed:
        shape = (shape[0] // expert_ranks, *shape[1:])
    if scheme is None:
        return [torch.empty(shape, dtype=blueprint.dtype_of(choice.weight), device=blueprint.device)]
    return formats.to_parts(formats.empty(shape[0] * shape[1], shape[2], shape[0], scheme, blueprint.device))


def _lend_weights(trained: LanguageModel, borrower: LanguageModel) -> None:
    lenders = {weight.name: module for weight, module in trained.named_weights()}
    for weight, module in borrower.named_weights():
        if isinstance(module, Packed):
            module.packed = lenders[weight.name].packed
        else:
            module.weight.data = current_weight(lenders[weight.name])


def _local_parts(module: Any, scheme: Scheme | None) -> list[Tensor]:
    if scheme is None:
        return [current_weight(module)]
    if isinstance(module, QuantizedProjection) and module.packed.scheme == scheme:
        return formats.to_parts(module.quantize_as_trained())
    return formats.to_parts(module.quantize_as(scheme))


def _scheme(choice: Choice, plan: PrecisionPlan) -> Scheme | None:
    how = quantization(choice.stored_format, plan.precision)
    return how.weights if how else None
