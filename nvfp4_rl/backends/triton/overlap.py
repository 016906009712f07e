"""Programmatic dependent launch: a kernel starts while the one before it still runs.

A kernel that is launched with `launch_pdl=True` must call `await_inputs` before it reads, writes or returns. It must
not call it inside a loop, since Triton's pipelining would move loads above it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs() -> None:
    """Wait until all earlier kernels have ended, and let the next one start."""
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    """Ask for `BYTES` from each pointer to be brought into L2. This reads nothing, so it need not wait."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; // $0",
        "=r,l,r",
        [starts, tl.full(starts.shape, BYTES, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
