"""What the scale search knows of an expert's inputs, and how that follows from a sketch of them.

An error `e` in a row of weights costs `e @ H @ e`, where `H` is the mean of the inputs' outer products. `H` is too
large to keep, so it is modelled as `diag(importance) + spread @ spread.T`, with `DIRECTIONS` columns in `spread`.

A profile is BF16 `[E, K/16, 33, 16]`. For each block of 16 columns it has these rows:

    importance   1 row                 what each column's error costs by itself
    spread       a row per column      how much of that error goes into each direction
    correction   a row per direction   what to add to the block for each unit of error that earlier blocks left there
"""

from functools import cache

import torch
from torch import Tensor

from nvfp4_rl.quant.nvfp4 import BLOCK

DIRECTIONS = BLOCK  # so that spread and correction are square
PARTS = (1, BLOCK, DIRECTIONS)  # the rows of importance, spread and correction

_DAMPING = 0.01  # of the mean square. Without it, a column that was quiet in the sample gets huge corrections
_TRUST = 0.7  # the share of the sketched directions that counts as such: they come from a small sample


def sketch(rows: Tensor) -> Tensor:
    """Return FP64 `[K, 1 + DIRECTIONS]` sums over the rows: `H`'s diagonal, and `H` times fixed random vectors."""
    rows = rows.double()
    products = rows.T @ (rows @ _probes(rows.shape[1], rows.device))
    return torch.cat([rows.square().sum(0)[:, None], products], 1)


def profile_of(mean_sketches: Tensor) -> Tensor:
    """Turn `[E, K, 1 + DIRECTIONS]` into the experts' profiles. The size of the inputs does not matter."""
    size = mean_sketches[..., :1].mean(1, keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
    squares, products = (mean_sketches / size).split([1, DIRECTIONS], 2)
    probes = _probes(squares.shape[1], squares.device)
    squares = squares + _DAMPING
    products = products + _DAMPING * probes

    # Nystrom's approximation. It never exceeds H, so what it leaves of the diagonal is positive.
    root = torch.linalg.cholesky(probes.T @ products, upper=True)
    spread = _TRUST**0.5 * torch.linalg.solve_triangular(root, products, upper=True, left=False)
    importance = squares - spread.square().sum(2, keepdim=True)

    # The cheapest way for this block and all later ones to cancel an error. Each block does only its own part.
    importance, spread = (each.unflatten(1, (-1, BLOCK)) for each in (importance, spread))
    leverage = (spread / importance).mT
    from_here_on = (leverage @ spread).flip(1).cumsum(1).flip(1)
    correction = torch.linalg.solve(from_here_on + torch.eye(DIRECTIONS, device=spread.device), leverage)
    return torch.cat([importance.mT, spread, correction], 2).bfloat16()


def profile_shape(experts: int, columns: int) -> tuple[int, int, int, int]:
    return experts, columns // BLOCK, sum(PARTS), BLOCK


def random_profile(experts: int, columns: int) -> Tensor:
    """A stand-in, for checking and timing kernels. A few profiles repeat, since a CPU is slow to make many."""
    rows = torch.randn(min(experts, 3), 2 * DIRECTIONS, columns, generator=torch.Generator().manual_seed(1))
    return profile_of(torch.stack([sketch(each) for each in rows]))[torch.arange(experts) % len(rows)]


@cache
def _probes(columns: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(columns, DIRECTIONS, dtype=torch.float64, generator=generator).to(device)
