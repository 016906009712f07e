"""From the arguments of `run` or `Policy` to a job whose ranks can be started."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from nvfp4_rl.api.ranks import Ranks
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.paths import function_names
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.envs.script_functions import SCRIPT, VARIABLE, pickled
from nvfp4_rl.errors import UserError, did_you_mean
from nvfp4_rl.jobs.calls import Start
from nvfp4_rl.jobs.checks import check_settings

type Function = Callable[..., Any]

_KEYS = {
    "reward": "data.reward",
    "environment": "data.environment",
    "problems": "data.path",
    "loss": "algorithm.loss",
    "advantage": "algorithm.advantage",
}

_by_folder = WeakValueDictionary[str, Ranks]()  # in a notebook, running a cell again is the usual way to a second job


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    start: Start
    functions: dict[str, bytes]  # of the caller's, pickled and by their names in the recipe

    @classmethod
    def of(
        cls, file: str | Path, settings: Sequence[str], given: Mapping[str, Function], is_for_own_loop: bool
    ) -> "Job":
        if VARIABLE in os.environ:
            raise UserError(
                "a job has imported a file that starts another. Put that call under `if __name__ == '__main__':`."
            )
        if wrong := [each for each in settings if not isinstance(each, str)]:
            raise UserError(f"a setting is a text such as 'steps=10', not {wrong[0]!r:.100}.")
        named = {keyword: _name(keyword, function, given) for keyword, function in given.items()}
        settings = [*settings, *(f"{_KEYS[keyword]}={name}" for keyword, name in named.items())]
        recipe = load_recipe(file, settings)
        check_settings(recipe.for_own_loop() if is_for_own_loop else recipe)
        functions = _copies(recipe, {name: given[keyword] for keyword, name in named.items()})
        return cls(recipe, Start(str(file), settings, is_for_own_loop), functions)

    def ranks(self) -> Ranks:
        """Under torchrun the caller is a rank itself, and starts only that one."""
        launch = self.recipe.launch
        folder = self.recipe.output_dir
        if (earlier := _by_folder.get(folder)) and not earlier.has_ended:
            raise UserError(f"an earlier Policy of this program still has {folder}. Call its close() first.")
        is_a_rank = "RANK" in os.environ
        if launch.nodes > 1 and not is_a_rank:
            raise self.recipe.error("launch.nodes", "a program starts ranks only on its own machine. Set it to 1.")
        _by_folder[folder] = ranks = Ranks(1 if is_a_rank else launch.processes, self.functions)
        return ranks


def _name(keyword: str, function: Function, given: Mapping[str, Function]) -> str:
    """Return its name in the recipe. A reward's is also the one that it is logged under."""
    if keyword not in _KEYS:
        way_out = did_you_mean(keyword, _KEYS) or f" Give a setting as a text: '{keyword}={function!s:.60}'."
        raise UserError(f"the keywords are {', '.join(_KEYS)}, and not '{keyword}'.{way_out}")
    if not callable(function):
        raise UserError(f"`{keyword}` takes a function. Give anything else as a text: '{_KEYS[keyword]}=...'.")
    name = getattr(function, "__name__", "")
    is_shared = sum(getattr(each, "__name__", "") == name for each in given.values()) > 1
    return f"{SCRIPT}:{name if name.isascii() and name.isidentifier() and not is_shared else keyword}"


def _copies(recipe: Recipe, given: Mapping[str, Function]) -> dict[str, bytes]:
    """Copy also those that the recipe names in the calling script: importing that would run it again."""
    script = sys.modules[SCRIPT]
    own_file = Path(file).resolve() if (file := getattr(script, "__file__", None)) else None
    copies = {}
    for key, name in function_names(recipe).items():
        source, _, attribute = name.rpartition(":")
        if source != SCRIPT and Path(source).resolve() != own_file:
            continue
        function = given.get(name, getattr(script, attribute, None))
        if not callable(function):
            raise recipe.error(key, f"the calling script has not defined a function '{attribute}' so far.")
        try:
            copies[name] = pickled(function)
        except UserError as error:
            raise recipe.error(key, str(error)) from None
    return copies
