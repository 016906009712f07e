"""How Hopper's GEMMs for few rows divide their work, and up to how many rows they are the fastest.

These were tuned inside whole layers, since each kernel fetches its weights while its neighbours run.
"""

from triton import cdiv, next_power_of_2

from nvfp4_rl.backends.cuda.few_rows import FewRowsTile

_PROCESSORS = 132


def of_bf16_matrix(rows: int, outputs: int) -> FewRowsTile | None:
    strips = cdiv(outputs, 16)
    if strips * cdiv(rows, 8) <= _PROCESSORS:  # a router: the card has a processor for each strip and eight rows
        return FewRowsTile(rows=8, warps=1, strips=1, depth=512, blocks=1)
    if rows > 32:
        return None
    warps = min(cdiv(strips, _PROCESSORS), 4)
    is_wide = strips > 32 * _PROCESSORS  # a head
    return FewRowsTile(_holding(rows), warps, strips=2 if is_wide else 1, depth=512 if warps <= 2 else 256, blocks=1)


def of_fp8_matrix(rows: int, outputs: int) -> FewRowsTile | None:
    """It goes on past BF16's rows, since the alternative is to widen the whole matrix first."""
    if rows > 128:
        return None
    return of_bf16_matrix(rows, outputs) or FewRowsTile(rows=32, warps=4, strips=1, depth=256, blocks=2)


def of_bf16_experts(rows: int, experts: int, outputs: int) -> FewRowsTile | None:
    if experts == 1:
        return of_bf16_matrix(rows, outputs)
    if rows <= 2 * experts:
        return FewRowsTile(rows=8, warps=4, strips=1, depth=256, blocks=2)
    if rows <= 16 * experts:
        return FewRowsTile(rows=16 if rows <= 8 * experts else 32, warps=4, strips=2, depth=128, blocks=2)
    return None


def of_nvfp4_matrix(rows: int, outputs: int) -> FewRowsTile | None:
    """For a matrix in pieces, `outputs` counts those of all."""
    if rows > 128:
        return None
    bands = min(cdiv(outputs, 64 * _PROCESSORS), 3)  # of 64 columns, for each processor at a time
    if rows <= 8 and bands == 3:
        return FewRowsTile(rows=8, warps=4, strips=1, depth=512, blocks=3)
    return FewRowsTile(min(_holding(rows), 64), warps=4 * bands, strips=1, depth=256, blocks=1)


def of_nvfp4_experts(rows: int, experts: int, outputs: int, inputs: int) -> FewRowsTile | None:
    if experts == 1:
        return of_nvfp4_matrix(rows, outputs)
    if rows > 32 * experts:
        return None
    if rows > 4 * experts:
        return FewRowsTile(rows=16 if rows <= 10 * experts else 32, warps=4, strips=2, depth=256, blocks=2)
    columns = min(rows, experts) * outputs  # of all experts that have a row, at most
    if inputs <= 1024 and columns <= 192 * _PROCESSORS:  # all weights can be there before the rows are
        return FewRowsTile(rows=8, warps=12, strips=1, depth=256, blocks=1)
    if inputs <= 1024:
        return FewRowsTile(rows=8, warps=4, strips=2, depth=256, blocks=4)
    if columns <= 512 * _PROCESSORS:  # wider tiles would be too few to share out evenly
        return FewRowsTile(rows=8, warps=4, strips=1, depth=256, blocks=4)
    return FewRowsTile(rows=8, warps=4, strips=2, depth=256, blocks=2)


def _holding(rows: int) -> int:
    return max(next_power_of_2(rows), 8)
