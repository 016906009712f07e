"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it still runs.

A kernel that is launched with `launch_pdl` must call `await_inputs` before it reads, writes or returns. It must not
call it inside a loop, since Triton's pipelining would move loads above it.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


import os
_EARLY = tl.constexpr(int(os.environ.get("EARLY", 1)))


@cache
def can_overlap() -> bool:
    return bool(cuda_capability_geq(9))


@triton.jit
def await_inputs(HOLDS_BACK: tl.constexpr = False) -> None:
    """Wait until all earlier kernels have ended. The next one may start at once, unless this `HOLDS_BACK` till then."""
    if cuda_capability_geq(9):
        if HOLDS_BACK or not _EARLY:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
