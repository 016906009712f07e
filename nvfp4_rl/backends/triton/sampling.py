"""Gumbel-max sampling. Each program finds the best of its piece of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LANES = 2048


def sample(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    pieces = triton.cdiv(vocabulary, _LANES)
    best = logits.new_empty(rows, pieces)
    tokens = logits.new_empty(rows, pieces, dtype=torch.int64)
    _gumbel_kernel[(rows, pieces)](
        logits_ptr=logits,
        temperature_ptr=temperature,
        seeds_ptr=seeds,
        positions_ptr=positions,
        best_ptr=best,
        tokens_ptr=tokens,
        VOCABULARY=vocabulary,
        LANES=_LANES,
    )
    return tokens.gather(1, best.argmax(1, keepdim=True))[:, 0]


@triton.jit(do_not_specialize_on_alignment=["temperature_ptr", "seeds_ptr", "positions_ptr"])
def _gumbel_kernel(
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    best_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    piece = tl.program_id(1)
    token = piece * LANES + tl.arange(0, LANES)
    logits = tl.load(logits_ptr + row.to(tl.int64) * VOCABULARY + token, token < VOCABULARY, -float("inf"))
    bits = tl.randint(tl.load(seeds_ptr + row), (tl.load(positions_ptr + row).to(tl.int64) << 32) + token)
    uniform = tl.minimum((bits.to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Unlikely tokens win on tiny uniforms, where 1 - uniform would lose every digit.
    exponential = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
    best, place = tl.max(logits - tl.log(exponential) * tl.load(temperature_ptr + row), 0, return_indices=True)
    out = row * tl.num_programs(1) + piece
    tl.store(best_ptr + out, best)
    tl.store(tokens_ptr + out, tl.minimum(piece * LANES + place, VOCABULARY - 1))  # NaN logits point anywhere
