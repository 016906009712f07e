"""From a recipe file and `key=value` settings to a `Recipe`: defaults, extended files, the file, the settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nvfp4_rl.config import yaml_text
from nvfp4_rl.config.messages import explain
from nvfp4_rl.config.paths import SHIPPED, find_recipe, resolve_paths
from nvfp4_rl.config.recipe import Pretrain, Recipe, key_error
from nvfp4_rl.config.yaml_text import Document, Key, Origin, dotted
from nvfp4_rl.errors import UserError, did_you_mean

MAX_EXTENDS_DEPTH = 8
MAX_FILES = 64


def load_recipe(file: str | Path, settings: Sequence[str] = ()) -> Recipe:
    path = find_recipe(Path(file), Path())
    document = Document({"pretrain": {"optimizer": Pretrain().optimizer.model_dump(exclude_defaults=True)}})
    _overlay(document, _read_with_bases(path, (), []))
    for setting in _parse_settings(settings):
        _overlay(document, setting)
    document.origins[()] = Origin(path, 1)
    for section in ("pretrain", "rollout"):
        _expand_preset(document, section)
    resolve_paths(document)
    try:
        recipe = Recipe.model_validate(document.values)
    except ValidationError as error:
        raise key_error(*explain(error), document.origins) from None
    recipe._origins = document.origins
    return recipe


def _read_with_bases(path: Path, descendants: tuple[Path, ...], seen: list[Path]) -> Document:
    chain = " -> ".join(map(str, (*descendants, path)))
    seen.append(path)
    if any(path.samefile(descendant) for descendant in descendants):
        raise UserError(f"{descendants[-1]}: extends: the files extend each other in a circle: {chain}.")
    if len(descendants) > MAX_EXTENDS_DEPTH or len(seen) > MAX_FILES:
        raise UserError(
            f"{path}: extends: more than {MAX_EXTENDS_DEPTH} levels or {MAX_FILES} files: {chain}."
        )
    own = yaml_text.read_file(path)
    if not isinstance(own.values, dict):
        raise UserError(f"{path}: a recipe must be a mapping, with lines such as 'steps: 100'.")
    extends = own.values.pop("extends", None) or []
    document = Document({})
    for base in extends if isinstance(extends, list) else [extends]:
        if not isinstance(base, str):
            raise key_error(("extends",), "expected a path or a list of paths.", own.origins)
        base_path = _find(base, path.parent, ("extends",), own)
        _overlay(document, _read_with_bases(base_path, (*descendants, path), seen))
    _overlay(document, own)
    return document


def _find(name: str, folder: Path, key: Key, document: Document) -> Path:
    try:
        return find_recipe(Path(name), folder)
    except UserError as error:
        raise key_error(key, str(error), document.origins) from None


def _parse_settings(settings: Sequence[str]) -> list[Document]:
    documents: dict[Key, Document] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        key = tuple(name.split("."))
        if not equals or not all(key):
            raise UserError(f"{Origin()}: '{setting}' is not of the form key=value, such as steps=10.")
        if key in documents:
            raise UserError(f"{Origin()}: {dotted(key)}: repeated key.")
        if text.lstrip().startswith(("[", "{", '"', "'")) or text in ("", "null", "~"):
            document = yaml_text.parse(text, prefix=key)
        else:  # the shell has delimited it already, so a '#', ':' or '*' is part of the value
            document = Document(yaml_text.Unquoted(text))
        for size in range(len(key), 0, -1):
            document.values = {key[size - 1]: document.values}
        document.origins[key] = Origin()
        documents[key] = document
    return list(documents.values())


def _overlay(document: Document, newer: Document) -> None:
    """Mappings merge key by key. Anything else, lists too, replaces what was there."""

    def merged(old: Any, new: Any) -> Any:
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {name: merged(old.get(name), value) for name, value in new.items()}

    document.values = merged(document.values, newer.values)
    for key, origin in newer.origins.items():
        document.origins[key] = origin
        for size in range(1, len(key)):
            document.origins.setdefault(key[:size], origin)


def _expand_preset(document: Document, section: str) -> None:
    """Replace a preset's name or path at `SECTION.precision` with that file's `precision`."""
    values, key = document.values.get(section), (section, "precision")
    if not isinstance(values, dict) or not isinstance(name := values.get("precision"), str):
        return
    presets = {path.stem: path for path in (SHIPPED / "precision").glob("*.yaml")}
    if name not in presets and not Path(name).suffix:
        known = ", ".join(sorted(presets))
        raise key_error(
            key, f"no preset '{name}'; there are {known}.{did_you_mean(name, presets)}", document.origins
        )
    written_in = document.origins[key].file
    path = presets.get(name) or _find(name, written_in.parent if written_in else Path(), key, document)
    preset = _read_with_bases(path, (), [])
    if "precision" not in preset.values:
        raise key_error(key, f"{path} has no 'precision' section.", document.origins)
    values["precision"] = preset.values["precision"]
    document.origins |= {
        (section, *inner): origin for inner, origin in preset.origins.items() if len(inner) > 1
    }
