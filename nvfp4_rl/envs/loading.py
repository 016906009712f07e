"""From a name in a recipe to a user's function."""

import hashlib
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from nvfp4_rl.envs.script_functions import SCRIPT, copies
from nvfp4_rl.errors import UserError, did_you_mean


def load_function(name: str, shipped: Mapping[str, str]) -> Callable[..., Any]:
    """Return a shipped function by name, or the one at `package.module:name` or `file.py:name`."""
    source, colon, attribute = shipped.get(name, name).rpartition(":")
    if not colon:
        choices = ", ".join([*shipped, "package.module:function or file.py:function"])
        raise UserError(f"expected {choices}, not '{name}'.{did_you_mean(name, shipped)}")
    if source == SCRIPT and name not in copies():
        raise UserError(f"{name} is a function of the program that called nvfp4_rl.run. Here, name it as file.py:f.")
    try:
        if name in copies():
            return pickle.loads(copies()[name])
        module = _import_file(Path(source)) if source.endswith(".py") else import_module(source)
    except (Exception, SystemExit) as error:  # it is the user's code, and may raise anything
        raise UserError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f"{source} has no function '{attribute}'.{did_you_mean(attribute, dir(module))}")
    return function


def code_fingerprint(names: Collection[str]) -> str:
    """Hash the files of these loaded functions, and the neighbours that they imported. Libraries do not count."""
    sources = [name.rpartition(":")[0] for name in names if ":" in name and name not in copies()]
    files = {_file_of(_import_file(Path(each)) if each.endswith(".py") else import_module(each)) for each in sources}
    own = set(filter(None, files))
    libraries = (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent.parent)
    imported = set(filter(None, map(_file_of, list(sys.modules.values()))))
    homes = [file.parent for file in own]
    own |= {file for file in imported if _is_under(file, homes) and not _is_under(file, libraries)}
    texts = [*map(Path.read_bytes, own), *(copies()[name] for name in copies().keys() & names)]
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(text).digest() for text in texts))).hexdigest()


def _file_of(module: Any) -> Path | None:
    name = inspect.getattr_static(module, "__file__", None)  # a lazy module would import all that it has
    return Path(name) if isinstance(name, str) and Path(name).is_file() else None


def _is_under(file: Path, folders: Iterable[Path]) -> bool:
    return any(map(file.is_relative_to, folders))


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
