"""An evaluation's problems are held out, and its figures are compared only with their like."""

import json
import shutil

import pytest

from tests import forked
from tests.data.files import rows_of, write
from tests.processes import TINY, records

ROWS = rows_of(*((f"{n}+0=", str(n)) for n in range(60)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    forked.train(folder / "run", f"data.path={write(folder / 'd.jsonl', ROWS)}", "steps=2", "eval.prompts=null")
    return folder


def evaluate(trained, *settings):
    usual = [f"output_dir={trained}/run", f"data.path={trained}/d.jsonl", "eval.prompts=null"]
    return forked.nvfp4_rl("eval", TINY, *usual, *settings, check=False)


def figures(result):
    assert result.returncode == 0, result.stdout
    return json.loads(result.stdout.splitlines()[-1])


def steps_kept(run):
    return [int(folder.name[5:]) for folder in sorted((run / "checkpoints").iterdir())]


def test_eval_refuses_to_hold_out_other_rows_than_the_run_did(trained, tmp_path):
    assert figures(evaluate(trained, "data.instruction=?"))["problems"] == 3
    write(trained / "d.jsonl", ROWS + rows_of(("new", "1"), ("newer", "2")))
    refused = [evaluate(trained), evaluate(trained, f"model.path={trained}/run", f"output_dir={tmp_path}")]
    write(trained / "d.jsonl", ROWS)
    for result in (*refused, evaluate(trained, "data.holdout=0.5")):
        assert (result.returncode, "would hold out other problems" in result.stdout) == (2, True), result.stdout


def test_eval_counts_the_problems_that_the_run_has_trained_on(trained):
    result = evaluate(trained, f"data.eval_path={trained}/d.jsonl")
    assert figures(result)["trained_problems"] == 8  # two steps of four
    assert "out of training" not in result.stdout


def test_eval_refuses_another_tokenizer(trained, tmp_path):
    folder = shutil.copytree(trained / "run/checkpoints/step_00000002/weights", tmp_path / "tokenizer")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "model.tokenizer: its content has changed" in evaluate(trained, f"model.tokenizer={folder}").stdout


def test_several_samples_differ_and_greedy_ones_are_not_repeated(trained):
    sampled = figures(evaluate(trained, "eval.samples=8"))
    assert sampled["pass@8"] > sampled["pass@1"]
    assert "pass@8" not in figures(evaluate(trained, "eval.samples=8", "eval.temperature=0"))


@pytest.mark.parametrize("path", ["run", "run/checkpoints/step_00000002"])
def test_a_run_or_a_checkpoint_is_a_model(trained, tmp_path, path):
    result = figures(
        evaluate(trained, f"model.path={trained / path}", f"output_dir={tmp_path}", "model.tokenizer=null")
    )
    assert result["reward"] == records(trained / "run", "eval")[-1]["reward"]
    assert result["weights"].endswith("step_00000002/weights")


@pytest.mark.parametrize("change", ["set", "reward", "its helper"])
@pytest.mark.long
def test_the_best_checkpoint_is_chosen_anew_under_other_conditions(tmp_path, change):
    """Step 1 is the best of the first part, and step 4 of the second, whose figures are all lower."""
    (tmp_path / "helper.py").write_text("SHIFT = 0")
    reward = """
import helper
def reward(completions, trainer_state, answer):
    return [(trainer_state.global_step in (1, 4)) + float(answer[0]) + helper.SHIFT] * len(completions)
"""
    (tmp_path / "mine.py").write_text(reward)
    held_out = write(tmp_path / "set.jsonl", rows_of(("A", "0")))
    settings = [f"data.path={write(tmp_path / 'd.jsonl', ROWS)}", f"data.eval_path={held_out}", "eval.every=1"]
    settings += [f"data.reward={tmp_path}/mine.py:reward", "checkpoint={every: 1, keep: 1, keep_best: reward}"]
    forked.train(tmp_path / "run", *settings, "steps=2")
    if change == "set":
        write(tmp_path / "set.jsonl", rows_of(("B", "-5")))
    elif change == "reward":
        (tmp_path / "mine.py").write_text(reward.replace("helper.SHIFT", "-5"))
    else:
        (tmp_path / "helper.py").write_text("SHIFT = -5")
    said = forked.train(tmp_path / "run", *settings, "steps=6").stdout
    assert steps_kept(tmp_path / "run") == [1, 4, 6]
    assert "have changed: evaluations after step 2 do not compare" in said
    assert "Held-out reward: -5.000 at step 3, -5.000 after 6 steps" in said
    assert said.endswith("step_00000004\n")


@pytest.mark.long
@pytest.mark.parametrize(("evaluating", "compares"), [("eval.samples=1", True), ("eval.samples=2", False)])
def test_another_temperature_changes_the_conditions_if_evaluations_draw_at_it(tmp_path, evaluating, compares):
    forked.train(tmp_path, evaluating, "steps=1")
    forked.train(tmp_path, evaluating, "steps=2", "rollout.temperature=0.5")
    *_, before, after = (each["conditions"] for each in records(tmp_path, "eval"))
    assert (before == after) == compares


def test_eval_gives_a_reward_the_runs_number_of_steps(tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, trainer_state): return [trainer_state.max_steps]")
    settings = [f"data.reward={tmp_path}/mine.py:f", "algorithm.name=ppo", "rollout.samples=1", "rollout.prompts=1"]
    forked.train(tmp_path / "run", *settings, "steps=2")
    assert json.loads(forked.nvfp4_rl("eval", tmp_path / "run").stdout.splitlines()[-1])["reward"] == 2


def test_no_checkpoint_is_the_best_if_the_start_was_better(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(completions, trainer_state): return [-trainer_state.global_step] * len(completions)"
    )
    settings = [f"data.reward={tmp_path}/mine.py:f", "steps=2", "eval.every=1", "checkpoint.keep_best=reward"]
    assert forked.train(tmp_path / "run", *settings).stdout.endswith(
        "No step has a better reward than the model before RL.\n"
    )
    forked.nvfp4_rl("report", tmp_path / "run", "-o", tmp_path / "report.html")
    assert "0.000 → -2.000" in (tmp_path / "report.html").read_text()
