"""The exceptions that commands show as a message, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

EXIT_OUTAGE = 1
EXIT_MISTAKE = 2
EXIT_STOPPED = 130

Key = tuple[str | int, ...]  # a place in a recipe


class UserError(ValueError):
    """A recipe, file or machine that cannot work. The message names the cause."""


class SettingError(UserError):
    """A problem with one key. A part raises it without knowing the recipe, and the command adds file and line."""

    def __init__(self, key: str | Key, problem: str) -> None:
        super().__init__(key, problem)
        self.key: Key = tuple(key.split(".")) if isinstance(key, str) else key
        self.problem = problem

    def __str__(self) -> str:
        return f"{dotted(self.key)}: {self.problem}"


class PassingError(UserError):
    """One that may be this machine's or this moment's, so that a Slurm job is worth another attempt."""


class Outage(RuntimeError):
    """A part of the job is gone. Unlike after a `UserError`, trying again may help."""


EXPLAINED = (UserError, FloatingPointError, Outage)


@contextmanager
def blaming(key: str | Key) -> Iterator[None]:
    """Lay a `UserError` at the door of one key."""
    try:
        yield
    except UserError as error:
        raise SettingError(key, str(error)) from None


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Return a sentence to append that suggests the nearest valid name, or nothing if none is near."""
    nearest = get_close_matches(name, list(valid), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
