"""Top-k and top-p, for evaluations. They draw again after the sampler's step, outside its CUDA graphs."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from nvfp4_rl.engine.requests import Completion, SamplingParams
from nvfp4_rl.model.language_model import LanguageModel

_ROWS_AT_ONCE = 64  # the search takes some 40 bytes for each token of the vocabulary
_FEW_TOKENS = 4096  # are sorted sooner than the search's buckets are summed
_UNIT = 2.0**32  # probabilities are summed as integers, since a GPU's order of additions depends on the batch


def draw_truncated(
    model: LanguageModel, hidden: Tensor, draws: Mapping[int, tuple[Completion, int]]
) -> Iterator[tuple[int, int, float]]:
    """Draw for some rows of `hidden`, each for a completion at a position.

    Yield the row, the token, and its log-probability among all tokens.
    """
    rows_by_sampling: dict[SamplingParams, list[int]] = {}
    for row, (completion, _) in draws.items():
        rows_by_sampling.setdefault(completion.request.sampling, []).append(row)
    for sampling, rows in rows_by_sampling.items():
        given = torch.tensor([(row, draws[row][0].seed, draws[row][1]) for row in rows], device=hidden.device)
        drawn = [_draw(model, hidden, sampling, *some.T.contiguous()) for some in given.split(_ROWS_AT_ONCE)]
        tokens, logprobs = torch.cat(drawn, 1).tolist()
        yield from zip(rows, map(int, tokens), logprobs, strict=True)


def _draw(
    model: LanguageModel, hidden: Tensor, sampling: SamplingParams, rows: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    backend = model.blueprint.backend
    divisor = model.logit_temperature(torch.full(rows.shape, sampling.temperature, device=rows.device))
    logits = model.logits(hidden.index_select(0, rows))
    tokens = backend.sample(truncated(logits, divisor, sampling), divisor, seeds, positions.int())
    return torch.stack([tokens.double(), backend.score(logits, tokens, divisor).logprob.double()])


def truncated(logits: Tensor, temperature: Tensor, sampling: SamplingParams) -> Tensor:
    """Return FP32 logits with -inf for the tokens that may not be drawn. Those that tie with the last one stay.

    Its shapes are fixed, and it never waits for the device.
    """
    top_k = min(sampling.top_k or logits.shape[1], logits.shape[1])
    candidates = logits.topk(top_k, sorted=False).values if top_k < logits.shape[1] else logits
    if sampling.top_p is None or sampling.top_p == 1:
        lowest = candidates.amin(1, keepdim=True)
    else:
        weights = (candidates - candidates.amax(1, keepdim=True)).div_(temperature[:, None]).exp_().mul_(_UNIT).long()
        total = weights.sum(1, keepdim=True)
        spare = total - (sampling.top_p * total.double()).ceil().long()
        lowest = (_lowest_by_sorting if top_k <= _FEW_TOKENS else _lowest_by_digits)(candidates, weights, spare)
    return logits.masked_fill(logits < lowest, -torch.inf)


def _lowest_by_sorting(logits: Tensor, weights: Tensor, spare: Tensor) -> Tensor:
    """Return each row's highest logit below which the weights sum to no more than `spare`."""
    ranked, order = logits.sort(1)
    return ranked.gather(1, _first_beyond(weights.gather(1, order), spare)[0])


def _lowest_by_digits(logits: Tensor, weights: Tensor, spare: Tensor) -> Tensor:
    """The same, from one histogram of the logits' upper 16 bits, and one of the lower bits of those it leaves open."""
    keys = _in_order(logits.view(torch.int32))
    uppers = (keys >> 16).add_(1 << 15)
    upper, spare = _digit_beyond(uppers, weights, spare)
    lower, _ = _digit_beyond(keys & 0xFFFF, weights.where(uppers == upper.int(), 0), spare)
    return _in_order((((upper - (1 << 15)) << 16) | lower).int()).view(torch.float32)


def _in_order(bits: Tensor) -> Tensor:
    """Turn the bits of floats into integers of the same order, or back."""
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


def _digit_beyond(digits: Tensor, weights: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """`_first_beyond` for the weights of all 16-bit digits. It goes byte by byte, since a long running sum is slow."""
    buckets = weights.new_zeros(len(weights), 1 << 16).scatter_add_(1, digits.long(), weights).view(-1, 256, 256)
    upper, spare = _first_beyond(buckets.sum(2), spare)
    lower, spare = _first_beyond(buckets.gather(1, upper[..., None].expand(-1, 1, 256))[:, 0], spare)
    return upper * 256 + lower, spare


def _first_beyond(weights: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each row's running sum first exceeds `spare`, and what the earlier weights leave of that."""
    fits = weights.cumsum(1) <= spare
    return fits.sum(1, keepdim=True), spare - (weights * fits).sum(1, keepdim=True)
