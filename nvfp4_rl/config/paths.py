"""Finding the files that a recipe names. The job runs in another folder, so every path becomes absolute."""

import re
from operator import attrgetter
from pathlib import Path
from typing import Any

from nvfp4_rl.config.recipe import GENERATED, Recipe, key_error
from nvfp4_rl.config.yaml_text import Document
from nvfp4_rl.errors import UserError, did_you_mean

SHIPPED = (Path(__file__).parent.parent / "recipes").resolve()

REVISION_KEYS = {
    "model.path": "model.revision",
    "model.tokenizer": "model.tokenizer_revision",
    "data.path": "data.revision",
    "data.eval_path": "data.eval_revision",
}

_INPUTS = [("model", "path"), ("model", "tokenizer"), ("data", "path"), ("data", "eval_path"), ("pretrain", "data")]
_BUILT_IN = (*GENERATED, "bytes")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt", ".gz")


def find_recipe(name: Path, folder: Path) -> Path:
    """Look in `folder`, then among the shipped recipes, so that those work from anywhere."""
    shipped_name = Path(*name.parts[1:]) if name.parts[:1] == ("recipes",) else name
    candidates = [folder / name.expanduser(), SHIPPED / shipped_name]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise UserError(f"no such file: {candidates[0]}.{_nearest_file(name, candidates)}")


def resolve_paths(document: Document) -> None:
    values = document.values
    if _through_ssh(values):
        return  # they are paths on the cluster, where the job checks them
    if isinstance(values.get("output_dir"), str):
        values["output_dir"] = str(Path(values["output_dir"]).expanduser().resolve())
    for section, name in [*_INPUTS, ("data", "reward"), ("data", "environment")]:
        text = values[section].get(name) if isinstance(values.get(section), dict) else None
        if not isinstance(text, str) or text in _BUILT_IN:
            continue
        if (section, name) in _INPUTS:
            values[section][name] = _find_input(text, (section, name), document)
        elif ".py:" in text:
            file, _, attribute = text.rpartition(":")
            values[section][name] = f"{_find_input(file, (section, name), document, hub=False)}:{attribute}"


def local_inputs(recipe: Recipe) -> dict[str, Path]:
    """Return the files and folders that the job reads, by the keys that name them."""
    names = {f"{section}.{name}": getattr(getattr(recipe, section), name) for section, name in _INPUTS}
    names["data.reward"] = recipe.data.reward.rpartition(":")[0]
    names["data.environment"] = (recipe.data.environment or "").rpartition(":")[0]
    return {key: Path(name) for key, name in names.items() if name and Path(name).is_absolute()}


def hub_inputs(recipe: Recipe) -> dict[str, str]:
    """Return the names of the hub's models and data sets that the job reads, by their keys."""
    names = {key: attrgetter(key)(recipe) for key in REVISION_KEYS}
    return {key: name for key, name in names.items() if name and _HUB_NAME.fullmatch(name)}


def _through_ssh(values: Any) -> bool:
    for name in ("launch", "slurm", "ssh"):
        values = values.get(name) if isinstance(values, dict) else None
    return values is not None


def _find_input(text: str, key: tuple[str, str], document: Document, hub: bool = True) -> str:
    """Look in the working folder, then beside the file that names it. What is in neither may be on the hub."""
    path = Path(text).expanduser()
    origin = document.origins.get(key)
    candidates = [path, *([origin.file.parent / path] if origin and origin.file else [])]
    for candidate in candidates:
        if text and candidate.exists():
            return str(candidate.absolute())
    if hub and _HUB_NAME.fullmatch(text) and path.suffix not in _FILE_SUFFIXES and not path.parent.is_dir():
        return text
    raise key_error(key, f"no such file or folder: {text}.{_nearest_file(path, candidates)}", document.origins)


def _nearest_file(name: Path, candidates: list[Path]) -> str:
    neighbours = [entry.name for candidate in candidates for entry in candidate.parent.glob("*")]
    return did_you_mean(name.name, neighbours)
