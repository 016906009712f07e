"""The experts' forward GEMM on quantized weights, by Humming's kernel on the packed bytes.

Humming's `transform` module and the keys of its tuning JSON are no stable interface, and are used only here and
in the chips' schedules. `tests/backends/test_compilation.py` notices when they change. Nor is its layout of NVFP4
weights, which `cuda/few_rows_weights.cuh` reads too. That is why its version is pinned.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.backends.interface import PackedWeights
from nvfp4_rl.backends.triton.dependent_launch import can_overlap
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme, NVFP4Tensor

_COMPUTE = json.dumps({"gemm_type": "grouped_contiguous", "use_batch_invariant": True})

Schedule = Callable[[int, tuple[int, int, int], Scheme], dict[str, Any]]  # see `GPUBackend.packed_schedule`


class HummingWeights(PackedWeights):
    def __init__(self, shape: tuple[int, int, int], scheme: Scheme, device: torch.device, schedule: Schedule) -> None:
        super().__init__(shape, scheme, device)
        self._schedule = schedule

    @property
    def gemm_shape(self) -> tuple[int, int, int]:
        return self.shape

    def forward(self, x: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        if not len(x):
            return x.new_empty(0, self.shape[1])
        from humming.ops import humming_gemm

        rows_per_expert = -(-(usual_rows or len(x)) // self.gemm_shape[0])
        return humming_gemm(
            layer_config=self._layer.to_str(),
            compute_config=_COMPUTE,
            tuning_config=_tuning(self._schedule, rows_per_expert, self.gemm_shape, self.scheme),
            inputs=x,
            expert_layout=offsets,
            **self.operands,
        )

    @property
    def _layer(self) -> Any:
        return _humming_config(self.gemm_shape, isinstance(self.scheme, NVFP4Scheme))

    def _as_operands(self, q: Quantized) -> dict[str, Tensor]:
        from humming.transform import transform_humming_tensors

        stacked = (*self.gemm_shape[:2], -1)
        tensors = {"weight": q.codes.view(torch.int32).view(stacked)}
        if isinstance(q, NVFP4Tensor):
            tensors |= {"weight_scale": q.scales.view(stacked), "weight_scale_2": q.amax.new_ones(stacked[0])}
        else:
            tensors["weight_scale"] = q.amax.new_ones(*self.shape[:2], 1, dtype=torch.bfloat16)
        return transform_humming_tensors(self._layer, tensors, already_padded=not self._layer.pad_shape_n)


@cache
def _humming_config(shape: tuple[int, int, int], nvfp4: bool) -> Any:
    from humming.schema import HummingWeightSchema
    from humming.transform import prepare_layer_config

    blocks = {"bs_dtype": "float8e4m3", "weight_scale_group_size": BLOCK, "weight_scale_2_type": "tensor"}
    schema = HummingWeightSchema(b_dtype="float4e2m1", **blocks) if nvfp4 else HummingWeightSchema(b_dtype="float8e4m3")
    return prepare_layer_config(
        *shape[1:], schema, num_experts=shape[0], pad_n_to_multiple=128, torch_dtype=torch.bfloat16
    )


@cache
def _tuning(schedule: Schedule, rows_per_expert: int, shape: tuple[int, int, int], scheme: Scheme) -> str:
    """No schedule splits the inner dimension, so all of them give the same bits."""
    return json.dumps(schedule(rows_per_expert, shape, scheme) | {"use_stream_k": False, "use_pdl": can_overlap()})
