"""Under expert parallelism, a rank's experts may get no token at all."""

import torch

from nvfp4_rl.backends.operands import Scaled
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme


def test_every_expert_operation_takes_no_rows(backend, device):
    layout = backend.group_by_expert(torch.empty(0, 1, dtype=torch.int64, device=device), 2)
    assert layout.offsets.tolist() == [0, 0, 0]
    x = torch.empty(0, 128, dtype=torch.bfloat16, device=device)
    grad = x.new_empty(0, 256)
    weights = x.new_ones(2, 256, 128)
    assert backend.grouped_matmul(x, weights, layout.offsets).shape == (0, 256)
    assert backend.grouped_input_gradient(grad, weights, layout.offsets).shape == (0, 128)
    total = torch.zeros(weights.shape, device=device)
    backend.add_grouped_weight_gradient(total, grad, x, layout.offsets)
    assert not total.any()

    packed = backend.packed_weights(weights.shape, NVFP4Scheme())
    q = backend.quantize(x, NVFP4Scheme())
    rows, row_scale = backend.gemm_operand(q, layout.source, packed.for_rows(layout), x.dtype)
    assert backend.swiglu(Scaled(packed(rows, layout.offsets), row_scale)).shape == (0, 128)
    shape = (0, 64 + 8 if backend.packs_operands else 128)
    assert backend.quantized_operand(x, layout.source, NVFP4Scheme(), packed.for_rows(layout)).values.shape == shape
    assert backend.activated_operand(Scaled(grad), NVFP4Scheme(), packed.for_rows(layout)).values.shape == shape
