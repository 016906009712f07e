"""Top-k and top-p without sorting: one program for each row bisects for the lowest logit that stays.

It first gathers a shortlist of the highest few thousand logits, and bisects on those. Only if they are too few, or too
many tie, does each of its 32 steps read the whole row. All sums are of integers, so their order changes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import MASS_UNIT, Truncation
from nvfp4_rl.config.recipe import MOST_KEPT

_LANES = 4096  # also the shortlist's room. Half of it must be at least `MOST_KEPT`
_UNIT = tl.constexpr(MASS_UNIT)


def truncate(logits: Tensor, temperature: Tensor, rules: Truncation) -> Tensor:
    rows, vocabulary = logits.shape
    kept = logits.new_full((rows, MOST_KEPT), -1, dtype=torch.int32)
    lowest = logits.new_empty(rows)
    last_tie = logits.new_empty(rows, dtype=torch.int32)
    _search_kernel[(rows,)](
        logits_ptr=logits,
        temperature_ptr=temperature,
        top_k_ptr=rules.top_k,
        top_p_ptr=rules.top_p,
        is_listed_ptr=rules.is_listed,
        maxima_ptr=logits.new_empty(rows, _LANES),
        short_ptr=logits.new_empty(rows, _LANES),
        short_tokens_ptr=logits.new_empty(rows, _LANES, dtype=torch.int32),
        kept_ptr=kept,
        lowest_ptr=lowest,
        last_tie_ptr=last_tie,
        VOCABULARY=vocabulary,
        MOST=MOST_KEPT,
        LANES=_LANES,
        num_warps=16,
    )
    _mask_kernel[(rows, triton.cdiv(vocabulary, _LANES))](
        logits_ptr=logits,
        lowest_ptr=lowest,
        last_tie_ptr=last_tie,
        VOCABULARY=vocabulary,
        LANES=_LANES,
        num_warps=8,
    )
    return kept


@triton.jit(do_not_specialize_on_alignment=["temperature_ptr", "top_k_ptr", "top_p_ptr", "is_listed_ptr"])
def _search_kernel(
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    is_listed_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    short_ptr: tl.tensor,
    short_tokens_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    lowest_ptr: tl.tensor,
    last_tie_ptr: tl.tensor,
    VOCABULARY: tl.constexpr,
    MOST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCABULARY
    maxima_ptr += row * LANES
    short_ptr += row * LANES
    short_tokens_ptr += row * LANES
    top_k = tl.load(top_k_ptr + row)
    top_p = tl.load(top_p_ptr + row)
    is_listed = tl.load(is_listed_ptr + row) != 0
    lowest = tl.full((), -float("inf"), tl.float32)
    last_tie = tl.full((), VOCABULARY, tl.int32)
    if (top_k > 0) | (top_p < 1):
        inverse = 1 / tl.load(temperature_ptr + row)
        highest = _store_maxima(logits_ptr, maxima_ptr, VOCABULARY, LANES)
        # Half of the lanes have a logit that reaches this, so the shortlist has at least as many.
        floor = _bisect(maxima_ptr, LANES, LANES // 2, highest, inverse, False, LANES)
        count, total = _shortlist(logits_ptr, short_ptr, short_tokens_ptr, floor, highest, inverse, VOCABULARY, LANES)
        short_mass = _sum_from(short_ptr, tl.minimum(count, LANES), floor, highest, inverse, True, LANES)
        reaches_top_p = short_mass >= _share(top_p, total)
        is_short = (count <= LANES) & (top_k <= count) & ((top_k > 0) | is_listed | reaches_top_p)
        length = tl.where(is_short, count, VOCABULARY)
        source_ptr = logits_ptr
        if is_short:
            source_ptr = short_ptr

        if top_k > 0:
            lowest = _bisect(source_ptr, length, top_k, highest, inverse, False, LANES)
            total = _sum_from(source_ptr, length, lowest, highest, inverse, True, LANES)
        if top_p < 1:
            by_mass = _bisect(source_ptr, length, _share(top_p, total), highest, inverse, True, LANES)
            lowest = tl.maximum(lowest, by_mass)
        if is_listed:
            lowest = tl.maximum(lowest, _bisect(source_ptr, length, MOST, highest, inverse, False, LANES))
            last_tie = _list(source_ptr, length, short_tokens_ptr, is_short, lowest, kept_ptr + row * MOST, MOST, LANES)
    tl.store(lowest_ptr + row, lowest)
    tl.store(last_tie_ptr + row, last_tie)


@triton.jit
def _mask_kernel(
    logits_ptr: tl.tensor, lowest_ptr: tl.tensor, last_tie_ptr: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0)
    token = tl.program_id(1) * LANES + tl.arange(0, LANES)
    logits_ptr += row.to(tl.int64) * VOCABULARY
    logits = tl.load(logits_ptr + token, token < VOCABULARY, 0.0)
    lowest = tl.load(lowest_ptr + row)
    is_dropped = (logits < lowest) | ((logits == lowest) & (token > tl.load(last_tie_ptr + row)))
    tl.store(logits_ptr + token, tl.where(is_dropped, -float("inf"), logits), token < VOCABULARY)


@triton.jit
def _store_maxima(
    logits_ptr: tl.tensor, maxima_ptr: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Store each lane's highest logit, and return the row's."""
    lane = tl.arange(0, LANES)
    maxima = tl.full((LANES,), -float("inf"), tl.float32)
    for start in range(0, VOCABULARY, LANES):
        maxima = tl.maximum(maxima, tl.load(logits_ptr + start + lane, start + lane < VOCABULARY, -float("inf")))
    tl.store(maxima_ptr + lane, maxima)
    tl.debug_barrier()  # other threads read them
    return tl.max(maxima)


@triton.jit
def _shortlist(
    logits_ptr: tl.tensor,
    short_ptr: tl.tensor,
    short_tokens_ptr: tl.tensor,
    floor: tl.tensor,
    highest: tl.tensor,
    inverse: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store the logits from `floor` up, as far as there is room. Return how many there are, and the row's mass."""
    count = tl.zeros((), tl.int32)
    mass = tl.zeros((LANES,), tl.int64)
    for start in range(0, VOCABULARY, LANES):
        token = start + tl.arange(0, LANES)
        logits = tl.load(logits_ptr + token, token < VOCABULARY, -float("inf"))
        mass += _mass(logits, highest, inverse)
        is_high = (token < VOCABULARY) & (logits >= floor)
        place = count + tl.cumsum(is_high.to(tl.int32), 0) - 1
        tl.store(short_ptr + place, logits, is_high & (place < LANES))
        tl.store(short_tokens_ptr + place, token, is_high & (place < LANES))
        count += tl.sum(is_high.to(tl.int32))
    tl.debug_barrier()  # other threads read them
    return count, tl.sum(mass)


@triton.jit
def _bisect(
    source_ptr: tl.tensor,
    length: tl.tensor,
    needed: tl.tensor,
    highest: tl.tensor,
    inverse: tl.tensor,
    BY_MASS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Return the highest bound from which `_sum_from` reaches `needed`, or -inf. It finds one bit at a time."""
    bound = tl.full((), -float("inf"), tl.float32)
    key = tl.full((), -(1 << 31), tl.int64)  # an integer in the order of the floats
    step = tl.full((), 1 << 31, tl.int64)
    for _ in range(32):
        bits = (key + step).to(tl.int32)
        trial = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
        reaches = _sum_from(source_ptr, length, trial, highest, inverse, BY_MASS, LANES) >= needed
        bound = tl.where(reaches, trial, bound)
        key = tl.where(reaches, key + step, key)
        step = step >> 1
    return bound


@triton.jit
def _sum_from(
    source_ptr: tl.tensor,
    length: tl.tensor,
    bound: tl.tensor,
    highest: tl.tensor,
    inverse: tl.tensor,
    BY_MASS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Return the mass or the number of the logits from `bound` up."""
    sums = tl.zeros((LANES,), tl.int64 if BY_MASS else tl.int32)
    for start in range(0, length, LANES):
        place = start + tl.arange(0, LANES)
        logits = tl.load(source_ptr + place, place < length, -float("inf"))
        counts = (place < length) & (logits >= bound)
        if BY_MASS:
            sums += tl.where(counts, _mass(logits, highest, inverse), 0)
        else:
            sums += counts.to(tl.int32)
    return tl.sum(sums)


@triton.jit
def _list(
    source_ptr: tl.tensor,
    length: tl.tensor,
    short_tokens_ptr: tl.tensor,
    is_short: tl.tensor,
    lowest: tl.tensor,
    kept_ptr: tl.tensor,
    MOST: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Store the tokens above `lowest`, and as many that equal it as there is room for. Return the last of those."""
    room = tl.full((), MOST, tl.int32)
    for start in range(0, length, LANES):
        place = start + tl.arange(0, LANES)
        room -= tl.sum((tl.load(source_ptr + place, place < length, -float("inf")) > lowest).to(tl.int32))
    size = tl.zeros((), tl.int32)
    last_tie = tl.full((), -1, tl.int32)
    for start in range(0, length, LANES):
        place = start + tl.arange(0, LANES)
        logits = tl.load(source_ptr + place, place < length, -float("inf"))
        token = tl.where(is_short, tl.load(short_tokens_ptr + place, (place < length) & is_short, 0), place)
        is_tie = (place < length) & (logits == lowest)
        is_tie = is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= room)
        is_kept = is_tie | (logits > lowest)
        slot = size + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(kept_ptr + slot, token, is_kept & (slot < MOST))
        room -= tl.sum(is_tie.to(tl.int32))
        size += tl.sum(is_kept.to(tl.int32))
        last_tie = tl.maximum(last_tie, tl.max(tl.where(is_tie, token, -1)))
    return last_tie


@triton.jit
def _mass(logits: tl.tensor, highest: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    return (tl.exp((logits - highest) * inverse) * _UNIT).to(tl.int64)


@triton.jit
def _share(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.ceil(top_p * total.to(tl.float64)).to(tl.int64)
