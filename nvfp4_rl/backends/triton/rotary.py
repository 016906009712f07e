"""From the fused QKV projection to attention's operands: QK norm, rotary embedding and cache write."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.operands import Rotary
from nvfp4_rl.backends.triton.dependent_launch import await_inputs, can_overlap
from nvfp4_rl.backends.triton.fp8_cache import encode, head_start, scale_exponent, scales_of
from nvfp4_rl.backends.triton.norm import with_offset
from nvfp4_rl.families.mixers import PAGE

_BACKWARD_TOKENS = 8  # per program, which sums their gradients for the norms' weights


def split_heads(qkv: Tensor, positions: Tensor, rotary: Rotary, as_fp8: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    return _SplitHeads.apply(qkv, rotary.q_norm, rotary.k_norm, positions, rotary, as_fp8)


def split_heads_into(
    qkv: Tensor, positions: Tensor, rotary: Rotary, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    tokens, kv_heads, heads, size = qkv.shape
    queries = qkv.new_empty(tokens, kv_heads * (heads - 2), size)
    _forward_kernel[(tokens,)](
        qkv_ptr=qkv,
        positions_ptr=positions,
        slots_ptr=slots,
        table_ptr=rotary.table,
        q_norm_ptr=rotary.q_norm,
        k_norm_ptr=rotary.k_norm,
        q_ptr=queries,
        k_ptr=keys,
        v_ptr=values,
        eps=rotary.eps,
        OFFSET=rotary.norm_offset,
        stride=qkv.stride(0),
        KV_HEADS=kv_heads,
        QUERIES=heads - 2,
        SIZE=size,
        SPAN=rotary.span,
        LANES=triton.next_power_of_2(kv_heads * heads),
        FP8_PAGE=PAGE if fp8_cache.is_fp8(keys) else None,
        num_warps=8,
        launch_pdl=can_overlap(),
    )
    return queries


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        _q_norm: Tensor | None,
        _k_norm: Tensor | None,
        positions: Tensor,
        rotary: Rotary,
        as_fp8: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(qkv, positions)
        ctx.rotary = rotary
        # Through a cache of its own, so that the very kernel of the sampler rounds them.
        shape = qkv[:, :, 0].shape
        keys, values = (fp8_cache.empty(shape, qkv.device) if as_fp8 else qkv.new_empty(shape) for _ in range(2))
        slots = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
        queries = split_heads_into(qkv, positions, rotary, keys, values, slots)
        if as_fp8:
            keys, values = (fp8_cache.read(cache, slots, qkv.dtype) for cache in (keys, values))
        return queries, keys, values

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions = ctx.saved_tensors
        rotary = ctx.rotary
        tokens, kv_heads, heads, size = qkv.shape
        programs = triton.cdiv(tokens, _BACKWARD_TOKENS)
        grad_qkv = qkv.new_empty(qkv.shape)
        grad_norms = qkv.new_empty(programs, 2, size, dtype=torch.float32)
        _backward_kernel[(programs,)](
            qkv_ptr=qkv,
            positions_ptr=positions,
            table_ptr=rotary.table,
            q_norm_ptr=rotary.q_norm,
            k_norm_ptr=rotary.k_norm,
            grad_q_ptr=grad_q.contiguous(),
            grad_k_ptr=grad_k.contiguous(),
            grad_v_ptr=grad_v.contiguous(),
            grad_qkv_ptr=grad_qkv,
            grad_norms_ptr=grad_norms,
            tokens=tokens,
            eps=rotary.eps,
            OFFSET=rotary.norm_offset,
            stride=qkv.stride(0),
            KV_HEADS=kv_heads,
            QUERIES=heads - 2,
            SIZE=size,
            SPAN=rotary.span,
            LANES=triton.next_power_of_2(kv_heads * heads),
            TOKENS=_BACKWARD_TOKENS,
            num_warps=8,
        )
        grad_q_norm, grad_k_norm = (None, None) if rotary.q_norm is None else grad_norms.sum(0).to(qkv.dtype)
        return grad_qkv, grad_q_norm, grad_k_norm, None, None, None


@triton.jit
def _head_pointers(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Return where each head of the fused projection begins in the three separate tensors."""
    kv_head = head // (QUERIES + 2)
    place = head % (QUERIES + 2)
    query = q_ptr + ((token * KV_HEADS + kv_head) * QUERIES + place) * SIZE
    cached = (slot * KV_HEADS + kv_head) * SIZE
    return tl.where(place < QUERIES, query, tl.where(place == QUERIES, k_ptr + cached, v_ptr + cached))


@triton.jit
def _first_of_each_pair(SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    pair = tl.arange(0, SIZE // 2)[None, :]
    return pair if SPAN == SIZE else pair // (SPAN // 2) * SPAN + pair % (SPAN // 2)


@triton.jit
def _load_pairs(
    starts: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = starts + _first_of_each_pair(SIZE, SPAN)
    return tl.load(first, mask, 0.0).to(tl.float32), tl.load(first + SPAN // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store_pairs(starts: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr) -> None:
    pointers = starts + _first_of_each_pair(2 * first.shape[1], SPAN)
    tl.store(pointers, first, mask)
    tl.store(pointers + SPAN // 2, second, mask)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"])
def _forward_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    FP8_PAGE: tl.constexpr,
) -> None:
    await_inputs(IS_BRIEF=True)
    HEADS: tl.constexpr = KV_HEADS * (QUERIES + 2)
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, LANES)[:, None]
    place = head % (QUERIES + 2)
    inside = head < HEADS
    raw1, raw2 = _load_pairs(qkv_ptr + token * stride + head * SIZE, inside, SIZE, SPAN)
    x1, x2 = raw1, raw2
    if q_norm_ptr is not None:
        weight1, weight2 = _load_pairs(tl.where(place < QUERIES, q_norm_ptr, k_norm_ptr), inside, SIZE, SPAN)
        weight1, weight2 = with_offset(weight1, OFFSET), with_offset(weight2, OFFSET)
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / SIZE + eps)
        x1, x2 = x1 * inverse_rms * weight1, x2 * inverse_rms * weight2
    cos, sin = _load_pairs(table_ptr + tl.load(positions_ptr + token) * SIZE, True, SIZE, SIZE)
    is_value = place > QUERIES
    slot = tl.load(slots_ptr + token).to(tl.int64)
    first, second = (tl.where(is_value, raw1, x1 * cos - x2 * sin), tl.where(is_value, raw2, x2 * cos + x1 * sin))
    if FP8_PAGE is None:
        out = _head_pointers(q_ptr, k_ptr, v_ptr, token, slot, head, KV_HEADS, QUERIES, SIZE)
        _store_pairs(out, first, second, inside, SPAN)
    else:
        out = _head_pointers(q_ptr, q_ptr, q_ptr, token, slot, head, KV_HEADS, QUERIES, SIZE)
        _store_pairs(out, first, second, inside & (place < QUERIES), SPAN)
        first = first.to(q_ptr.dtype.element_ty).to(tl.float32)
        second = second.to(q_ptr.dtype.element_ty).to(tl.float32)
        exponent = scale_exponent(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True))
        own = tl.where(is_value, v_ptr, k_ptr) + head_start(slot, head // (QUERIES + 2), KV_HEADS, SIZE)
        is_cached = inside & (place >= QUERIES)
        _store_pairs(own + slot % FP8_PAGE * SIZE, encode(first, exponent), encode(second, exponent), is_cached, SPAN)
        tl.store(scales_of(own, SIZE) + slot % FP8_PAGE, (exponent << 7).to(tl.int16), is_cached)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions_ptr"])
def _backward_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    grad_qkv_ptr: tl.tensor,
    grad_norms_ptr: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * (QUERIES + 2)
    program = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, LANES)[:, None]
    place = head % (QUERIES + 2)
    inside = head < HEADS
    total1, total2 = tl.zeros((LANES, SIZE // 2), tl.float32), tl.zeros((LANES, SIZE // 2), tl.float32)
    for token in range(program * TOKENS, tl.minimum((program + 1) * TOKENS, tokens)):
        grads = _head_pointers(grad_q_ptr, grad_k_ptr, grad_v_ptr, token, token, head, KV_HEADS, QUERIES, SIZE)
        raw1, raw2 = _load_pairs(grads, inside, SIZE, SPAN)
        cos, sin = _load_pairs(table_ptr + tl.load(positions_ptr + token) * SIZE, True, SIZE, SIZE)
        g1, g2 = raw1 * cos + raw2 * sin, raw2 * cos - raw1 * sin
        fused = (token * HEADS + head) * SIZE
        if q_norm_ptr is not None:
            x1, x2 = _load_pairs(qkv_ptr + token * stride + head * SIZE, inside, SIZE, SPAN)
            weight1, weight2 = _load_pairs(tl.where(place < QUERIES, q_norm_ptr, k_norm_ptr), inside, SIZE, SPAN)
            weight1, weight2 = with_offset(weight1, OFFSET), with_offset(weight2, OFFSET)
            inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / SIZE + eps)
            x1, x2 = x1 * inverse_rms, x2 * inverse_rms
            total1, total2 = total1 + g1 * x1, total2 + g2 * x2
            g1, g2 = g1 * weight1, g2 * weight2
            along = tl.sum(g1 * x1 + g2 * x2, 1, keep_dims=True) / SIZE
            g1, g2 = (g1 - x1 * along) * inverse_rms, (g2 - x2 * along) * inverse_rms
        is_value = place > QUERIES
        _store_pairs(grad_qkv_ptr + fused, tl.where(is_value, raw1, g1), tl.where(is_value, raw2, g2), inside, SPAN)
    if q_norm_ptr is not None:
        for norm in tl.static_range(2):
            its_heads = place < QUERIES if norm == 0 else place == QUERIES
            first = tl.sum(tl.where(its_heads, total1, 0.0), 0, keep_dims=True)
            second = tl.sum(tl.where(its_heads, total2, 0.0), 0, keep_dims=True)
            _store_pairs(grad_norms_ptr + (program * 2 + norm) * SIZE, first, second, True, SPAN)
