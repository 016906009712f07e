"""From a recipe file and `key=value` settings to a `Recipe`: defaults, extended files, the file, the settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nvfp4_rl.config import yaml_text
from nvfp4_rl.config.messages import explain
from nvfp4_rl.config.migrations import move_keys
from nvfp4_rl.config.paths import SHIPPED, find_recipe, resolve_paths, value_at
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Pretrain, Recipe, Sft, key_error
from nvfp4_rl.config.uses import Use, reduced_for, unread_sections
from nvfp4_rl.config.yaml_text import Document, Location
from nvfp4_rl.errors import Key, UserError, did_you_mean, dotted

MAX_EXTENDS_DEPTH = 8
MAX_FILES = 64

_DEFAULT_PRESET = "nvfp4_rl"


def load_recipe(file: str | Path, settings: Sequence[str] = (), use: Use = "train") -> Recipe:
    path = find_recipe(Path(file), Path())
    optimizers = {"pretrain": Pretrain().optimizer, "sft": Sft().optimizer}
    document = Document({key: {"optimizer": own.model_dump(exclude_defaults=True)} for key, own in optimizers.items()})
    _overlay(document, _read_with_bases(path, (), []))
    if "precision" not in document.values:
        document.values["precision"] = load_precision(_DEFAULT_PRESET, {}).model_dump()
    return _with_settings(document, path, settings, use)


def changed_recipe(values: dict[str, Any], origin: Path, settings: Sequence[str]) -> Recipe:
    """Return the recipe that has these plain `values`, and `settings` on top."""
    keys = (tuple(key.split(".")) for key in yaml_text.flatten(values))
    return _with_settings(Document(values, dict.fromkeys(keys, Location(origin, 1))), origin, settings, "train")


def _with_settings(document: Document, path: Path, settings: Sequence[str], use: Use) -> Recipe:
    for setting in _parse_settings(settings):
        move_keys(setting)
        _expand_presets(setting, Path(), (), [])
        _overlay(document, setting)
    document.locations[()] = Location(path, 1)
    resolve_paths(document, unread_sections(use))
    try:
        recipe = Recipe.model_validate(document.values)
    except ValidationError as error:
        raise key_error(*explain(error), document.locations) from None
    recipe._locations = document.locations
    return reduced_for(use, recipe)


def stored_recipe(values: dict[str, Any], checkpoint: Path) -> Recipe:
    """Return the recipe that a checkpoint was saved with. Its keys have been migrated."""
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        key, problem = explain(error)
        raise UserError(f"{checkpoint} has a recipe that this release cannot read: {dotted(key)}: {problem}") from None


def load_precision(name: str | Path, keys: Mapping[str, Any]) -> Precision:
    """Return a preset's or a file's `precision` section, with `keys` on top."""
    document = Document({"precision": str(name)})
    _expand_presets(document, Path(), (), [])
    given = Document({"precision": dict(keys)})
    move_keys(given)
    _overlay(document, given)
    try:
        return Precision.model_validate(document.values["precision"])
    except ValidationError as error:
        locations = {key: location for key, location in document.locations.items() if not keys}
        raise key_error(*explain(error, within=("precision",)), locations) from None


def _read_with_bases(path: Path, descendants: tuple[Path, ...], seen: list[Path]) -> Document:
    chain = " -> ".join(map(str, (*descendants, path)))
    seen.append(path)
    if any(path.samefile(descendant) for descendant in descendants):
        raise UserError(f"{descendants[-1]}: extends: the files extend each other in a circle: {chain}.")
    if len(descendants) > MAX_EXTENDS_DEPTH or len(seen) > MAX_FILES:
        raise UserError(f"{path}: extends: more than {MAX_EXTENDS_DEPTH} levels or {MAX_FILES} files: {chain}.")
    own = yaml_text.read_file(path)
    if not isinstance(own.values, dict):
        raise UserError(f"{path}: a recipe must be a mapping, with lines such as 'steps: 100'.")
    move_keys(own)
    extends = own.values.pop("extends", None) or []
    document = Document({})
    for base in extends if isinstance(extends, list) else [extends]:
        if not isinstance(base, str):
            raise key_error(("extends",), "expected a path or a list of paths.", own.locations)
        base_path = _find(base, path.parent, ("extends",), own)
        _overlay(document, _read_with_bases(base_path, (*descendants, path), seen))
    _expand_presets(own, path.parent, (*descendants, path), seen)
    _overlay(document, own)
    return document


def _find(name: str, folder: Path, key: Key, document: Document) -> Path:
    try:
        return find_recipe(Path(name), folder)
    except UserError as error:
        raise key_error(key, str(error), document.locations) from None


def _parse_settings(settings: Sequence[str]) -> list[Document]:
    documents = []
    for setting in settings:
        name, equals, text = setting.partition("=")
        key = tuple(name.split("."))
        if not equals or not all(key):
            raise UserError(f"{Location()}: '{setting}' is not of the form key=value, such as steps=10.")
        if text.lstrip().startswith(("[", "{", '"', "'")) or text in ("", "null", "~"):
            document = yaml_text.parse(text, prefix=key)
        else:  # the shell has delimited it already, so a '#', ':' or '*' is part of the value
            document = Document(yaml_text.Unquoted(text))
        for size in range(len(key), 0, -1):
            document.values = {key[size - 1]: document.values}
        document.locations[key] = Location()
        documents.append(document)
    return documents


def _overlay(document: Document, newer: Document) -> None:
    """Merge `newer` into `document`. Mappings merge key by key. Anything else, lists too, replaces what was there."""

    def merged(old: Any, new: Any) -> Any:
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {name: merged(old.get(name), value) for name, value in new.items()}

    document.values = merged(document.values, newer.values)
    for key, location in newer.locations.items():
        document.locations[key] = location
        for size in range(1, len(key)):
            document.locations.setdefault(key[:size], location)


def _expand_presets(document: Document, folder: Path, descendants: tuple[Path, ...], seen: list[Path]) -> None:
    """Where a `precision` is a preset's name or a file, put that one's whole `precision` in its place."""
    for prefix in ((), ("pretrain",), ("sft",), ("rollout",), ("algorithm", "teacher")):
        values = value_at(document.values, *prefix)
        key = (*prefix, "precision")
        if not isinstance(values, dict) or not isinstance(name := values.get("precision"), str):
            continue
        presets = {path.stem: path for path in sorted((SHIPPED / "precision").glob("*.yaml"))}
        if name not in presets and not Path(name).suffix:
            problem = f"no preset '{name}'; there are {', '.join(presets)}.{did_you_mean(name, presets)}"
            raise key_error(key, problem, document.locations)
        path = presets.get(name) or _find(name, folder, key, document)
        preset = _read_with_bases(path, descendants, seen)
        if not isinstance(preset.values.get("precision"), dict):
            raise key_error(key, f"{path} has no 'precision' section.", document.locations)
        values["precision"] = Precision().model_dump() | preset.values["precision"]
        inner_keys = (inner for inner in preset.locations if inner[:1] == ("precision",))
        document.locations |= {(*prefix, *inner): preset.locations[inner] for inner in inner_keys}
