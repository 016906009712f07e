"""Every recipe and program in these pages takes a step, on top of the tiny recipe."""

import re
from pathlib import Path

import pytest

from tests import forked
from tests.data.files import CODE, POEMS, SUMS, write
from tests.hub_server import serving
from tests.judge_server import judging
from tests.processes import ROOT, TINY, records, train

NAMES = ("data", "rewards", "evaluation", "algorithms", "sft")
PAGES = "".join((ROOT / f"docs/{name}.md").read_text() for name in NAMES)
QUIZ = [{"question": f"Which is {n}?", "options": f"A) {n} B) 99", "answer": "A"} for n in range(8)]
FILES = {
    "math.jsonl": SUMS[1:],
    "aime-2024.jsonl": SUMS[:1],
    "code.parquet": CODE[1:],
    "code_test.parquet": CODE[:1],
    "poems.jsonl": POEMS[4:],
    "quiz.csv": QUIZ,
    "chats.jsonl": SUMS,
}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES, re.DOTALL)


@pytest.mark.parametrize("example", blocks("yaml"), ids=range(len(blocks("yaml"))))
@pytest.mark.long
def test_an_example_runs(tmp_path, example):
    for name, rows in FILES.items():
        write(tmp_path / name, rows)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "my_task.py").write_text("\n".join(blocks("python")))
    run = tmp_path / "run"
    small = ["steps=1", "rollout.samples=2", "data.concurrency=2"]
    with judging() as judge, serving() as hub:
        recipe = tmp_path / "recipe.yaml"
        recipe.write_text(
            f"extends: {TINY}\n" + example.replace("http://localhost:8000", judge).replace("steps: 200", "steps: 2")
        )
        if name := re.search(r"path: (\w[\w-]*/[\w-]+)\n", example):
            hub.push(name[1], {"README.md": b"", "data/all.jsonl": Path(tmp_path, "math.jsonl").read_bytes()})
            settings = [f"launch.env.HF_ENDPOINT={hub.endpoint}", f"launch.env.HF_HOME={tmp_path}/hub"]
            train(run, *small, *settings, recipe=recipe)  # a new interpreter, since the client reads those on import
        else:
            forked.train(run, *small, recipe=recipe)
    [step] = records(run)
    assert (step["logprob_gap_max"], step["failed_episodes"]) == (0, 0)
