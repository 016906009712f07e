"""The questions whose replies SFT has taught a model. Its result lists them, so that no later job takes one for new."""

from collections.abc import Set
from pathlib import Path

from nvfp4_rl.checkpoint.saved import Saved

_FILE = "taught_questions.txt"


def write_taught(questions: Set[str], result: Path) -> None:
    if questions:
        (result / _FILE).write_text("".join(f"{question}\n" for question in sorted(questions)))


def read_taught(result: Saved) -> set[str]:
    if _FILE not in result.files():
        return set()
    result.verify([_FILE])
    return set((result.folder / _FILE).read_text().split())
