"""The gated delta rule, token by token, with the same bits in training, prefill and decode.

One kernel convolves and normalizes many tokens at once. A second walks through each sequence with a few rows of one
head's matrix in its registers. The trainer passes a state that nobody reads, so that all run one compiled pair.
Only context ranks, which have fewer heads, compile their own. Hopper has a faster walk, in `cuda/delta_rule.cu`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends.operands import DeltaRule, Recurrence, RecurrentState, Sequences
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.families.mixers import GatedDeltaNet


class WalkTile(NamedTuple):
    rows: int  # of a head's matrix
    warps: int
    buffers: int  # tokens that are loaded ahead


TILE = WalkTile(rows=16, warps=2, buffers=4)
_PIECE = 32  # of a key. A row's products with the pieces are added within each thread, before any are across threads
_TOKENS_AT_ONCE = 8
_TOKENS_A_PROGRAM = 64
_INDEXES = ["starts_ptr", "lengths_ptr", "slots_ptr", "absorbed_ptr", "settled_ptr"]


class Walk(NamedTuple):
    """The second kernel's inputs. Each sequence has rows in `mixed` and `gates` for the tokens that run again, too."""

    spec: GatedDeltaNet
    mixed: Tensor  # [rows, channels]: the queries, keys and values
    gates: Tensor  # [rows, heads, 2]: the strength and the decay
    state: RecurrentState
    sequences: Sequences
    recurrence: Recurrence


def delta_rule(
    x: Tensor,
    rule: DeltaRule,
    sequences: Sequences,
    state: RecurrentState | None,
    walk: Callable[[Walk, Tensor], None],
) -> Tensor:
    spec = rule.spec
    count = len(sequences.queries)
    recurrence = sequences.recurrence
    if state is None or recurrence is None:
        matrices = x.new_empty(1, *spec.state().matrices, dtype=torch.float32)
        state = RecurrentState(matrices, x.new_empty(1, spec.taps, spec.inputs))
        recurrence = Recurrence(*sequences.key_lengths.new_zeros(3, count))
    recent = state.recent.shape[1]
    assert recent <= _TOKENS_A_PROGRAM, "a sequence's first program must be the only one that reads its recent inputs"
    mixed = x.new_empty(len(x) + count * recent, sum(spec.channels), dtype=torch.float32)
    work = Walk(spec, mixed, mixed.new_empty(len(mixed), spec.heads, 2), state, sequences, recurrence)
    runs = triton.cdiv(sequences.most_queries + recent, _TOKENS_A_PROGRAM)
    _mix_kernel[(triton.cdiv(spec.inputs, spec.key_size), count, runs)](
        x_ptr=x,
        recent_ptr=state.recent,
        taps_ptr=rule.convolution,
        a_log_ptr=rule.a_log,
        dt_bias_ptr=rule.dt_bias,
        STRIDE=x.stride(0),
        TAPS=spec.taps,
        EPS=spec.length_eps,
        AT_ONCE=_TOKENS_AT_ONCE,
        RUN=_TOKENS_A_PROGRAM,
        num_warps=4,
        **_shared_arguments(work),
    )
    out = x.new_empty(len(x), spec.heads, spec.value_size)
    walk(work, out)
    return out


def walk(work: Walk, out: Tensor) -> None:
    _walk_kernel[(work.spec.heads * work.spec.value_size // TILE.rows, len(work.sequences.queries))](
        matrices_ptr=work.state.matrices,
        out_ptr=out,
        ROWS=TILE.rows,
        PIECE=_PIECE,
        BUFFERS=TILE.buffers,
        num_warps=TILE.warps,
        **_shared_arguments(work),
    )


def _shared_arguments(work: Walk) -> dict[str, Any]:
    return {
        "mixed_ptr": work.mixed,
        "gates_ptr": work.gates,
        "starts_ptr": work.sequences.query_starts,
        "lengths_ptr": work.sequences.key_lengths,
        "slots_ptr": work.recurrence.slots,
        "absorbed_ptr": work.recurrence.absorbed,
        "settled_ptr": work.recurrence.settled,
        "recent": work.state.recent.shape[1],
        "KEY_HEADS": work.spec.key_heads,
        "HEADS": work.spec.heads,
        "SIZE": work.spec.key_size,
        "enable_fp_fusion": False,
        "launch_pdl": can_overlap(),
    }


@triton.jit(do_not_specialize=["recent"], do_not_specialize_on_alignment=_INDEXES)
def _mix_kernel(
    x_ptr: tl.tensor,
    recent_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    absorbed_ptr: tl.tensor,
    settled_ptr: tl.tensor,
    recent: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    EPS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A program has one head's query, key or value, or else the gates, for a `RUN` of tokens that are not absorbed."""
    await_inputs(IS_BRIEF=True)
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    INPUTS: tl.constexpr = CHANNELS + 2 * HEADS
    head, sequence = tl.program_id(0), tl.program_id(1)
    start = tl.load(starts_ptr + sequence).to(tl.int64)
    end = tl.load(lengths_ptr + sequence)
    first_new = end - (tl.load(starts_ptr + sequence + 1) - start).to(tl.int32)
    absorbed = tl.load(absorbed_ptr + sequence)
    column = head * SIZE + tl.arange(0, SIZE)[None, :]
    new = x_ptr + (start - first_new) * STRIDE + column
    earlier = recent_ptr + tl.load(slots_ptr + sequence).to(tl.int64) * recent * INPUTS + column

    begin = absorbed + tl.program_id(2) * RUN
    for first in range(begin, tl.minimum(begin + RUN, end), AT_ONCE):
        position = first + tl.arange(0, AT_ONCE)[:, None]
        inside = (position < end) & (column < INPUTS)
        row = start + sequence * recent + position - absorbed
        if head * SIZE < CHANNELS:
            total = tl.zeros((AT_ONCE, SIZE), tl.float32)
            for tap in tl.static_range(TAPS):
                x = _inputs(new, earlier, position + (tap + 1 - TAPS), first_new, recent, inside, STRIDE, INPUTS)
                total = tl.fma(x.to(tl.float32), tl.load(taps_ptr + column * TAPS + tap).to(tl.float32), total)
            total *= tl.sigmoid(total)
            if head < 2 * KEY_HEADS:
                length = tl.where(head < KEY_HEADS, SIZE**-0.5, 1.0)
                total *= length * tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + EPS)
            tl.store(mixed_ptr + row * CHANNELS + column, total, inside)
        else:
            raw = _inputs(new, earlier, position, first_new, recent, inside, STRIDE, INPUTS).to(tl.float32)
            its_head = (column - CHANNELS) % HEADS
            step = raw + tl.load(dt_bias_ptr + its_head).to(tl.float32)
            decay = tl.exp(-tl.exp(tl.load(a_log_ptr + its_head)) * _softplus(step))
            is_decay = column >= CHANNELS + HEADS
            gate = tl.where(is_decay, decay, tl.sigmoid(raw))
            tl.store(gates_ptr + (row * HEADS + its_head) * 2 + is_decay.to(tl.int32), gate, inside)

    if tl.program_id(2) == 0:
        tl.debug_barrier()  # these may take the places of those that were read
        for first in range(tl.maximum(end - recent, first_new), end, AT_ONCE):
            position = first + tl.arange(0, AT_ONCE)[:, None]
            inside = (position < end) & (column < INPUTS)
            tl.store(
                earlier + position % recent * INPUTS, tl.load(new + position.to(tl.int64) * STRIDE, inside), inside
            )


@triton.jit
def _inputs(
    new: tl.tensor,
    earlier: tl.tensor,
    position: tl.tensor,
    first_new: tl.tensor,
    recent: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    is_new = position >= first_new
    of_this_pass = tl.load(new + position.to(tl.int64) * STRIDE, inside & is_new, 0.0)
    of_earlier_ones = tl.load(earlier + position % recent * INPUTS, inside & ~is_new & (position >= 0), 0.0)
    return tl.where(is_new, of_this_pass, of_earlier_ones)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Adding 1 would round away most of a small exponential, and a slow head's decay is made of those."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize=["recent"], do_not_specialize_on_alignment=_INDEXES)
def _walk_kernel(
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    absorbed_ptr: tl.tensor,
    settled_ptr: tl.tensor,
    recent: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    BUFFERS: tl.constexpr,
) -> None:
    await_inputs()
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    PIECES: tl.constexpr = SIZE // PIECE
    sequence = tl.program_id(1)
    head = tl.program_id(0) * ROWS // SIZE
    value = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # among all heads'
    column = tl.arange(0, PIECE)[None, :]
    start = tl.load(starts_ptr + sequence).to(tl.int64)
    absorbed = tl.load(absorbed_ptr + sequence)
    tokens = tl.load(lengths_ptr + sequence) - absorbed
    again = tokens - (tl.load(starts_ptr + sequence + 1) - start).to(tl.int32)
    settling = tl.load(settled_ptr + sequence) - absorbed
    stored = matrices_ptr + (tl.load(slots_ptr + sequence).to(tl.int64) * HEADS * SIZE + value[:, None]) * SIZE + column
    matrix: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        matrix += (tl.load(stored + piece * PIECE, absorbed > 0, 0.0),)

    first_row = start + sequence * recent
    queries = mixed_ptr + first_row * CHANNELS + head // (HEADS // KEY_HEADS) * SIZE
    values = mixed_ptr + first_row * CHANNELS + 2 * KEY_HEADS * SIZE
    gates = gates_ptr + (first_row * HEADS + head) * 2
    out = out_ptr + (start - again) * (HEADS * SIZE)
    for token in tl.range(tokens, num_stages=BUFFERS):
        strength, decay = tl.load(gates), tl.load(gates + 1)
        k: tl.tuple = ()
        q: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            q += (tl.load(queries + piece * PIECE + column),)
            k += (tl.load(queries + KEY_HEADS * SIZE + piece * PIECE + column),)
        correction = strength * (tl.load(values + value) - decay * _times(matrix, k))
        corrected: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            corrected += (tl.fma(correction[:, None], k[piece], matrix[piece] * decay),)
            tl.store(stored + piece * PIECE, corrected[piece], token + 1 == settling)
        matrix = corrected
        tl.store(out + value, _times(matrix, q), token >= again)
        queries, values, gates, out = queries + CHANNELS, values + CHANNELS, gates + 2 * HEADS, out + HEADS * SIZE


@triton.jit
def _times(matrix: tl.tuple, vector: tl.tuple) -> tl.tensor:
    total = matrix[0] * vector[0]
    for piece in tl.static_range(1, len(matrix)):
        total = tl.fma(matrix[piece], vector[piece], total)
    return tl.sum(total, 1)
