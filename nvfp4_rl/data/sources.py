"""Turns a file, a folder or a hub name into the files of one subset and split."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from nvfp4_rl.config.data import Source
from nvfp4_rl.data.cards import CARD, SplitFiles, declared_layout
from nvfp4_rl.data.tables import SUFFIXES, format_of
from nvfp4_rl.errors import SettingError, UserError, did_you_mean, dotted

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"}
_DEFAULT_SUBSETS = ("default", "main", "all")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "test": {"test", "testing"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
}
_SHARD = re.compile(r"[-_]?\d{5}(-of-\d{5}.*)?$")


def find_files(source: Source, evaluating: bool, read_card: bool = True) -> list[Path]:
    """Return local files in a fixed order, downloading them if the source is a data set on the hub."""

    def choose(folder: Path, names: list[str]) -> list[str]:
        names = sorted(name for name in names if is_data(PurePosixPath(name)) and format_of(PurePosixPath(name)))
        if not names:
            raise UserError(f"{source.path} has no data files ({', '.join(SUFFIXES)}).")
        layout, default = declared_layout(folder / CARD, names) if read_card else ({}, None)
        by_path = _layout_by_path(names)
        if not layout or (source.subset not in layout and source.subset in by_path):
            layout, default = by_path, None
        files = _choose_split(source, layout[_choose_subset(source, sorted(layout), default)], evaluating)
        logger.info("%s: reading %d of %d data files: %.300s", source.path, len(files), len(names), ", ".join(files))
        return files

    path = Path(source.path).expanduser()
    if source.path and path.is_dir():
        return [path / name for name in choose(path, files_under(path))]
    if source.path and path.exists():
        if source.split:
            raise SettingError(source.key("split"), f"{path} is one file, and has no splits.")
        return [path]
    if _HUB_NAME.fullmatch(source.path) and format_of(path) is None:
        from nvfp4_rl.data import hub

        return hub.download(source.path, source.revision, choose)
    hint = did_you_mean(str(path), map(str, path.parent.glob("*")))
    raise SettingError(
        source.key("path"), f"'{source.path}' is not a file, a folder or a hub name such as openai/gsm8k.{hint}"
    )


def files_under(folder: Path) -> list[str]:
    walk = os.walk(folder, followlinks=True)
    return [Path(parent, name).relative_to(folder).as_posix() for parent, _, names in walk for name in names]


def is_data(relative: PurePosixPath) -> bool:
    """Whether a file is part of the data, and not something that a tool left in its folder."""
    return relative.name not in _METADATA and not any(part.startswith((".", "__")) for part in relative.parts)


def _layout_by_path(names: Sequence[str]) -> SplitFiles:
    """Group files by subset and split.

    Folders name subsets. A split is named by a word such as `train` in the path, or else by the file's name.
    The resolver of `datasets` would train on `Test.csv`, and drop `test.jsonl` if it lies beside a folder `train`.
    """
    layout: SplitFiles = {}
    for name in names:
        path = PurePosixPath(name)
        split = _usual_split(name) or _own_name(name) or "unnamed"
        layout.setdefault(_subset_of(path), {}).setdefault(split, []).append(name)
    return layout


def _usual_split(text: str) -> str | None:
    for word in reversed(re.findall("[a-z]+", text.lower())):
        for split, spellings in _SPLIT_WORDS.items():
            if word in spellings:
                return split
    return None


def _subset_of(path: PurePosixPath) -> str:
    not_subsets = {"data"}.union(*_SPLIT_WORDS.values())
    return "/".join(part for part in path.parent.parts if part.lower() not in not_subsets) or "default"


def _choose_subset(source: Source, subsets: list[str], default: str | None) -> str:
    listed = ", ".join(subsets)
    requested = source.subset
    if requested in subsets:
        return requested
    if len(subsets) == 1 and (requested is None or subsets == ["default"]):
        # One data.subset serves both paths, and an evaluation set often has no subsets.
        if requested is not None:
            logger.warning("%s has no subsets, so data.subset does not apply to it.", source.path)
        return subsets[0]
    key = dotted(source.key("subset"))
    if requested is not None:
        hint = did_you_mean(requested, subsets)
        raise UserError(f"{key} is '{requested}', but the subsets of {source.path} are {listed}.{hint}")
    for subset in (default, *_DEFAULT_SUBSETS):
        if subset in subsets:
            logger.warning("%s has the subsets %s. Using %s, as %s is unset.", source.path, listed, subset, key)
            return subset
    raise UserError(f"{source.path} has the subsets {listed}. Choose one with {key}.")


def _choose_split(source: Source, splits: dict[str, list[str]], evaluating: bool) -> list[str]:
    key = dotted(source.key("split"))
    if source.split is not None:
        return _named_split(source, source.split, splits)
    by_kind: dict[str | None, list[str]] = {}
    for name in sorted(splits):
        by_kind.setdefault(_usual_split(name), []).append(name)
    wanted = ("test", "validation") if evaluating else ("train", None)
    kinds = [kind for kind in wanted if kind in by_kind] or list(by_kind)
    if kinds[0] not in wanted and len(kinds) > 1:
        raise UserError(f"{source.path} has no {wanted[0]} split, only {' and '.join(sorted(splits))}. Set {key}.")
    chosen = [kinds[0]] if kinds[0] in splits else by_kind[kinds[0]]
    files = sorted(file for name in chosen for file in splits[name])
    if kinds[0] not in wanted:
        logger.info("%s has no %s split, so its only one serves.", source.path, wanted[0])
    if kinds[0] == "train" and None in by_kind:
        logger.warning("%s: %.200s is left out, as it is not named train.", source.path, ", ".join(by_kind[None]))
    if len(parts := chosen if len(chosen) > 1 else _parts_of(files)) > 1:
        logger.warning("%s: merging %.200s into one set. To take one, set %s.", source.path, ", ".join(parts), key)
    return files


def _named_split(source: Source, requested: str, splits: dict[str, list[str]]) -> list[str]:
    if requested in splits:
        return splits[requested]
    everything = sorted(file for files in splits.values() for file in files)
    if files := [file for file in everything if _own_name(file) == requested]:
        return files
    names = sorted({*splits, *_parts_of(everything)})
    problem = f"the splits of {source.path} are {', '.join(names):.300}.{did_you_mean(requested, names)}"
    raise SettingError(source.key("split"), problem)


def _parts_of(files: Sequence[str]) -> list[str]:
    return sorted(set(map(_own_name, files)) - {""})


def _own_name(file: str) -> str:
    """Return a file's name without folder, shard number and suffix: `math` or `train_sft`, say."""
    stem = re.sub(r"\.\w+(\.gz)?$", "", PurePosixPath(file).name, flags=re.IGNORECASE)
    return "" if stem.isdecimal() else _SHARD.sub("", stem)
