"""Log-probabilities within the sets that top-k and top-p kept. Sampler and trainer both get theirs here.

`kept` is `[T, MOST_KEPT]`, as `Backend.truncate` returns it.
"""

import torch
from torch import Tensor

from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.operands import ScoreGradients, Scores

_ABSENT = -1e20  # its probability is 0, and unlike -inf it adds no NaN to the entropy


def score_among(backend: Backend, logits: Tensor, kept: Tensor, tokens: Tensor, temperature: Tensor) -> Scores:
    among, _, places = _gathered(logits, kept, tokens)
    return backend.score(among, places, temperature)


def add_gradient_among(backend: Backend, total: Tensor, logits: Tensor, kept: Tensor, rows: ScoreGradients) -> None:
    """Add the gradient of `score_among` to `total`, which has the shape of the logits."""
    among, columns, places = _gathered(logits, kept, rows.tokens)
    grad = backend.logit_gradient(among, rows._replace(tokens=places), total.dtype)
    total.scatter_add_(1, columns, grad.where(kept[:, 1:2] >= 0, 0))  # a set of one would leave a rounding error


def _gathered(logits: Tensor, kept: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the kept tokens' logits, their columns, and each token's place in its set."""
    is_kept = kept >= 0
    # Padding points to different columns, or a GPU's additions to the gradient would queue for one.
    columns = torch.where(is_kept, kept, torch.arange(kept.shape[1], device=kept.device) % logits.shape[1])
    return logits.gather(1, columns).where(is_kept, _ABSENT), columns, (kept == tokens[:, None]).int().argmax(1)
