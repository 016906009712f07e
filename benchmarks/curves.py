"""Print a chart of runs' held-out accuracy as SVG. Each line has its folder's name."""

import argparse
from pathlib import Path

from nvfp4_rl.report.charts import Line, chart
from nvfp4_rl.report.runs import Run, series


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR")
    parser.add_argument("--figure", default="accuracy", help="its key in eval.jsonl, such as accuracy/gsm8k")
    arguments = parser.parse_args()
    lines = [Line(series(Run.read(run).evaluations, arguments.figure), label=run.name) for run in arguments.runs]
    print(chart(lines, "held-out accuracy", width=6), end="")


if __name__ == "__main__":
    main()
