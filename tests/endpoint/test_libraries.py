"""The examples for other people's environments, with the real libraries."""

import json
import os
import sys

import pytest

from nvfp4_rl.data.chat import byte_tokenizer
from tests.processes import ROOT, records, run, train

pytestmark = pytest.mark.libraries

LIBRARIES = os.environ.get("NVFP4_RL_LIBRARIES")
SMALL = ["steps=1", "eval.prompts=1", "data.chat_template=true", "data.max_prompt_tokens=1024"]


def test_a_verifiers_environment_takes_a_step_through_the_token_route(tmp_path):
    python, example = f"{LIBRARIES}/verifiers/bin/python", ROOT / "examples/with_verifiers"
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "rows.jsonl").write_text(run([python, example / "driver.py", "backwards"]).stdout)
    data = {
        "path": f"{tmp_path}/rows.jsonl",
        "environment": f"{example}/environment.py:play",
        "environment_kwargs": json.dumps({"python": python, "tokenizer": f"{tmp_path}/tokenizer"}),
    }
    sizes = ["rollout.prompts=1", "rollout.samples=3", "rollout.max_tokens=40"]
    train(tmp_path / "run", *SMALL, *sizes, *(f"data.{key}={value}" for key, value in data.items()))
    [step] = records(tmp_path / "run")
    assert (step["logprob_gap_max"], step["failed_episodes"]) == (0, 0)
    assert step["grad_norm"] > 0
    assert records(tmp_path / "run", "episodes")[0]["prompt"].startswith("u:Spell ")


def test_a_reasoning_gym_task_is_scored_by_its_own_check(tmp_path):
    with_gym = os.environ | {"PYTHONPATH": f"{LIBRARIES}/gym{os.pathsep}{ROOT}/examples"}
    rows = run([sys.executable, "-Wignore", ROOT / "examples/gym_task.py", "leg_counting"], env=with_gym).stdout
    (tmp_path / "rows.jsonl").write_text(rows)
    row = json.loads(rows.splitlines()[0])
    replies = [f"So <answer>{row['answer']}</answer>", row["answer"]]
    program = f"import gym_task; print([gym_task.score(each, '', {row!r}) for each in {replies!r}])"
    assert run([sys.executable, "-c", program], env=with_gym).stdout.split("\n")[-2] == "[1.0, 0.0]"
    data = [f"data.path={tmp_path}/rows.jsonl", f"data.reward={ROOT}/examples/gym_task.py:score"]
    train(tmp_path / "run", *SMALL, *data, f"launch.env.PYTHONPATH={LIBRARIES}/gym")
    assert records(tmp_path / "run")[0]["failed_episodes"] == 0
