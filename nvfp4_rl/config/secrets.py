"""Masking the values of a recipe that may be credentials, wherever it is shown to others or sent away."""

import re
from typing import Any

from nvfp4_rl.errors import Key

MASK = "***"

# Variables and shell lines are where credentials usually go, under names that nobody can foresee.
_ALWAYS = (("launch", "env"), ("launch", "slurm", "setup"))
_SECRET_NAME = re.compile(
    r"(key|token|pass(word|wd|phrase)?|pwd|pat|auth|dsn|sig(nature)?)$|secret|credential|authorization|bearer|cookie"
    r"|headers|webhook|connection.?string|(api|access).?(key|token)s?",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(r"(Bearer |Basic |sk-|hf_|gh[pousr]_|github_pat_|xox[a-z]-|AKIA|AIza|eyJ|-----BEGIN)")
_IN_A_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])([^=&\s]+=)[^&\s]+")


def unmasked(values: Any, original: Any, key: Key = ()) -> Any:
    """Return masked plain values with the secrets that `original` has at the same places."""
    if masked(original, key) == values:
        return original
    if isinstance(values, dict) and isinstance(original, dict):
        return {name: unmasked(value, original.get(name), (*key, name)) for name, value in values.items()}
    return values


def masked(values: Any, key: Key = ()) -> Any:
    """Return a recipe's plain values with `MASK` in place of each secret. `key` is their place in the recipe."""
    if isinstance(values, dict):
        return {name: masked(value, (*key, name)) for name, value in values.items()}
    if isinstance(values, list):
        return [masked(value, (*key, index)) for index, value in enumerate(values)]
    if values is None or isinstance(values, bool):
        return values
    if any(key[: len(prefix)] == prefix for prefix in _ALWAYS):
        return MASK
    if "environment_kwargs" not in key:
        return values
    names = [name for name in key[key.index("environment_kwargs") + 1 :] if isinstance(name, str)]
    if any(map(_SECRET_NAME.search, names)) or _SECRET_TEXT.match(str(values)):
        return MASK
    is_url = isinstance(values, str) and "://" in values
    return _IN_A_URL.sub(lambda found: (found[1] or "") + MASK, values) if is_url else values
