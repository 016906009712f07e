"""Functions of the script or notebook that started the job. No other process can import them, so it gets copies."""

import inspect
import os
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from nvfp4_rl.errors import UserError

VARIABLE = "NVFP4_RL_SCRIPT_FUNCTIONS"  # names their file
SCRIPT = "__main__"


class Copy(NamedTuple):
    pickled: bytes
    source: str  # which tells a later run whether it has changed

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Copy":
        source = ""
        with suppress(OSError, TypeError):  # typed at a prompt, or a callable object
            source = inspect.getsource(function)
        try:
            return cls(cloudpickle.dumps(function), source)
        except Exception as error:  # pickling runs the user's code
            way_out = "Let it make such objects when it is called, or put it into a file and name it as file.py:f."
            raise UserError(f"it runs in other processes, and cannot be copied to them: {error}. {way_out}") from None


def write_copies(copies: Mapping[str, Copy], file: Path) -> None:
    file.write_bytes(pickle.dumps(copies))


@cache
def copies() -> dict[str, Copy]:
    """Return them by their names in the recipe."""
    return pickle.loads(Path(os.environ[VARIABLE]).read_bytes()) if VARIABLE in os.environ else {}
