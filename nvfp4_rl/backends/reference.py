"""Every operation in plain PyTorch. A CPU runs this, and on any device the kernels are tested against it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.interface import Backend, PackedWeights
from nvfp4_rl.backends.operands import (
    MASS_UNIT,
    SIGMOID_EPSILON,
    Attended,
    DeltaRule,
    ExpertRows,
    RecurrentState,
    Rotary,
    RowWeights,
    Scaled,
    ScoreGradients,
    Scores,
    Sequences,
    Softmax,
    Truncation,
    occupied,
)
from nvfp4_rl.backends.reference_mixers import attend, recur
from nvfp4_rl.config.recipe import MOST_KEPT
from nvfp4_rl.families.spec import Clamp, MoE
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.formats import Quantized, Scheme

_WIDENED_VALUES = 1 << 18  # weights are widened in pieces that stay in a CPU's cache
_FEW_ROWS = 32  # up to here, the BLAS is twice as fast with the weights on the left


class Reference(Backend):
    logits_at_a_time = 1 << 23  # it makes several FP64 copies

    @property
    def _wide(self) -> torch.dtype:
        return torch.float64 if self.exact else torch.float32

    def matmul(self, x: Tensor, weight: Tensor, dtype: torch.dtype, onto: Tensor | None = None) -> Tensor:
        if onto is not None:
            return onto + self.matmul(x, weight, dtype)
        wide = self._wide
        x = x.to(wide)
        pieces = weight.split(max(_WIDENED_VALUES // weight.shape[1], 1))
        if len(x) <= _FEW_ROWS:
            return torch.cat([piece.to(wide) @ x.T for piece in pieces]).to(dtype).T.contiguous()
        products = [(x @ piece.to(wide).T).to(dtype) for piece in pieces]
        return products[0] if len(products) == 1 else torch.cat(products, 1)

    def matmul_by_head(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("thk,hnk->thn", x.to(self._wide), weights.to(self._wide)).to(x.dtype)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return (grad.float() @ weight.float()).to(grad.dtype)

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        total.addmm_(grad.T.float(), x.float())

    def grouped_matmul(self, x: Tensor, weights: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        out = x.new_empty(len(x), weights.shape[1])
        for expert, rows in occupied(offsets):
            out[rows] = self.matmul(x[rows], weights[expert], x.dtype)
        return out

    def grouped_input_gradient(self, grad: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        out = grad.new_empty(len(grad), weights.shape[2])
        for expert, rows in occupied(offsets):
            out[rows] = self.input_gradient(grad[rows], weights[expert])
        return out

    def add_grouped_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, offsets: Tensor) -> None:
        for expert, rows in occupied(offsets):
            self.add_weight_gradient(total[expert], grad[rows], x[rows])

    def quantize(self, x: Tensor, scheme: Scheme, runs: int | None = None, profile: Tensor | None = None) -> Quantized:
        return formats.encode(x, formats.amax_of_runs(x, len(x) if runs is None else runs), scheme, profile)

    def dequantize(self, q: Quantized, source: Tensor | None, dtype: torch.dtype) -> Tensor:
        values = q.dequantize(dtype)
        return values if source is None else values[source]

    def gemm_operand(self, q: Quantized, source: Tensor | None, weights: RowWeights, dtype: torch.dtype) -> Scaled:
        values = formats.unscaled(q).to(dtype)
        return Scaled(values if source is None else values[source], weights.row_scale(q, source))

    def packed_weights(
        self, shape: tuple[int, int, int], scheme: Scheme, bf16_inputs: bool = False, is_dense: bool = False
    ) -> PackedWeights:
        return _DecodedWeights(self, shape, scheme)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
        return self._unrounded_norm(x, weight, eps, offset).to(x.dtype)

    def gate(self, x: Tensor, gates: Tensor, by_silu: bool) -> Tensor:
        return (x * (silu if by_silu else torch.sigmoid)(gates.to(self._wide))).to(x.dtype)

    def split_heads(
        self, qkv: Tensor, positions: Tensor, rotary: Rotary, as_fp8: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        cos, sin = rotary.table[positions, None].unflatten(2, (2, -1, rotary.span // 2)).unbind(2)

        def rotate(heads: Tensor, norm: Tensor | None) -> Tensor:
            wide = heads if norm is None else self._unrounded_norm(heads, norm, rotary.eps, rotary.norm_offset)
            first, second = wide.unflatten(2, (-1, rotary.span)).chunk(2, dim=3)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], 3).flatten(2).to(qkv.dtype)

        q, k = rotate(qkv[:, :, :-2].flatten(1, 2), rotary.q_norm), rotate(qkv[:, :, -2], rotary.k_norm)
        v = qkv[:, :, -1]
        return (q, fp8_cache.rounded(k), fp8_cache.rounded(v)) if as_fp8 else (q, k, v)

    def split_heads_into(
        self, qkv: Tensor, positions: Tensor, rotary: Rotary, keys: Tensor, values: Tensor, slots: Tensor
    ) -> Tensor:
        queries, *new = self.split_heads(qkv, positions, rotary)
        for cache, x in zip((keys, values), new, strict=True):
            if fp8_cache.is_fp8(cache):
                fp8_cache.write(cache, slots, x)
            else:
                cache[slots] = x
        return queries

    def attention(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax) -> Tensor:
        return attend(q, k, v, sequences, softmax, self._wide)

    def latent_attention(self, q: Tensor, latents: Tensor, rank: int, sequences: Sequences, scale: float) -> Attended:
        return Attended(self.attention(q, latents[:, None], latents[:, None, :rank], sequences, Softmax(scale)))

    @torch.enable_grad()
    def attention_gradients(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, sequences: Sequences, softmax: Softmax
    ) -> Sequence[Tensor]:
        q, k, v = (each.detach().requires_grad_() for each in (q, k, v))
        sinks = [] if softmax.sinks is None else [softmax.sinks.detach().requires_grad_()]
        out = self.fastest.attention(q, k, v, sequences, Softmax(softmax.scale, softmax.window, *sinks))
        return torch.autograd.grad(out, (q, k, v, *sinks), grad)

    def delta_rule(self, x: Tensor, rule: DeltaRule, sequences: Sequences, state: RecurrentState | None) -> Tensor:
        return recur(x, rule, sequences, state, self._wide)

    @torch.enable_grad()
    def delta_rule_gradients(self, grad: Tensor, x: Tensor, rule: DeltaRule, sequences: Sequences) -> Sequence[Tensor]:
        x, taps, dt_bias = (each.detach().requires_grad_() for each in (x, rule.convolution, rule.dt_bias))
        out = self.fastest.delta_rule(x, rule._replace(convolution=taps, dt_bias=dt_bias), sequences, None)
        return torch.autograd.grad(out, (x, taps, dt_bias), grad)

    def route(self, logits: Tensor, count: int, normalize: bool, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        chosen = _best(logits, count) if given is None else given.long()
        return chosen, logits.gather(1, chosen).softmax(1) if normalize else logits.softmax(1).gather(1, chosen)

    def route_by_sigmoid(
        self, logits: Tensor, bias: Tensor, moe: MoE, given: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        assert moe.sigmoid
        scores = logits.double().sigmoid()
        by_group = (scores.float() + bias).unflatten(1, (moe.sigmoid.groups, -1))
        kept = _best(by_group.topk(2).values.sum(2), moe.sigmoid.kept_groups)
        is_kept = torch.zeros_like(by_group[..., 0], dtype=torch.bool).scatter_(1, kept, True)
        eligible = by_group.where(is_kept[..., None], -torch.inf).flatten(1)
        chosen = _best(eligible, moe.top_k) if given is None else given.long()
        weights = scores.gather(1, chosen)
        if moe.normalize_top_k:
            weights = weights / (weights.sum(1, keepdim=True) + SIGMOID_EPSILON)
        return chosen, (weights * moe.sigmoid.scale).float()

    def group_by_expert(self, chosen: Tensor, experts: int) -> ExpertRows:
        sorted_experts, order = chosen.flatten().sort(stable=True)
        return ExpertRows(
            offsets=torch.searchsorted(sorted_experts, torch.arange(experts + 1, device=chosen.device)).int(),
            source=(order // chosen.shape[1]).int(),
            expert=sorted_experts.int(),
            rows=order.argsort().view_as(chosen).int(),
        )

    def add_bias(self, rows: Scaled, bias: Tensor, expert: Tensor) -> Tensor:
        return (_scaled(rows) + bias[expert]).to(rows.values.dtype)

    def swiglu(self, gate_up: Scaled, clamp: Clamp | None = None) -> Tensor:
        return _activated(_scaled(gate_up).double(), clamp).to(gate_up.values.dtype)

    def swiglu_gradient(self, gate_up: Scaled, grad: Tensor, clamp: Clamp | None = None) -> Tensor:
        with torch.enable_grad():
            wide = _scaled(gate_up).detach().requires_grad_()
            return torch.autograd.grad(_activated(wide, clamp), wide, grad.float())[0].to(grad.dtype)

    def combine(self, outputs: Scaled, rows: Tensor, probs: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
        values, row_scale = outputs
        weights = torch.ones(rows.shape, device=rows.device) if probs is None else probs
        if row_scale is not None:
            weights = weights * row_scale[rows]
        total = torch.zeros(len(rows), values.shape[1], device=rows.device)
        for rank in range(rows.shape[1]):
            total += values[rows[:, rank]] * weights[:, rank, None]
        return total.to(values.dtype) if onto is None else onto + total.to(values.dtype)

    def combine_gradients(self, values: Tensor, rows: Tensor, probs: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        grad_values = torch.empty_like(values)
        grad_values[rows] = (grad[:, None] * probs[..., None]).to(values.dtype)
        return grad_values, (values[rows] * grad[:, None].float()).sum(2)

    def score(self, logits: Tensor, tokens: Tensor, temperature: Tensor) -> Scores:
        scaled = logits.double() / temperature[:, None]
        every = scaled.log_softmax(1)
        return Scores(
            logprob=every.gather(1, tokens[:, None].long())[:, 0].float(),
            entropy=-(every.exp() * every).sum(1).float(),
            log_norm=(scaled[:, 0] - every[:, 0]).float(),
        )

    def logit_gradient(self, logits: Tensor, rows: ScoreGradients, dtype: torch.dtype) -> Tensor:
        tokens, temperature, entropy, log_norm, grad_logprob, grad_entropy = (column[:, None] for column in rows)
        logprobs = logits / temperature - log_norm
        grad = -logprobs.exp() * (grad_logprob + grad_entropy * (logprobs + entropy))
        return (grad.scatter_add_(1, tokens.long(), grad_logprob) / temperature).to(dtype)

    def truncate(self, logits: Tensor, temperature: Tensor, rules: Truncation) -> Tensor:
        vocabulary = logits.shape[1]
        top_k, top_p, is_listed = (column[:, None] for column in rules)
        ranked, order = (logits + 0.0).sort(dim=1, descending=True, stable=True)  # a GPU may sort -0 below 0
        lowest = ranked.gather(1, top_k.where(top_k > 0, vocabulary).clamp(max=vocabulary).long() - 1)
        mass = ((ranked - ranked[:, :1]) / temperature[:, None]).exp_().mul_(MASS_UNIT).long()
        sums = mass.masked_fill_(ranked < lowest, 0).cumsum(1)
        too_few = (sums[:, :-1] < (top_p * sums[:, -1:]).ceil().long()).sum(1, keepdim=True)
        lowest = torch.where(top_p < 1, ranked.gather(1, too_few), lowest)
        is_dropped = ranked < lowest
        is_dropped[:, MOST_KEPT:] |= is_listed > 0
        logits.masked_fill_(torch.empty_like(is_dropped).scatter_(1, order, is_dropped), -torch.inf)
        kept = order[:, :MOST_KEPT].masked_fill(is_dropped[:, :MOST_KEPT] | (is_listed == 0), vocabulary).sort(1).values
        return pad(kept.where(kept < vocabulary, -1), (0, MOST_KEPT - kept.shape[1]), value=-1).int()

    def sample(self, logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        keys = zip(seeds.tolist(), positions.tolist(), strict=True)
        noise = np.stack([np.random.default_rng(key).gumbel(size=logits.shape[1]) for key in keys])
        return (logits + torch.from_numpy(noise).to(logits.device) * temperature[:, None]).argmax(1)

    def _unrounded_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        wide = x.to(self._wide)
        return (
            wide
            * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
            * (weight.float() + offset if offset else weight)
        )


class _DecodedWeights(PackedWeights):
    """Keeps the unscaled weights in BF16, where they are exact."""

    def __init__(self, backend: Reference, shape: tuple[int, int, int], scheme: Scheme) -> None:
        super().__init__(shape, scheme, backend.device)
        self._backend = backend

    def forward(self, x: Tensor, offsets: Tensor, usual_rows: int | None = None) -> Tensor:
        return self._backend.grouped_matmul(x, self.operands["decoded"], offsets)

    def _allocate(self, device: torch.device) -> dict[str, Tensor]:
        return {"decoded": torch.empty(self.shape, dtype=torch.bfloat16, device=device)}

    def _as_operands(self, q: Quantized) -> dict[str, Tensor]:
        return {"decoded": formats.unscaled(q).view(self.shape)}


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.detach().argsort(dim=1, descending=True, stable=True)[:, :count]


def _scaled(rows: Scaled) -> Tensor:
    values, row_scale = rows
    return values.float() if row_scale is None else values * row_scale[:, None]


def _activated(gate_up: Tensor, clamp: Clamp | None) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if clamp is None:
        return silu(gate) * up
    gate = gate.clamp(max=clamp.limit)
    return gate * (gate * clamp.sharpness).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + 1)
