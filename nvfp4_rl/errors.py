"""The exceptions that commands show as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

EXIT_OUTAGE, EXIT_MISTAKE, EXIT_STOPPED = 1, 2, 130


class UserError(ValueError):
    """A recipe, file or machine that cannot work. The message names the cause."""


class PassingError(UserError):
    """One that may be this machine's or this moment's, so that a Slurm job is worth another attempt."""


class Outage(RuntimeError):
    """A part of the job is gone. Unlike after a `UserError`, trying again may help."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Return a sentence to append that suggests the nearest valid name, or nothing if none is near."""
    nearest = get_close_matches(name, list(valid), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
