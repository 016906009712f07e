"""Each operation as a small call on fixed random inputs of a model's widths, which any back end can run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

import torch
from torch import Tensor

from nvfp4_rl.backends import differentiable, fp8_cache
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.operands import (
    DeltaRule,
    ExpertRows,
    Recurrence,
    RecurrentState,
    Rotary,
    RowWeights,
    Scaled,
    Sequences,
    Softmax,
    Truncation,
    rotary_table,
)
from nvfp4_rl.backends.products import quantized_product
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.families.mixers import PAGE, GatedDeltaNet, GroupedAttention, LatentAttention
from nvfp4_rl.families.spec import ModelSpec, MoE
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.precision.schemes import Quantization, quantization, weighing
from nvfp4_rl.quant import formats, fp8
from nvfp4_rl.quant.formats import Scheme
from nvfp4_rl.quant.input_profile import random_profile

TOKENS = 640
BATCHES = (1, 16, 33, 90, 600)  # between them they reach every kernel, and attention's second chunk

_EXPERTS = 4
_COLUMNS = 2560  # enough for the largest tile, and the most that a probe's matrix has


@dataclass(frozen=True)
class Probe:
    """`run` takes a number of tokens, and returns tensors with one row for each."""

    name: str
    run: Callable[[Backend, int], Sequence[Tensor]]
    is_forward: bool = True  # if not, it may return anything, and other batches may give other bits
    tolerance: float = 0.02  # relative to the whole of a tensor of floats


class Probes:
    def __init__(self, spec: ModelSpec, plan: PrecisionPlan, device: torch.device) -> None:
        self._spec = spec
        self._plan = plan
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._positions = torch.arange(TOKENS, dtype=torch.int32, device=device)

    def of_everything(self) -> Iterator[Probe]:
        """A probe comes after those of the operations that it builds on."""
        yield from self._dense()
        yield from self._fp8_projections()
        for mixer in self._spec.mixers:
            match mixer:
                case GroupedAttention():
                    yield from self._grouped_attention(mixer)
                case LatentAttention():
                    yield from self._latent(mixer)
                case GatedDeltaNet():
                    yield from self._delta_net(mixer)
                case _:
                    assert_never(mixer)
        if self._spec.moe:
            yield from self._routing(self._spec.moe)
        yield from self.of_experts()

    def of_experts(self) -> Iterator[Probe]:
        yield from self._around_experts()
        experts = [choice for choice in self._plan.choices.values() if choice.weight.is_stacked]
        for format, shape in dict.fromkeys((choice.format, choice.weight.shape) for choice in experts):
            weights = self._random(min(shape[0], _EXPERTS), min(shape[1], _COLUMNS), shape[2])
            yield from self._bf16_experts(weights)  # a quantized projection's backward is made of these too
            if how := quantization(format, self._plan.precision):
                yield from self._quantized_experts(weights, format, how)

    def _dense(self) -> Iterator[Probe]:
        hidden = self._spec.hidden_size
        x, weight, gain = self._random(TOKENS, hidden), self._random(_COLUMNS, hidden), self._random(hidden)
        logits = self._random(TOKENS, _COLUMNS).float()
        tokens = self._positions.long()
        ones = torch.ones(TOKENS, device=self._device)

        def logprobs(backend: Backend, hidden: Tensor, head: Tensor) -> Tensor:
            return sum(differentiable.token_logprobs(backend, hidden, head, tokens, ones), torch.zeros_like(ones))

        def greedy(backend: Backend, n: int) -> list[Tensor]:
            return [logits[:n].gather(1, backend.sample(logits[:n], 0 * ones[:n], tokens[:n], tokens[:n])[:, None])]

        def truncated(backend: Backend, n: int) -> list[Tensor]:
            """As floats, since a token at the very edge of top-p may fall either way."""
            rules = Truncation(tokens[:n].int() % 3 * 200, 0.7 * ones[:n].double(), tokens[:n].int() % 2)
            kept = backend.truncate(masked := logits[:n].clone(), ones[:n], rules)
            return [masked.isfinite().float(), (kept >= 0).float()]

        yield Probe("matmul", lambda backend, n: [backend.matmul(x[:n], weight, x.dtype, onto=logits[:n].to(x.dtype))])
        yield Probe("matmul to FP32", lambda backend, n: [backend.matmul(x[:n], weight, torch.float32)])
        yield _backward("matmul", differentiable.linear, x, weight)
        yield Probe("rms_norm", lambda backend, n: [backend.rms_norm(x[:n], gain, 1e-6, self._spec.norm_offset)])
        yield _backward("rms_norm", lambda backend, *inputs: backend.rms_norm(inputs[0], inputs[1], 1e-6), x, gain)
        yield Probe("gate", lambda backend, n: [backend.gate(x[:n], x[:n].flip(1), by_silu=True)])
        yield _backward("gate", lambda backend, x, gates: backend.gate(x, gates, by_silu=False), x, x.flip(1))
        yield Probe("score", lambda backend, n: backend.score(logits[:n], tokens[:n], ones[:n]))
        yield _backward("score", logprobs, x, weight * hidden**-0.5)
        yield Probe("truncate", truncated)
        yield Probe("sample", greedy, tolerance=0)

    def _fp8_projections(self) -> Iterator[Probe]:
        def multiply(x: Tensor, weight: fp8.FP8Tensor, backend: Backend, n: int) -> list[Tensor]:
            return [backend.fp8_matmul(x[:n], weight, x.dtype)]

        shapes = (choice.weight.shape for choice in self._plan.quantized if not choice.weight.is_stacked)
        for outputs, inputs in dict.fromkeys(shapes):
            weight = fp8.by_powers_of_two(self._random(min(outputs, _COLUMNS), inputs))
            yield Probe("fp8_matmul", partial(multiply, self._random(TOKENS, inputs), weight))

    def _split_heads(self, kv_heads: int, queries: int, size: int, normed: bool) -> Iterator[Probe]:
        as_fp8 = self._plan.precision.cache == "fp8"
        rope = self._spec.rope
        qkv = self._random(TOKENS, kv_heads, queries + 2, size)
        gain = self._random(size) if normed else None
        rotary = Rotary(
            rotary_table(TOKENS, size, rope, self._device),
            int(size * rope.share),
            gain,
            gain,
            1e-6,
            self._spec.norm_offset,
        )

        def joined(backend: Backend, qkv: Tensor) -> Tensor:
            return torch.cat(backend.split_heads(qkv, self._positions, rotary), 1)

        def split(backend: Backend, n: int) -> Sequence[Tensor]:
            """The whole batch goes the trainer's way, and the smaller ones into a cache."""
            positions = self._positions[:n]
            if n == TOKENS:
                return backend.split_heads(qkv, positions, rotary, as_fp8)
            keys, values = (self._cached(qkv.new_zeros(n, kv_heads, size)) for _ in range(2))
            q = backend.split_heads_into(qkv[:n], positions, rotary, keys, values, positions)
            return q, *(fp8_cache.read(each, positions, q.dtype) if as_fp8 else each for each in (keys, values))

        yield Probe("split_heads", split)
        yield _backward("split_heads", joined, qkv)

    def _grouped_attention(self, heads: GroupedAttention) -> Iterator[Probe]:
        yield from self._split_heads(heads.kv_heads, heads.heads // heads.kv_heads, heads.head_size, heads.qk_norm)
        q, k, v = (self._random(TOKENS, count, heads.head_size) for count in (heads.heads, *[heads.kv_heads] * 2))
        sinks = [self._random(heads.heads)] if heads.sinks else []
        softmax = Softmax(heads.scale, heads.window, *sinks)

        if self._plan.precision.cache == "fp8":
            k, v = fp8_cache.rounded(k), fp8_cache.rounded(v)

        def attend(backend: Backend, n: int) -> list[Tensor]:
            keys, values = (k, v) if n == TOKENS else map(self._cached, (k, v))
            passes = self._passes(n)
            return [torch.cat([backend.attention(q[rows], keys, values, where, softmax) for rows, where in passes])]

        def packed(backend: Backend, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
            return backend.attention(
                q, k, v, self._sequence(TOKENS, TOKENS), Softmax(heads.scale, heads.window, *sinks)
            )

        yield Probe("attention", attend)
        yield _backward("attention", packed, q, k, v, *sinks)

    def _latent(self, heads: LatentAttention) -> Iterator[Probe]:
        yield from self._split_heads(1, heads.heads, heads.rotary_size, normed=False)
        size = heads.kv_rank + heads.rotary_size
        q, latents = self._random(TOKENS, heads.heads, size), self._random(TOKENS, size)
        to_values = self._random(heads.heads, heads.value_size, size)

        def attend(backend: Backend, n: int) -> list[Tensor]:
            parts = [
                backend.latent_attention(q[rows], latents, heads.kv_rank, where, size**-0.5).values
                for rows, where in self._passes(n)
            ]
            return [torch.cat(parts)]

        def expanded(backend: Backend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            """A latent as wide as the expanded keys is one key/value head, so no matrix need expand it."""
            whole = self._sequence(TOKENS, TOKENS)
            result = backend.latent_attention(q.detach(), k.detach()[:, 0], v.shape[2], whole, heads.scale)
            return differentiable.as_attention(backend, result, q, k, v, whole, Softmax(heads.scale))

        yield Probe("matmul_by_head", lambda backend, n: [backend.matmul_by_head(q[:n], to_values)])
        yield Probe("latent_attention", attend)
        key = self._random(TOKENS, 1, heads.nope_dim + heads.rotary_size)
        yield _backward("latent_attention", expanded, self._random(TOKENS, 2, key.shape[2]), key, key[..., :32])

    def _delta_net(self, net: GatedDeltaNet) -> Iterator[Probe]:
        x, taps = self._random(TOKENS, net.inputs), self._random(sum(net.channels), net.taps)
        rule = DeltaRule(net, taps, self._random(net.heads).float() - 2, self._random(net.heads))

        def recur(backend: Backend, n: int) -> list[Tensor]:
            state = RecurrentState(
                x.new_empty(1, *net.state().matrices, dtype=torch.float32), x.new_empty(1, net.taps, net.inputs)
            )
            parts = []
            for rows, where in self._passes(n):
                start, stop, _ = rows.indices(TOKENS)
                where = replace(where, recurrence=Recurrence(*self._positions.new_tensor([[0], [start], [stop]])))
                parts.append(backend.delta_rule(x[rows], rule, where, None if n == TOKENS else state))
            return [torch.cat(parts)]

        def whole(backend: Backend, x: Tensor, taps: Tensor, dt_bias: Tensor) -> Tensor:
            own = rule._replace(convolution=taps, dt_bias=dt_bias)
            return differentiable.delta_rule(backend, x, own, self._sequence(len(x), len(x)))

        def last_key_head(backend: Backend, n: int) -> list[Tensor]:
            """As a context rank has it, whose kernels are compiled for fewer heads than the sampler's."""
            own = last_share if n == TOKENS else rule
            inputs = rule.input_shares(x, net.key_heads)[-1] if n == TOKENS else x[:n]
            return [backend.delta_rule(inputs, own, self._sequence(n, n), None)[:, -last_share.spec.heads :]]

        last_share = rule.share(net.key_heads - 1, net.key_heads)
        yield Probe("delta_rule", recur)
        yield Probe("delta_rule on a share of the heads", last_key_head)
        # The reference keeps the matrices of every token, so this has only three of the library's chunks.
        yield replace(_backward("delta_rule", whole, x[:150], taps, rule.dt_bias), tolerance=0.05)

    def _routing(self, moe: MoE) -> Iterator[Probe]:
        logits, bias = self._random(TOKENS, moe.experts).float(), self._random(moe.experts).float() / 8

        def by_expert(backend: Backend, logits: Tensor) -> Tensor:
            if moe.sigmoid:
                chosen, probs = backend.route_by_sigmoid(logits, bias, moe)
            else:
                chosen, probs = backend.route(logits, moe.top_k, moe.normalize_top_k)
            return torch.zeros_like(logits).scatter(1, chosen, probs)

        # The tolerance has room for a near-tie that falls the other way.
        yield Probe("route", lambda backend, n: [by_expert(backend, logits[:n])], tolerance=0.1)

    def _around_experts(self) -> Iterator[Probe]:
        gate_up = self._random(TOKENS, 2 * self._spec.ffn.expert_size)
        values = self._random(2 * TOKENS, self._spec.hidden_size)
        probs = self._random(TOKENS, 2).float()
        rows = torch.arange(2 * TOKENS, dtype=torch.int32, device=self._device).view(TOKENS, 2)

        def activated(backend: Backend, gate_up: Tensor) -> Tensor:
            return differentiable.swiglu(backend, Scaled(gate_up), self._spec.ffn.clamp)

        def combined(backend: Backend, values: Tensor, probs: Tensor) -> Tensor:
            return differentiable.combine(backend, Scaled(values), rows[: len(probs)], probs)

        def sorted_rows(backend: Backend, n: int) -> list[Tensor]:
            layout = self._layout(backend, n, _EXPERTS)
            return [layout.offsets, layout.source, layout.expert, layout.rows]

        yield Probe("group_by_expert", sorted_rows, is_forward=False)
        yield Probe("swiglu", lambda backend, n: [activated(backend, gate_up[:n])])
        yield _backward("swiglu", activated, gate_up)
        if self._spec.moe and self._spec.moe.biased:
            yield Probe(
                "add_bias",
                lambda b, n: [b.add_bias(Scaled(values[:n], probs[:n, 0].clone()), values, rows[:n, 1].clone())],
            )
        yield Probe("combine", lambda backend, n: [combined(backend, values, probs[:n])])
        yield _backward("combine", combined, values, probs)

    def _bf16_experts(self, weights: Tensor) -> Iterator[Probe]:
        experts, outputs, inputs = weights.shape
        x, grad = self._random(TOKENS, inputs), self._random(TOKENS, outputs)

        def multiply(backend: Backend, n: int) -> list[Tensor]:
            layout = self._layout(backend, n, experts)
            return [backend.grouped_matmul(x[layout.source], weights, layout.offsets)[layout.rows[:, 0]]]

        def gradients(backend: Backend, n: int) -> list[Tensor]:
            offsets = self._layout(backend, n, experts).offsets
            total = torch.zeros_like(weights, dtype=torch.float32)
            backend.add_grouped_weight_gradient(total, grad, x, offsets)
            return [backend.grouped_input_gradient(grad, weights, offsets), total]

        yield Probe("grouped_matmul", multiply)
        yield Probe("the backward of grouped_matmul", gradients, is_forward=False)

    def _quantized_experts(self, weights: Tensor, format: str, how: Quantization) -> Iterator[Probe]:
        experts, outputs, inputs = weights.shape
        x = self._random(TOKENS, inputs)
        scheme, profile = weighing(how.weights, random_profile(experts, inputs).to(self._device))
        q = Reference(self._device).quantize(weights.flatten(0, 1), scheme, experts, profile)

        def packed_weights(backend: Backend, _: int) -> list[Tensor]:
            return formats.to_parts(backend.quantize(weights.flatten(0, 1), scheme, experts, profile))

        def decoded(backend: Backend, _: int) -> list[Tensor]:
            return [backend.dequantize(q, None, x.dtype)]

        def multiply(backend: Backend, n: int) -> list[Tensor]:
            """The whole batch goes the trainer's way, and the smaller ones the sampler's."""
            packed = backend.packed_weights(
                (experts, outputs, inputs), scheme, how.activations is None, is_dense=experts == 1
            )
            packed.load(q)
            layout = self._layout(backend, n, experts)
            rows = backend.quantize(x, how.activations) if how.activations and n == TOKENS else x[:n]
            values, row_scale = quantized_product(
                backend, rows, layout.source, layout, packed, replace(how, per_token=True)
            )
            assert row_scale is not None
            return [values[layout.rows[:, 0]], row_scale[layout.rows[:, 0]]]

        yield Probe(f"quantizing weights to {format}", packed_weights, is_forward=False, tolerance=0)
        yield Probe(f"dequantizing {format}", decoded, is_forward=False, tolerance=0)
        yield from self._activations(x, format, how.activations)
        yield Probe(f"the {format} GEMM" if how.activations else f"the GEMM of {format} weights alone", multiply)

    def _activations(self, x: Tensor, format: str, scheme: Scheme | None) -> Iterator[Probe]:
        def activated(backend: Backend, n: int) -> list[Tensor]:
            """Each back end's SwiGLU rounds in its own way, so it is compared with itself."""
            clamp = self._spec.ffn.clamp
            gate_up = Scaled(torch.cat([x[:n], x[:n].flip(1)], 1))
            met = RowWeights(x.new_ones(1, dtype=torch.float32), 0 * self._positions[:n])
            fused = backend.activated_operand(gate_up, scheme, met, clamp)
            apart = Backend.quantized_operand(backend, backend.swiglu(gate_up, clamp), None, scheme, met)
            assert fused.row_scale is not None and apart.row_scale is not None
            return [(fused.values == apart.values).all(1), fused.row_scale == apart.row_scale]

        if scheme:
            yield Probe(
                f"quantizing tokens to {format}", lambda b, n: formats.to_parts(b.quantize(x[:n], scheme)), tolerance=0
            )
        yield Probe(f"swiglu fused with quantizing to {format}" if scheme else "the sampler's swiglu", activated)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device).bfloat16()

    def _cached(self, x: Tensor) -> Tensor:
        """Return keys or values as a sampler holds them."""
        if self._plan.precision.cache != "fp8":
            return x
        cache = fp8_cache.empty(x.shape, x.device)
        fp8_cache.write(cache, self._positions[: len(x)], x)
        return cache

    def _layout(self, backend: Backend, tokens: int, experts: int) -> ExpertRows:
        return backend.group_by_expert(self._positions[:tokens, None].long() % experts, experts)

    def _sequence(self, queries: int, keys: int, pages: Tensor | None = None) -> Sequences:
        as_int32 = partial(torch.tensor, dtype=torch.int32, device=self._device)
        sequence = partial(Sequences, as_int32([0, queries]), as_int32([keys]), [queries])
        return sequence(key_starts=as_int32([0, keys]), keys=[keys]) if pages is None else sequence(pages=pages)

    def _passes(self, tokens: int) -> list[tuple[slice, Sequences]]:
        """The whole batch is the trainer's. A smaller one is a sampler's prefill, and then one step of decoding."""
        if tokens == TOKENS:
            return [(slice(None), self._sequence(TOKENS, TOKENS))]
        pages = self._positions[None, : TOKENS // PAGE]
        spans = [(start, stop) for start, stop in ((0, tokens - 1), (tokens - 1, tokens)) if start < stop]
        return [(slice(start, stop), self._sequence(stop - start, stop, pages)) for start, stop in spans]


def _backward(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Probe:
    @torch.enable_grad()
    def run(backend: Backend, _: int) -> Sequence[Tensor]:
        leaves = [x.detach().contiguous().requires_grad_() for x in inputs]
        out = function(backend, *leaves)
        upstream = torch.randn(out.shape, generator=torch.Generator(out.device).manual_seed(1), device=out.device)
        return torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    return Probe(f"the backward of {name}", run, is_forward=False)
