"""Results as Markdown."""

from collections.abc import Iterable

Row = dict[str, float | int | str]


def print_table(title: str, results: Iterable[Row]) -> None:
    """Row by row, since one may take many minutes."""
    for number, row in enumerate(results):
        if number == 0:
            print(f"\n## {title}\n", _line(row), _line(["---"] * len(row)), sep="\n")
        print(_line(map(_cell, row.values())), flush=True)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
