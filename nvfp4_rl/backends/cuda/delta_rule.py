"""Hopper's walk of the gated delta rule. `triton/delta_rule.py` prepares its inputs, and has other chips' walk."""

from torch import Tensor

from nvfp4_rl.backends.cuda.launching import Kernel
from nvfp4_rl.backends.triton.delta_rule import Walk

_ROWS = 32  # of a head's matrix, for one block. So one sequence of Qwen3.5-35B-A3B has a block for nearly every SM
_SHARED_BYTES = 19 << 10


def walk(work: Walk, out: Tensor) -> None:
    spec, sequences, recurrence = work.spec, work.sequences, work.recurrence
    constants = {
        "KEY_HEADS": spec.key_heads,
        "HEADS": spec.heads,
        "SIZE": spec.key_size,
        "ROWS": _ROWS,
        "SHARED_BYTES": _SHARED_BYTES,
    }
    Kernel("delta_rule", tuple(constants.items()), 4 * _ROWS, _SHARED_BYTES).launch(
        (spec.heads * spec.value_size // _ROWS, len(sequences.queries)),
        work.mixed,
        work.gates,
        work.state.matrices,
        out,
        sequences.query_starts,
        sequences.key_lengths,
        recurrence.slots,
        recurrence.absorbed,
        recurrence.settled,
        work.state.recent.shape[1],
    )
