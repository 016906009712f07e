"""The experts' forward GEMM on quantized weights, by Humming's kernel on the packed bytes.

Humming's `transform` module and the keys of its tuning JSON are no stable interface, and are used only here.
`tests/backends/test_compilation.py` notices when they change.
"""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.backends.interface import PackedWeights
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme
from nvfp4_rl.quant.nvfp4 import BLOCK, NVFP4Scheme, NVFP4Tensor

_COMPUTE = json.dumps({"gemm_type": "grouped_contiguous", "use_batch_invariant": True})
_ROW_TILES = ((4, 8), (12, 16), (24, 32), (128, 80))  # (up to this many rows per expert on average, tile)
_LONE_OUTPUTS = 264 * 128  # of all programs that the card runs at once


class HummingWeights(PackedWeights):
    def forward(self, x: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        if not len(x):
            return x.new_empty(0, self.shape[1])
        from humming.ops import humming_gemm

        return humming_gemm(
            layer_config=self._layer.to_str(),
            compute_config=_COMPUTE,
            tuning_config=_schedule(-(-(usual_rows or len(x)) // self.shape[0]), self.shape, self.scheme),
            inputs=x,
            expert_layout=offsets,
            **self.operands,
        )

    @property
    def _layer(self) -> Any:
        return _humming_config(self.shape, isinstance(self.scheme, NVFP4Scheme))

    def _allocate(self, device: torch.device) -> dict[str, Tensor]:
        experts, outputs, inputs = self.shape
        examples = self._as_operands(formats.empty(experts * outputs, inputs, experts, self.scheme, device))
        # Some are views, and a view keeps its base alive when a sampler moves it into releasable memory.
        return {name: torch.empty_like(example) for name, example in examples.items()}

    def _as_operands(self, q: Quantized) -> dict[str, Tensor]:
        from humming.transform import transform_humming_tensors

        stacked = (*self.shape[:2], -1)
        tensors = {"weight": q.codes.view(torch.int32).view(stacked)}
        if isinstance(q, NVFP4Tensor):
            tensors |= {"weight_scale": q.scales.view(stacked), "weight_scale_2": torch.ones_like(q.amax)}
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
def _schedule(rows_per_expert: int, shape: tuple[int, int, int], scheme: Scheme) -> str:
    """Choose tiles. No schedule splits the inner dimension, so all of them give the same bits."""
    experts, outputs, inputs = shape
    largest = 176 if isinstance(scheme, NVFP4Scheme) else 128  # what fits in shared memory
    rows = next((tile for most, tile in _ROW_TILES if rows_per_expert <= most), largest)
    columns = 128 if rows <= 16 or outputs % 256 else 256
    tiles = {
        "block_shape": (rows, columns, 64),
        "warp_shape": (rows, 32, 64),
        "use_stream_k": False,
        "num_stages": 4,
        "use_pdl": True,
    }
    is_lone = experts == 1 and isinstance(scheme, NVFP4Scheme) and inputs % 128 == 0
    if is_lone and -(-rows_per_expert // 16) * outputs <= _LONE_OUTPUTS:  # too few programs to hide any latency
        deep = {"block_shape": (16, 128, 128), "warp_shape": (16, 32, 128), "num_ctas_per_sm": 2}
        return json.dumps(tiles | {"mma_type": "mma"} | deep)
    if rows == 8 and isinstance(scheme, NVFP4Scheme):  # decoding, which only waits for the weights
        short_rows = {"block_shape": (8, 128, 128), "warp_shape": (8, 32, 128), "num_stages": 3, "num_ctas_per_sm": 5}
        long_rows = {"num_stages": 8, "num_ctas_per_sm": 4}
        return json.dumps(
            tiles | {"mma_type": "mma"} | (short_rows if inputs <= 1024 and inputs % 128 == 0 else long_rows)
        )
    if rows <= 16:  # many small programs hide the memory's latency best
        return json.dumps(tiles | {"mma_type": "mma", "num_ctas_per_sm": 4})
    if rows == 32:
        return json.dumps(tiles | {"num_ctas_per_sm": 2})
    overlapped = {"smem_reuse_mode": "none", "producer_stage_unroll": 1, "wgmma_split_issue_wait": True}
    return json.dumps(tiles | overlapped | {"use_warp_spec": True, "use_tma": True, "raster_group_m": 4})
