"""Stock Megatron's Transformer Engine layers, with routed experts that follow a precision policy."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformer_engine.pytorch as te
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import get_cuda_rng_tracker, get_expert_parallel_rng_tracker_name
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from nvfp4_rl.backends.gradients import mark_expert_parallel
from nvfp4_rl.errors import UserError
from nvfp4_rl.integrations.te_recipes import te_recipe
from nvfp4_rl.model.projection import expert_shards
from nvfp4_rl.precision.plan import PrecisionPlan


def te_block_spec(config: Any, plan: PrecisionPlan) -> Any:
    """Return the spec of this pipeline stage's layers."""
    _check_supported(config, plan)
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    first = get_transformer_layer_offset(config)
    layers = [_with_our_experts(spec, plan, layer) for layer, spec in enumerate(block.layer_specs, first)]
    return replace(block, layer_specs=layers)


class TEExperts(MegatronModule):
    """Fills the experts' slot of Megatron's MoE layer, which hands it rows sorted by expert."""

    def __init__(
        self, plan: PrecisionPlan, layer: int, experts: int, config: Any, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        name = f"decoder.layers.{layer}.mlp.experts"
        self.linear_fc1 = _Projection(plan, f"{name}.linear_fc1.weight", experts, config, pg_collection)
        self.linear_fc2 = _Projection(plan, f"{name}.linear_fc2.weight", experts, config, pg_collection)
        if config.perform_initialization:
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                config.init_method(self.linear_fc1.weight)
                config.output_layer_init_method(self.linear_fc2.weight)

    def forward(self, rows: Tensor, rows_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        counts = rows_per_expert.tolist()
        gate, up = self.linear_fc1(rows, counts).float().chunk(2, dim=1)
        values = self.linear_fc2((torch.nn.functional.silu(gate) * up).to(rows.dtype), counts)
        return (values * probs[:, None]).to(rows.dtype), None

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super().sharded_state_dict(prefix, *args, **kwargs)
        replace_prefix_for_sharding(state, prefix, f"{prefix}experts.")
        return state


class _Projection(torch.nn.Module):
    """A `te.GroupedLinear` that borrows its matrices from one stacked parameter, laid out as our sampler's is."""

    def __init__(self, plan: PrecisionPlan, name: str, experts: int, config: Any, pg_collection: Any) -> None:
        super().__init__()
        choice = plan.choices[name]
        self.pg_collection = pg_collection
        _, outputs, inputs = choice.weight.shape
        self.weight = torch.nn.Parameter(
            torch.empty(experts, outputs, inputs, dtype=config.params_dtype, device="cuda")
        )
        mark_expert_parallel(self.weight, pg_collection.ep.size() > 1)
        capability = torch.cuda.get_device_capability()[0]
        self.recipe = None if choice.format == "bf16" else te_recipe(choice.format, plan.precision, capability)
        gemm = te.GroupedLinear(experts, inputs, outputs, bias=False, params_dtype=config.params_dtype, device="meta")
        self._multiply = partial(torch.func.functional_call, gemm)
        self._pad = te.Fp8Padding(experts)
        self._unpad = te.Fp8Unpadding(experts)

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        weights = {f"weight{expert}": matrix for expert, matrix in enumerate(self.weight)}
        with te.autocast(enabled=self.recipe is not None, recipe=self.recipe):
            if self.recipe is None:
                return self._multiply(weights, (rows, counts))
            return self._unpad(self._multiply(weights, self._pad(rows, counts)), counts)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: Any) -> dict[str, Any]:
        return expert_shards(f"{prefix}weight", self.weight, sharded_offsets, self.pg_collection)


def _with_our_experts(spec: Any, plan: PrecisionPlan, layer: int) -> Any:
    mlp = spec.submodules.mlp
    parts = mlp.keywords["submodules"]
    if not hasattr(parts, "experts"):  # a dense layer
        return spec
    parts = replace(parts, experts=partial(TEExperts, plan, layer))
    return replace(spec, submodules=replace(spec.submodules, mlp=partial(mlp, submodules=parts)))


def _check_supported(config: Any, plan: PrecisionPlan) -> None:
    needs = {
        "expert_tensor_parallel_size=1": config.expert_tensor_parallel_size == 1,
        "add_bias_linear=False": not config.add_bias_linear,
        "SwiGLU experts": config.gated_linear_unit and config.activation_func is torch.nn.functional.silu,
        "fp8 and fp4 left unset": not (config.fp8 or config.fp4),
        "a pipeline without virtual stages or a custom layout": not (
            config.virtual_pipeline_model_parallel_size or config.pipeline_model_parallel_layout
        ),
        "shared experts in BF16": all(choice.weight.kind == "routed" for choice in plan.quantized),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise UserError(f"the Transformer Engine spec needs {', '.join(unmet)}.")
