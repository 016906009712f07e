"""Programmatic dependent launch: from Hopper on, a kernel starts while earlier ones still run.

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
def await_inputs(IS_BRIEF: tl.constexpr = False) -> None:
    """Wait until all earlier kernels have ended, and then let the next one start.

    On Hopper, a kernel that `IS_BRIEF` lets it start at once. So the CUDA kernels behind it fetch their weights and
    keys while memory would be idle. `cuda/launching.py` has the rule that this asks for.
    """
    if cuda_capability_geq(9):
        if IS_BRIEF and not cuda_capability_geq(10):
            tl.extra.cuda.gdc_launch_dependents()
            tl.extra.cuda.gdc_wait()
        else:
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
