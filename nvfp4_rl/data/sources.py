"""Turns a file, a folder or a hub name into the files of one subset and split."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from nvfp4_rl.data.tables import SUFFIXES, format_of
from nvfp4_rl.errors import UserError, did_you_mean

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"}
_DEFAULT_SUBSETS = ("default", "main", "all")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "test": {"test", "testing"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
}
_SPLIT_PREFERENCE = {"train": ("train", "unnamed"), "test": ("test", "validation")}


def find_files(source: str, split: str, subset: str | None, revision: str | None) -> list[Path]:
    """Return local files in a fixed order, downloading them if `source` names a data set on the hub."""
    path = Path(source).expanduser()
    if source and path.is_dir():
        return [path / name for name in choose_files(source, _files_under(path), split, subset)]
    if source and path.exists():
        return [path]
    if _HUB_NAME.fullmatch(source) and format_of(path) is None:
        from nvfp4_rl.data import hub

        return hub.download(source, revision, lambda names: choose_files(source, names, split, subset))
    neighbours = map(str, path.parent.glob("*"))
    key = "data.path" if split == "train" else "data.eval_path"
    raise UserError(
        f"{key}: '{source}' is not a file, a folder or a hub name such as openai/gsm8k."
        + did_you_mean(str(path), neighbours)
    )


def choose_files(source: str, names: Iterable[str], split: str, subset: str | None) -> list[str]:
    """Pick from a data set's relative file names. Folders name subsets, and words in a path name splits."""
    layout: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names):
        path = PurePosixPath(name)
        if format_of(path) and path.name not in _METADATA and not any(part[0] == "." for part in path.parts):
            layout[_subset_of(path)][_split_of(path)].append(name)
    if not layout:
        raise UserError(f"{source} has no data files ({', '.join(SUFFIXES)}).")
    splits = layout[_choose_subset(source, sorted(layout), subset)]
    files = splits[_choose_split(source, sorted(splits), split)]
    total = sum(len(group) for groups in layout.values() for group in groups.values())
    logger.info("%s: reading %d of %d data files: %.300s", source, len(files), total, ", ".join(files))
    return files


def _files_under(folder: Path) -> list[str]:
    walk = os.walk(folder, followlinks=True)
    return [Path(parent, name).relative_to(folder).as_posix() for parent, _, names in walk for name in names]


def _split_of(path: PurePosixPath) -> str:
    for part in reversed(path.parts):
        for word in reversed(re.findall("[a-z]+", part.lower())):
            for split, spellings in _SPLIT_WORDS.items():
                if word in spellings:
                    return split
    return "unnamed"


def _subset_of(path: PurePosixPath) -> str:
    not_subsets = {"data"}.union(*_SPLIT_WORDS.values())
    return "/".join(part for part in path.parent.parts if part.lower() not in not_subsets) or "default"


def _choose_subset(source: str, subsets: list[str], requested: str | None) -> str:
    listed = ", ".join(subsets)
    if requested in subsets:
        return requested
    if len(subsets) == 1 and (requested is None or subsets == ["default"]):
        # One data.subset serves both paths, and an evaluation set often has no subsets.
        if requested is not None:
            logger.warning("%s has no subsets, so data.subset does not apply to it.", source)
        return subsets[0]
    if requested is not None:
        hint = did_you_mean(requested, subsets)
        raise UserError(f"data.subset is '{requested}', but the subsets of {source} are {listed}.{hint}")
    for subset in _DEFAULT_SUBSETS:
        if subset in subsets:
            logger.warning("%s has the subsets %s. Using %s, as data.subset is unset.", source, listed, subset)
            return subset
    raise UserError(f"{source} has the subsets {listed}. Choose one with data.subset.")


def _choose_split(source: str, splits: list[str], requested: str) -> str:
    for split in _SPLIT_PREFERENCE[requested]:
        if split in splits:
            if "unnamed" in splits and split == "train":
                logger.warning("%s: files whose names give no split are left out.", source)
            return split
    if len(splits) > 1:
        raise UserError(f"{source} has no {requested} split, only {' and '.join(splits)}. Name one file.")
    logger.info("%s has a single split, which serves as the %s split.", source, requested)
    return splits[0]
