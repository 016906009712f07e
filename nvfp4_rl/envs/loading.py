"""From the names in a recipe to a user's functions."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from nvfp4_rl.config.recipe import Data
from nvfp4_rl.envs.environments import Environment, single_turn
from nvfp4_rl.errors import SettingError, UserError, blaming, did_you_mean

_REWARDS = {
    "math": "nvfp4_rl:math_reward",
    "exact": "nvfp4_rl.envs.environments:exact_reward",
    "checksum": "nvfp4_rl.envs.environments:checksum_reward",
}
_ENVIRONMENTS = {"nim": "nvfp4_rl.envs.nim:play"}


def load_environment(data: Data, further_kwargs: Mapping[str, Any] | None = None) -> Environment:
    kwargs = {**data.environment_kwargs, **(further_kwargs or {})}
    if data.environment is None:
        reward = _bound("data.reward", data.reward, _REWARDS, "(response, answer)", kwargs)
        return partial(single_turn, reward=reward)
    return _bound("data.environment", data.environment, _ENVIRONMENTS, "(problem, rng, **environment_kwargs)", kwargs)


def _bound(key: str, name: str, shipped: Mapping[str, str], arguments: str, kwargs: Mapping[str, Any]) -> Any:
    with blaming(key):
        function = _load_function(name, shipped)
    try:
        inspect.signature(function).bind(None, None, **kwargs)
    except TypeError as error:
        raise SettingError(key, f"it is called with {arguments}: {error}.") from None
    return partial(function, **kwargs)


def _load_function(name: str, shipped: Mapping[str, str]) -> Callable[..., Any]:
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


def _import_file(path: Path) -> Any:
    name = f"_nvfp4_rl_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module
