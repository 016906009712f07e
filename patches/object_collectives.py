"""PyTorch unpickles whatever arrives in a collective of objects, and Megatron's optimizer and checkpoints use those.

They send only descriptions of tensors and files, and exceptions. With this, a pickle can name nothing else.
"""

import pickle
import sys
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import torch
from torch.distributed import distributed_c10d

_DESCRIBING = ("torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.")
_PLAIN = {
    "builtins": {"set", "frozenset", "slice", "list", "dict"},
    "collections": {"OrderedDict", "defaultdict"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "traceback": {"StackSummary", "FrameSummary"},
    "torch": {"Size", "device"},
    "torch.serialization": {"_get_layout"},
    "numpy": {"dtype"},
    "numpy._core.multiarray": {"scalar"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        is_plain = name in _PLAIN.get(module.removesuffix("._local"), ())  # Python 3.13's paths are in pathlib._local
        if is_plain or isinstance(found, torch.dtype) or (isinstance(found, type) and _only_describes(found)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"a message from another rank names {module}.{name}, which no rank sends.")


def _only_describes(kind: type) -> bool:
    is_record = is_dataclass(kind) or issubclass(kind, Enum | tuple)
    return issubclass(kind, BaseException) or (is_record and kind.__module__.startswith(_DESCRIBING))


def apply() -> None:
    distributed_c10d._unpickler = _Unpickler
