"""Top-k and top-p on awkward rows, against their definition. Kernels meet these on a GPU and in the interpreter."""

import torch

from nvfp4_rl.backends.operands import Truncation
from nvfp4_rl.config.recipe import MOST_KEPT


def rules_of(rules, device="cpu"):
    top_k, top_p, is_listed = torch.tensor(rules, dtype=torch.float64, device=device).T.contiguous()
    return Truncation(top_k.int(), top_p, is_listed.int())


def awkward_rows(vocabulary):
    """Return logits, and for each row its top-k, its top-p and whether it is listed."""
    x = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    cases = [
        (4 * x, 0, 0.95, True),
        (4 * x, 0, 1.0, False),
        (4 * x - 50, 20, 0.9, False),
        (4 * x, 0, 1e-9, True),
        (x / 100, 0, 0.95, True),  # flat, so the cap decides
        (x / 100, 0, 0.95, False),  # more than a shortlist
        (-8 + x / 1e3, 5000, 1.0, False),  # apart only in their low bits
        ((2 * x).round(), 300, 1.0, True),  # the cap falls among ties
        (x * 0, 3, 0.5, True),  # signed zeros, too many for a shortlist
        (x.relu().log(), 2 * vocabulary, 0.3, False),
    ]
    return torch.stack([row for row, *_ in cases]), [rule for _, *rule in cases]


def kept_by_definition(row, temperature, top_k, top_p, is_listed):
    ranked, order = (row.double() + 0.0).sort(descending=True, stable=True)
    if 0 < top_k < len(row):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        ranked = ranked[ranked >= ranked[((ranked / temperature).softmax(0).cumsum(0) < top_p).sum()]]
    return order[: min(len(ranked), MOST_KEPT) if is_listed else len(ranked)].sort().values


def assert_truncates_by_definition(backend, logits, rules):
    """Return the lists. An edge may move by what FP32 and the integer sums round away."""
    masked = logits.to(backend.device, copy=True)
    lists = backend.truncate(masked, torch.full_like(masked[:, 0], 0.7), rules_of(rules, backend.device)).cpu()
    for row, after, listed, (top_k, top_p, is_listed) in zip(logits, masked.cpu(), lists, rules, strict=True):
        kept = after.isfinite().nonzero()[:, 0]
        edges = [top_p * (1 + error) if top_p < 1 else 1 for error in (-1e-5, 1e-5)]
        fewest, most = (set(kept_by_definition(row, 0.7, top_k, edge, is_listed).tolist()) for edge in edges)
        assert fewest <= set(kept.tolist()) <= most
        assert torch.equal(after[kept], row[kept])
        expected = kept.tolist() if is_listed else []
        assert listed.tolist() == expected + [-1] * (MOST_KEPT - len(expected))
    return lists
