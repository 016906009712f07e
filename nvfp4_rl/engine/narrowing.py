"""Top-k and top-p, for evaluations. They draw again after the sampler's pass, outside its CUDA graphs."""

from collections.abc import Iterator, Mapping
from itertools import batched

import torch
from torch import Tensor

from nvfp4_rl.engine.requests import Completion, Narrowing
from nvfp4_rl.model.language_model import LanguageModel

_ROWS_AT_ONCE = 32  # sorting takes some 40 bytes for each token of the vocabulary
_UNIT = 2.0**32  # probabilities are summed as integers, since a GPU's order of additions depends on the batch


def draw_narrowed(
    model: LanguageModel, hidden: Tensor, sampled: Mapping[int, Completion]
) -> Iterator[tuple[int, int, float]]:
    """Yield the row, the token and its log-probability before narrowing, for each completion that asks for it."""
    rows_by_rule: dict[tuple[Narrowing, float], list[int]] = {}
    for row, completion in sampled.items():
        request = completion.request
        if request.narrowing and request.temperature:
            rows_by_rule.setdefault((request.narrowing, request.temperature), []).append(row)
    backend = model.blueprint.backend
    device = hidden.device
    for (narrowing, temperature), all_rows in rows_by_rule.items():
        for rows in map(list, batched(all_rows, _ROWS_AT_ONCE)):
            completions = [sampled[row] for row in rows]
            seeds = torch.tensor([each.seed for each in completions], device=device)
            positions = torch.tensor([len(each.tokens) - 1 for each in completions], dtype=torch.int32, device=device)
            divisor = model.logit_temperature(torch.full((len(rows),), temperature, device=device))
            logits = model.logits(hidden[rows])
            tokens = backend.sample(narrowed(logits, divisor, narrowing), divisor, seeds, positions)
            yield from zip(rows, tokens.tolist(), backend.score(logits, tokens, divisor).logprob.tolist(), strict=True)


def narrowed(logits: Tensor, temperature: Tensor, narrowing: Narrowing) -> Tensor:
    """Return the logits with -inf for the tokens that may not be drawn. Those that tie with the last one stay."""
    ranked = logits.topk(min(narrowing.top_k or logits.shape[1], logits.shape[1])).values
    lowest = ranked[:, -1:]
    if narrowing.top_p is not None and narrowing.top_p < 1:
        weights = (((ranked - ranked[:, :1]) / temperature[:, None]).exp() * _UNIT).long()
        sums = weights.cumsum(1).double()
        lowest = ranked.gather(1, (sums < narrowing.top_p * sums[:, -1:]).sum(1, keepdim=True))
    return logits.masked_fill(logits < lowest, -torch.inf)
