"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it still runs.

A kernel that is launched with `launch_pdl` must call `await_inputs` before it reads, writes or returns. It must not
call it inside a loop, since Triton's pipelining would move loads above it.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@cache
def can_overlap() -> bool:
    return bool(cuda_capability_geq(9))


@triton.jit
def await_inputs() -> None:
    """Wait until all earlier kernels have ended, and let the next one start."""
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
