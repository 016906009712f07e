"""The table of recipe keys in `docs/recipes.md`. Rewrite it with `python -m nvfp4_rl.config.reference`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from nvfp4_rl.config.messages import sections_in
from nvfp4_rl.config.recipe import Recipe

_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def with_current_table(page: str) -> str:
    return page.partition(_HEADER)[0] + _HEADER + "".join(_rows(Recipe, ""))


def _rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        key = prefix + name
        inner = sections_in(field.annotation)
        if field.description:
            default = "required" if field.is_required() else _default(field.default)
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f"One of {', '.join(f'`{choice}`' for choice in choices)}. " if choices else ""
            yield f"| `{key}` | {default} | {listed}{field.description} |\n"
        # A section that has a description of its own repeats one that is listed elsewhere.
        if inner and (not field.description or key in ("precision", "precision.overrides")):
            yield from _rows(inner[0], f"{key}[]." if get_origin(field.annotation) is list else f"{key}.")


def _default(value: Any) -> str:
    return "" if value is None or isinstance(value, BaseModel) else f"`{json.dumps(to_jsonable_python(value))}`"


if __name__ == "__main__":
    path = Path("docs/recipes.md")
    path.write_text(with_current_table(path.read_text()))
