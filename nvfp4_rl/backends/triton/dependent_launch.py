"""Programmatic dependent launch: a kernel starts while the one before it still runs.

A kernel that is launched with `launch_pdl=True` must call `await_inputs` before it reads, writes or returns. It must
not call it inside a loop, since Triton's pipelining would move loads above it.
"""

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs() -> None:
    """Wait until all earlier kernels have ended, and let the next one start."""
    gdc_wait()
    gdc_launch_dependents()
