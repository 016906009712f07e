"""From a name in a recipe to a user's function."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from nvfp4_rl.errors import UserError, did_you_mean


def load_function(name: str, shipped: Mapping[str, str]) -> Callable[..., Any]:
    """Return a shipped function by name, or the one at `package.module:name` or `file.py:name`."""
    source, colon, attribute = shipped.get(name, name).rpartition(":")
    if not colon:
        choices = f"{', '.join(shipped)}, package.module:function or file.py:function"
        raise UserError(f"expected {choices}, not '{name}'.{did_you_mean(name, shipped)}")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else import_module(source)
    except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
        raise UserError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f"{source} has no function '{attribute}'.{did_you_mean(attribute, dir(module))}")
    return function


@cache
def _import_file(path: Path) -> Any:
    name = f"_nvfp4_rl_user_{path.stem}"
    while name in sys.modules:  # two sets may each have a reward.py
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module
