"""Top-k and top-p, for evaluations. They draw again after the sampler's step, outside its CUDA graphs."""

from collections.abc import Iterator, Mapping
from itertools import batched

import torch
from torch import Tensor

from nvfp4_rl.engine.requests import Completion, SamplingParams
from nvfp4_rl.model.language_model import LanguageModel

_ROWS_AT_ONCE = 32  # sorting takes some 40 bytes for each token of the vocabulary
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
    backend = model.blueprint.backend
    device = hidden.device
    for sampling, all_rows in rows_by_sampling.items():
        for rows in map(list, batched(all_rows, _ROWS_AT_ONCE)):
            seeds = torch.tensor([draws[row][0].seed for row in rows], device=device)
            positions = torch.tensor([draws[row][1] for row in rows], dtype=torch.int32, device=device)
            divisor = model.logit_temperature(torch.full((len(rows),), sampling.temperature, device=device))
            logits = model.logits(hidden[rows])
            tokens = backend.sample(truncated(logits, divisor, sampling), divisor, seeds, positions)
            yield from zip(rows, tokens.tolist(), backend.score(logits, tokens, divisor).logprob.tolist(), strict=True)


def truncated(logits: Tensor, temperature: Tensor, sampling: SamplingParams) -> Tensor:
    """Return the logits with -inf for the tokens that may not be drawn. Those that tie with the last one stay."""
    ranked = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1])).values
    lowest = ranked[:, -1:]
    if sampling.top_p is not None and sampling.top_p < 1:
        weights = (((ranked - ranked[:, :1]) / temperature[:, None]).exp() * _UNIT).long()
        sums = weights.cumsum(1).double()
        lowest = ranked.gather(1, (sums < sampling.top_p * sums[:, -1:]).sum(1, keepdim=True))
    return logits.masked_fill(logits < lowest, -torch.inf)
