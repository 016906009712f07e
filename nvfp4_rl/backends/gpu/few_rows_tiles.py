from triton import cdiv

from nvfp4_rl.backends.cuda.few_rows import FewRowsTile


def plain(rows: int, experts: int, outputs: int) -> FewRowsTile | None:
    if rows > 32 * experts:
        return None
    if experts > 1:
        return FewRowsTile(8 if rows <= 4 * experts else 32, 4, 1, 128, 2, 104)
    return FewRowsTile(8 if rows <= 8 else 16 if rows <= 16 else 32, min(cdiv(outputs, 16 * 132), 4), 1, 256, 1, 208)


def packed(rows: int, experts: int, outputs: int) -> FewRowsTile | None:
    if rows > 24 * experts:
        return None
    height = 8 if rows <= 4 * experts else 16 if rows <= 10 * experts else 32
    return FewRowsTile(height, 4, 1, 256 if height < 32 else 128, 3, 70)
