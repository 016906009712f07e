"""Functions of the script or notebook that started the job. No other process can import them, so it gets copies."""

import os
import pickle
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle

from nvfp4_rl.errors import UserError

VARIABLE = "NVFP4_RL_SCRIPT_FUNCTIONS"  # names their file
SCRIPT = "__main__"


def pickled(function: Callable[..., Any]) -> bytes:
    """It holds the script's variables and helpers that the function uses, so it also tells when those change."""
    try:
        return cloudpickle.dumps(function)
    except Exception as error:  # pickling runs the user's code
        way_out = "Let it make such objects when it is called, or put it into a file and name it as file.py:f."
        raise UserError(f"it runs in other processes, and cannot be copied to them: {error}. {way_out}") from None


def write_copies(copies: Mapping[str, bytes], file: Path) -> None:
    file.write_bytes(pickle.dumps(copies))


@cache
def copies() -> dict[str, bytes]:
    """Return them pickled, by their names in the recipe."""
    return pickle.loads(Path(os.environ[VARIABLE]).read_bytes()) if VARIABLE in os.environ else {}
