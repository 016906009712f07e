"""Time and memory to read a file of DAPO-Math-17k's shape and size."""

import multiprocessing
import random
import string
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.tables import Row, print_table
from nvfp4_rl.config.data import Source
from nvfp4_rl.data.problems import load_problems
from nvfp4_rl.data.rows import LabelPolicy

_PROBLEMS = 17_917
_COPIES = 100
_LABEL_POLICIES = {
    "`math`": LabelPolicy("math"),
    "One that reads the row, such as verl's": LabelPolicy("written", whole_rows=True),
}


def _write(path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    rows = [
        {
            "data_source": "math_dapo",
            "prompt": [{"role": "user", "content": "".join(rng.choices(string.ascii_lowercase + " ", k=500))}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(number), "style": "rule-lighteval/MATH_v2"},
            "extra_info": {"index": rng.randbytes(18).hex()},
        }
        for number in range(_PROBLEMS)
    ]
    pq.write_table(pa.concat_tables([pa.Table.from_pylist(rows)] * _COPIES), path)


def _load(path: Path, label_policy: LabelPolicy) -> Row:
    problems = load_problems(Source(path=str(path)), label_policy)
    # Unlike getrusage's, this peak is not inherited from the parent.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return {"Problems": len(problems), "Peak MiB": int(peak.split()[1]) >> 10}


def _rows(path: Path) -> Iterator[Row]:
    for name, label_policy in _LABEL_POLICIES.items():
        start = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(_load, path, label_policy).result()
        yield {"The reward": name, "Seconds": time.perf_counter() - start, **figures}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _write(file := Path(scratch, "dapo.parquet"))
        print_table(f"{file.stat().st_size / 1e6:,.0f} MB", _rows(file))
