"""How the Triton kernels divide their work on Hopper. No tile changes a result's bits."""

from triton import cdiv, next_power_of_2

from nvfp4_rl.backends.hopper.limits import LATENT_SCORE_BYTES
from nvfp4_rl.backends.triton.attention import AttentionTile
from nvfp4_rl.backends.triton.latent_attention import LatentTiles
from nvfp4_rl.backends.triton.linear import MatmulTile

_PROCESSORS = 132

# From the most to the least work per program, each with the fewest programs that it pays for.
_MATMUL_TILES = {
    MatmulTile(rows=128, columns=256, depth=64, warps=8, buffers=3): 120,
    MatmulTile(rows=64, columns=128, depth=128, warps=4, buffers=4): 120,
    MatmulTile(rows=64, columns=64, depth=128, warps=4, buffers=5): 64,
    MatmulTile(rows=64, columns=32, depth=256, warps=4, buffers=4): 64,
    MatmulTile(rows=16, columns=128, depth=128, warps=4, buffers=4): 512,
    MatmulTile(rows=16, columns=64, depth=256, warps=4, buffers=4): 64,
    MatmulTile(rows=16, columns=32, depth=256, warps=2, buffers=6): 0,
}
_MIXING_TILES = [
    MatmulTile(rows=128, columns=256, depth=64, warps=8, buffers=3),
    MatmulTile(rows=64, columns=256, depth=64, warps=4, buffers=3),
    MatmulTile(rows=64, columns=128, depth=64, warps=4, buffers=4),
    MatmulTile(rows=16, columns=128, depth=64, warps=4, buffers=5),
    MatmulTile(rows=16, columns=32, depth=64, warps=2, buffers=9),
]
_BUSY_PROGRAMS = 120


def matmul_tile(rows: int, columns: int) -> MatmulTile:
    """Return the largest tile that the output fills and that keeps the card busy."""
    return next(
        tile
        for tile, fewest in _MATMUL_TILES.items()
        if tile.rows < 2 * max(rows, 16)
        and tile.columns < 2 * max(columns, 32)
        and cdiv(rows, tile.rows) * cdiv(columns, tile.columns) >= fewest
    )


def by_head_tile(rows: int) -> MatmulTile:
    if rows <= 32:
        return MatmulTile(rows=16, columns=64, depth=128, warps=4, buffers=4)
    return MatmulTile(rows=64, columns=128, depth=64, warps=4, buffers=4)


def grouped_tile(rows: int, experts: int) -> MatmulTile | None:
    """Return None where the experts have so many rows that PyTorch's kernel is the faster."""
    if rows <= 8 * experts:
        return MatmulTile(rows=16, columns=64, depth=128, warps=4, buffers=4)
    if rows <= 16 * experts:
        return MatmulTile(rows=32, columns=128, depth=128, warps=4, buffers=3)
    return None


def attention_shares(programs: int, chunks: int) -> int:
    """Return among how many programs a decoding sequence's chunks are dealt, so that few sequences fill the card."""
    return 1 if programs >= 256 else min(cdiv(1024, programs), chunks)


def attention_tile(rows: int, programs: int, shares: int = 1) -> AttentionTile:
    if rows > 64:
        return AttentionTile(rows=128, warps=8, buffers=4)
    if programs * shares <= _PROCESSORS:  # a program that is alone on its processor reads further ahead
        return AttentionTile(rows=64, warps=4, buffers=6)
    if shares > 1 and rows <= 16:
        return AttentionTile(rows=16, warps=2, buffers=5)
    return AttentionTile(rows=64, warps=4, buffers=3)


def latent_tiles(queries: int, heads: int, rank: int) -> LatentTiles:
    """One program walks all keys of its query's heads and columns, so few queries need small tiles to fill the card."""
    rows = min(max(next_power_of_2(heads), 16), 128)
    scoring = MatmulTile(rows, columns=128, depth=64, warps=8 if rows == 128 else 4, buffers=3)
    fitting = (tile for tile in _MIXING_TILES if tile.rows <= rows and rank % tile.columns == 0)
    busy = (tile for tile in fitting if queries * cdiv(heads, tile.rows) * (rank // tile.columns) >= _BUSY_PROGRAMS)
    return LatentTiles(scoring, next(busy, _MIXING_TILES[-1]), LATENT_SCORE_BYTES)
