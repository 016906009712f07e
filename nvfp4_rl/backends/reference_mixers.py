"""The reference's operations that mix tokens. They compute in a `wide` type, and round once."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention, silu, softplus
from torch.nn.utils.rnn import pad_sequence

from nvfp4_rl.backends import fp8_cache
from nvfp4_rl.backends.operands import DeltaRule, RecurrentState, Sequences, Softmax
from nvfp4_rl.families.mixers import PAGE


def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax, wide: torch.dtype) -> Tensor:
    counts = sequences.query_starts.diff()
    is_short = counts == 1 if sequences.pages is not None else counts < sequences.key_lengths
    if is_short.all() or not is_short.any():
        return _attend_padded(q, k, v, sequences, softmax, slice(None), wide)
    out = q.new_empty(*q.shape[:2], q.shape[2] if fp8_cache.is_fp8(v) else v.shape[2])
    for chosen in (is_short, ~is_short):  # apart, or a few queries with many keys would be padded to a whole prompt
        out[chosen.repeat_interleave(counts)] = _attend_padded(q, k, v, sequences, softmax, chosen, wide)
    return out


def _attend_padded(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, softmax: Softmax, chosen: Tensor | slice, wide: torch.dtype
) -> Tensor:
    """Pad each chosen sequence with repeats of its own last token, so that none sees another's values."""
    starts = sequences.query_starts[:-1, None][chosen].long()
    lengths = sequences.key_lengths[chosen, None].long()
    counts = sequences.query_starts.diff()[chosen, None]
    # The pages before the first query's window may be another's by now.
    first_key = (lengths - counts + 1 - softmax.window).clamp(min=0) if softmax.window else 0 * lengths
    place = torch.arange(int(counts.max()), device=q.device)
    key_position = first_key + torch.arange(int((lengths - first_key).max()), device=q.device)
    query = place.minimum(counts - 1)
    key = key_position.minimum(lengths - 1)
    if sequences.pages is None:
        assert sequences.key_starts is not None
        slots = sequences.key_starts[:-1, None][chosen] + key
    else:
        slots = sequences.pages[chosen].gather(1, key // PAGE) * PAGE + key % PAGE

    def gather(x: Tensor, index: Tensor) -> Tensor:
        rows = fp8_cache.read(x, index.flatten(), wide) if fp8_cache.is_fp8(x) else x.index_select(0, index.flatten())
        return rows.unflatten(0, index.shape).transpose(1, 2).to(wide)

    queries, keys, values = gather(q, starts + query), gather(k, slots), gather(v, slots)
    distance = (lengths - counts + query)[:, None, :, None] - key_position[:, None, None]
    mask = (distance >= 0) & (distance < softmax.window) if softmax.window else distance >= 0
    if softmax.sinks is not None:  # a key and a value of zeros, whose score the mask gives
        keys, values = (pad(each, (0, 0, 0, 1)) for each in (keys, values))
        of_keys = torch.where(mask, 0.0, -torch.inf).to(wide).expand(*queries.shape[:3], -1)
        mask = torch.cat([of_keys, softmax.sinks.to(wide)[:, None, None].expand(*queries.shape[:3], 1)], 3)
    out = scaled_dot_product_attention(queries, keys, values, mask, scale=softmax.scale, enable_gqa=True)
    real = (place < counts).flatten().nonzero()[:, 0]
    return out.to(q.dtype).transpose(1, 2).flatten(0, 1).index_select(0, real)


def recur(x: Tensor, rule: DeltaRule, sequences: Sequences, state: RecurrentState | None, wide: torch.dtype) -> Tensor:
    """The gated delta rule. Its matrices are rounded to FP32 after every token, so that a cache loses nothing."""
    spec = rule.spec
    own = x.split(list(sequences.queries))
    matrices = x.new_zeros(len(own), *spec.state().matrices, dtype=torch.float32)
    if state is None:
        inputs = [pad(each, (0, 0, spec.taps - 1, 0)) for each in own]
        settling = [0] * len(own)
    else:
        assert sequences.recurrence
        slots, absorbed, settled = sequences.recurrence
        progress = zip(own, slots.tolist(), absorbed.tolist(), sequences.key_lengths.tolist(), strict=True)
        inputs = [
            _with_recent(new, state.recent[slot], first - spec.taps + 1, end) for new, slot, first, end in progress
        ]
        matrices[absorbed > 0] = state.matrices[slots[absorbed > 0]]
        settling = (settled - absorbed).tolist()

    # The longest first, so that those which go on are the first few.
    counts = [len(each) - spec.taps + 1 for each in inputs]
    order = sorted(range(len(own)), key=counts.__getitem__, reverse=True)
    tokens = zip(
        *(each.unbind(1) for each in _mixed(pad_sequence([inputs[n] for n in order], True), rule, wide)), strict=True
    )
    matrices, outputs = matrices[order], []
    for step, token in enumerate(tokens):
        going = sum(count > step for count in counts)
        q, k, v, strength, decay = (each[:going] for each in token)
        decayed = matrices[:going] * decay[..., None, None]
        correction = strength[..., None, None] * (v[..., None] - decayed @ k[..., None])
        matrices = torch.addcmul(decayed, correction, k[:, :, None]).float()
        outputs.append((matrices.to(wide) @ q[..., None])[..., 0].to(x.dtype))
        for place, number in enumerate(order):
            if state and settling[number] == step + 1:
                state.matrices[slots[number]] = matrices[place]
    by_sequence = dict(zip(order, pad_sequence(outputs), strict=True))
    return torch.cat([by_sequence[n][count - len(own[n]) : count] for n, count in enumerate(counts)])


def _with_recent(new: Tensor, recent: Tensor, first: int, end: int) -> Tensor:
    """Return a sequence's inputs from the position `first` on, and note the `new` ones as recent."""
    earlier = torch.arange(first, end - len(new), device=new.device)
    joined = torch.cat([recent[earlier % len(recent)].where(earlier[:, None] >= 0, 0), new])
    kept = new[-len(recent) :]
    recent[torch.arange(end - len(kept), end, device=new.device) % len(recent)] = kept
    return joined


def _mixed(inputs: Tensor, rule: DeltaRule, wide: torch.dtype) -> list[Tensor]:
    """Return each head's query, key, value, strength and decay, for `[B, taps - 1 + T, inputs]`."""
    spec = rule.spec
    channels, strength, step = inputs.to(wide).split([sum(spec.channels), spec.heads, spec.heads], 2)
    q, k, v = silu((channels.unfold(1, spec.taps, 1) * rule.convolution).sum(3)).split(spec.channels, 2)
    q, k = (each.unflatten(2, (spec.key_heads, -1)) for each in (q, k))
    q, k = (each * (each.square().sum(3, keepdim=True) + spec.length_eps).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(spec.heads // spec.key_heads, 2) for each in (q * spec.key_size**-0.5, k))
    decay = (-rule.a_log.to(wide).exp() * softplus(step[:, spec.taps - 1 :] + rule.dt_bias)).exp()
    return [q, k, v.unflatten(2, (spec.heads, -1)), strength[:, spec.taps - 1 :].sigmoid(), decay]
