"""Line charts as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's, which people with colour blindness can tell apart, and three more.
_COLORS = "#0072b2 #e69f00 #009e73 #cc79a7 #d55e00 #56b4e9 #000000 #999999 #882255 #999933".split()  # noqa: SIM905
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "text.parse_math": False}
_FEW_POINTS = 30


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[int, float]]
    marked: Sequence[tuple[int, float]] = ()
    label: str | None = None


def color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def chart(lines: Sequence[Line], y_label: str = "", width: float = 4.6) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, 2.8), layout="constrained")
        axes = figure.subplots()
        for number, line in enumerate(lines):
            marker = "." if len(line.points) <= _FEW_POINTS else ""
            axes.plot(*_columns(line.points), color=color(number), linewidth=1.2, marker=marker, label=line.label)
            axes.plot(*_columns(line.marked), "x", color=color(number), markersize=8)
        if all(value >= 0 for line in lines for _, value in line.points) and axes.get_ylim()[0] < 0:
            axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
        axes.set(xlabel="step", ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if any(line.label for line in lines):
            figure.legend(loc="outside right center", frameon=False)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _columns(points: Sequence[tuple[int, float]]) -> tuple[list[int], list[float]]:
    return [step for step, _ in points], [value for _, value in points]
