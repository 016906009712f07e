"""Finding the files that a recipe names. The job runs in another folder, so every path becomes absolute."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvfp4_rl.config.algorithm import TEACHER, UNQUANTIZED
from nvfp4_rl.config.data import GENERATED, named_sets, names_a_function
from nvfp4_rl.config.recipe import Recipe, key_error
from nvfp4_rl.config.yaml_text import Document
from nvfp4_rl.errors import Key, UserError, did_you_mean, dotted

SHIPPED = (Path(__file__).parent.parent / "recipes").resolve()
DRAFTER = "rollout.speculation.drafter"

_INPUTS = ["model.path", "model.tokenizer", "data.path", "data.eval_path", "pretrain.data", "sft.data", "sft.eval_data"]
_INPUTS += [TEACHER, "data.reward", "data.environment", "algorithm.loss", "algorithm.advantage"]
_FUNCTIONS = ("reward", "environment", "loss", "advantage")
_BUILT_IN = (*GENERATED, "bytes", UNQUANTIZED)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt", ".gz")


def find_recipe(name: Path, folder: Path) -> Path:
    """Look in `folder`, then among the shipped recipes, so that those work from anywhere."""
    shipped_name = Path(*name.parts[1:]) if name.parts[:1] == ("recipes",) else name
    candidates = [folder / name.expanduser(), SHIPPED / shipped_name]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    if candidates[0].is_dir():
        raise UserError(f"{candidates[0]} is a folder. Name a recipe, which is a YAML file.")
    raise UserError(f"no such file: {candidates[0]}.{_nearest_file(name, candidates)}")


def resolve_paths(document: Document, unread_sections: Collection[str]) -> None:
    values = document.values
    if _through_ssh(values):
        return  # they are paths on the cluster, where the job checks them
    if isinstance(values.get("output_dir"), str):
        values["output_dir"] = str(Path(values["output_dir"]).expanduser().resolve())
    if isinstance(data := values.get("data"), dict):
        for name in data.keys() & {"path", "eval_path"}:
            with suppress(ValueError):  # validation reports it
                data[name] = named_sets(data[name])
    for key, holder in _file_settings({name: each for name, each in values.items() if name not in unread_sections}):
        text = holder[key[-1]]
        if not _names_function(key, text):
            holder[key[-1]] = text if text in _BUILT_IN else _find_input(text, key, document)
        elif ".py:" in text:
            file, _, attribute = text.rpartition(":")
            holder[key[-1]] = f"{_find_input(file, key, document, hub=False)}:{attribute}"


def local_inputs(recipe: Recipe) -> dict[str, Path]:
    """Return the files and folders that the job reads, by the keys that name them."""
    inputs = {}
    for key, holder in _file_settings(recipe.model_dump()):
        text = holder[key[-1]]
        path = Path(text.rpartition(":")[0] if _names_function(key, text) else text)
        if path.is_absolute():
            inputs[dotted(key)] = path
    return inputs


def function_names(recipe: Recipe) -> dict[Key, str]:
    """Return the functions that the recipe names by a file or a module, by their keys."""
    texts = {key: holder[key[-1]] for key, holder in _file_settings(recipe.model_dump())}
    return {key: text for key, text in texts.items() if _names_function(key, text) and ":" in text}


def revision_keys(recipe: Recipe) -> dict[str, str]:
    """Return the keys that may name something on the hub, each with the key of its revision."""
    keys = {"model.path": "model.revision", "model.tokenizer": "model.tokenizer_revision"}
    keys |= {"data.path": "data.revision", "data.eval_path": "data.eval_revision"}
    keys |= {"sft.data": "sft.revision", "sft.eval_data": "sft.eval_revision", TEACHER: "algorithm.teacher.revision"}
    if recipe.rollout.speculation.method == "drafter":
        keys[DRAFTER] = f"{DRAFTER}_revision"
    sources = [*recipe.data.training_sets().values(), *recipe.data.evaluation_sets().values()]
    return keys | {dotted(source.key("path")): dotted(source.key("revision")) for source in sources}


def hub_inputs(recipe: Recipe) -> dict[str, str]:
    """Return the names of the hub's models and data sets that the job reads, by their keys."""
    names = {key: recipe.value(key) for key in revision_keys(recipe)}
    return {key: name for key, name in names.items() if isinstance(name, str) and _HUB_NAME.fullmatch(name)}


def _file_settings(values: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
    """Yield each key whose text may name a file, and the mapping or list that holds that text."""
    for key in (tuple(each.split(".")) for each in _INPUTS):
        yield from _texts_at(value_at(values, *key[:-1]), key)
    speculation = value_at(values, "rollout", "speculation")
    if value_at(speculation, "method") == "drafter":
        yield from _texts_at(speculation, tuple(DRAFTER.split(".")))


def _texts_at(holder: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    value = holder.get(key[-1]) if isinstance(holder, dict) else None
    if isinstance(value, str):
        yield key, holder
    elif isinstance(value, list) and key[-1] in _FUNCTIONS:
        yield from (((*key, index), value) for index, item in enumerate(value) if isinstance(item, str))
    elif isinstance(value, dict) and key[0] == "data":
        for name, source in value.items():
            for field in ("path", *_FUNCTIONS):
                yield from _texts_at(source, (*key, name, field))


def _names_function(key: Key, text: str) -> bool:
    return isinstance(key[-1], int) or key[-1] in _FUNCTIONS or (key[0] == "data" and names_a_function(text))


def _through_ssh(values: Any) -> bool:
    return value_at(values, "launch", "slurm", "ssh") is not None


def value_at(values: Any, *names: str) -> Any:
    for name in names:
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _find_input(text: str, key: Key, document: Document, hub: bool = True) -> str:
    """Look in the working folder, then beside the file that names it. What is in neither may be on the hub."""
    path = Path(text).expanduser()
    locations = (document.locations.get(key[:size]) for size in range(len(key), 1, -1))
    location = next(filter(None, locations), None)
    candidates = [path, *([location.file.parent / path] if location and location.file else [])]
    for candidate in candidates:
        if text and candidate.exists():
            return str(candidate.absolute())
    if hub and _HUB_NAME.fullmatch(text) and path.suffix not in _FILE_SUFFIXES and not path.parent.is_dir():
        return text
    if text.startswith("generated:"):
        raise key_error(key, f"no such task: {text}. There are {', '.join(GENERATED)}.", document.locations)
    raise key_error(key, f"no such file or folder: {text}.{_nearest_file(path, candidates)}", document.locations)


def _nearest_file(name: Path, candidates: list[Path]) -> str:
    neighbours = [entry.name for candidate in candidates for entry in candidate.parent.glob("*")]
    return did_you_mean(name.name, neighbours)
