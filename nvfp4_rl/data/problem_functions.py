"""Rows from a function of the user's, which `data.path` names."""

import inspect
import logging
import random
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from nvfp4_rl.config.data import Source
from nvfp4_rl.data.tables import Row
from nvfp4_rl.envs.loading import load_function
from nvfp4_rl.envs.problem import Problem, as_messages
from nvfp4_rl.errors import UserError, dotted

logger = logging.getLogger(__name__)


def generated_rows(source: Source, evaluating: bool) -> list[Row]:
    """Every rank and every resumed run calls it anew, so its random numbers are seeded, and the same for every run."""
    function = load_function(source.path, {})
    split = source.split or ("test" if evaluating else "train")
    offered = {"rng": random.Random(split), "split": split}
    wanted = {name: value for name, value in offered.items() if name in inspect.signature(function).parameters}
    try:
        with _seeded(split):
            returned = function(**wanted)
            is_a_series = isinstance(returned, Iterable) and not isinstance(returned, str | Mapping)
            limit = None if isinstance(returned, Sized) else source.max_generated
            items = list(islice(returned, limit)) if is_a_series else None
    except Exception:  # it is the user's code, and may raise anything
        raise UserError(f"it failed:\n{traceback.format_exc()}") from None
    if items is None:
        raise UserError(f"it must return or yield problems, and returned {returned!r:.100}.")
    if len(items) == limit:
        logger.info(f"{source.path}: took its first {limit:,} problems, by {dotted(source.key('max_generated'))}.")
    return [Row(f"problem {number}", _cells(item)) for number, item in enumerate(items, 1)]


def _cells(item: Any) -> dict[str, Any]:
    if isinstance(item, str):
        return {"prompt": item}
    if isinstance(item, Mapping):
        return {str(name): value for name, value in item.items()}
    if not isinstance(item, Problem):
        raise UserError(f"a problem must be a text, a mapping of columns or a Problem, not {item!r:.100}.")
    prompt = item.prompt if isinstance(item.prompt, str) else list(map(_as_cell, as_messages(item.prompt)))
    optional = {"answer": item.answer, "tools": list(item.tools), "chat_template_kwargs": dict(item.template_kwargs)}
    return {**item.row, "prompt": prompt} | {
        name: cell for name, cell in optional.items() if cell not in (None, [], {})
    }


def _as_cell(message: Any) -> Any:
    return message if isinstance(message, Mapping) else message.as_dict()


@contextmanager
def _seeded(split: str) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(split)
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
