"""Data sets for the tests, and loading them as a recipe would."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from nvfp4_rl.config.data import Source
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.problems import load_problems
from nvfp4_rl.data.rows import LabelPolicy
from nvfp4_rl.jobs.inputs import load_task

PLAIN = Chat(byte_tokenizer(), frozenset({256}), template=False)
SUMS = [{"question": f"{n}+0=", "answer": str(n)} for n in range(20)]
CODE = [
    {
        "data_source": "apps",
        "prompt": [{"role": "user", "content": f"Print {n} times the input."}],
        "reward_model": {"style": "rule", "ground_truth": json.dumps({"inputs": ["2"], "outputs": [str(2 * n)]})},
        "extra_info": {"index": n},
    }
    for n in range(20)
]
POEMS = [{"prompt": f"Write poem {n}.", "rubric": f"It has {n} lines."} for n in range(20)]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    else:
        text = io.StringIO()
        csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
        path.write_text(text.getvalue())
    return str(path)


def rows_of(*pairs):
    return [{"question": question, "answer": answer} for question, answer in pairs]


def load(path, answers="math", whole_rows=False, evaluating=False, **keys):
    return load_problems(Source(path=str(path), **keys), LabelPolicy(answers, whole_rows), evaluating)


def task_of(*settings, chat=PLAIN, state=None):
    recipe = load_recipe("quickstart.yaml", list(settings))
    return load_task(recipe, chat, state)
