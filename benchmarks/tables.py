"""Results as Markdown."""

from collections.abc import Iterable

Row = dict[str, float | int | str]


def print_table(title: str, results: Iterable[Row]) -> None:
    rows = list(results)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(_cell, row.values()) for row in rows)]
    print(f"\n## {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def _cell(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
