"""Replacing a run's files without losing one."""

import shutil
from itertools import count
from pathlib import Path


def write_whole(path: Path, text: str, private: bool = False) -> None:
    """A reader, or a run after a crash, finds the old file or the new one. Only its owner can read a `private` one."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    partial.touch(0o600 if private else 0o666)
    partial.write_text(text, encoding="utf-8", errors="replace")
    partial.replace(path)


def keep_superseded(path: Path) -> Path:
    """Copy a file that is about to lose some of its content, and return the copy."""
    folder = path.with_name("superseded")
    folder.mkdir(exist_ok=True)
    names = (folder / f"{path.stem}.{number}{path.suffix}" for number in count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))
