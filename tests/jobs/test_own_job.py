"""Jobs with a user's own sets and rewards, in real processes."""

import json
import re

import pytest

from nvfp4_rl.commands.main import nemo_run, nvfp4_rl
from nvfp4_rl.envs.rewards import checksum_reward
from tests import forked
from tests.data.files import CODE, POEMS, SUMS, rows_of, write
from tests.judge_server import judging
from tests.processes import ROOT, TINY, records, without_times

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A verl code task, a TRL judge and plain sums, in one run of two ranks."""
    home = tmp_path_factory.mktemp("mixed")
    for name, rows in {"code.parquet": CODE, "poems.jsonl": POEMS, "sums.csv": SUMS}.items():
        write(home / name, rows[5:])
        write(home / f"test_{name}", rows[:5])
    with judging() as address:
        (home / "recipe.yaml").write_text(f"""
            extends: {TINY}
            steps: 2
            data:
              path:
                code: {{path: code.parquet, reward: "{ROOT}/examples/code_tests.py:compute_score"}}
                poems:
                  path: poems.jsonl
                  reward: {ROOT}/examples/judge.py:judge
                  environment_kwargs: {{url: "{address}/v1", model: critic}}
                sums: {{path: sums.csv, weight: 2}}
              eval_path: {{code: test_code.parquet, poems: test_poems.jsonl, sums: {{path: test_sums.csv, samples: 4}}}}
              on_error: skip
              concurrency: 4
            eval: {{prompts: null, temperature: 1.0, top_p: 0.7, top_k: 50, save_responses: true}}
        """)
        output = forked.finish_ranks(forked.start_ranks(2, home / "run", recipe=home / "recipe.yaml"))[0].stdout
    return home / "run", output


def test_each_set_is_trained_on_with_its_own_reward(mixed):
    run, output = mixed
    assert "drawn as 25% code, 25% poems, 50% sums" in output
    for step in records(run):
        assert (step["set_reward/code"], step["reward/has_code"], step["logprob_gap_max"]) == (0, 0, 0)
        assert step["set_reward/poems"] >= 0.5
        assert step["grad_norm"] > 0


def test_each_evaluation_set_has_its_figures(mixed):
    run, output = mixed
    last = records(run, "eval")[-1]
    assert last["reward/poems"] == pytest.approx((0 + 0.1 + 0.2 + 0.4) / 4)
    assert (last["failed_episodes/poems"], last["failed_episodes/code"], last["problems"]) == (1, 0, 15)
    assert {"pass@4/sums", "response_length/code", "truncated_share/poems"} <= last.keys()
    assert "the judge gave no grade: 'No idea.'" in output


def test_saved_responses_can_be_scored_again(mixed):
    run, _ = mixed
    saved = records(run, "responses/step_00000002")
    rewards = [checksum_reward(each["replies"][0], each["answer"]) for each in saved if each["set"] == "sums"]
    assert (len(rewards), sum(rewards) / 20) == (20, pytest.approx(records(run, "eval")[-1]["accuracy/sums"]))
    assert [each["row"] for each in saved if each["set"] == "code"] == CODE[:5]
    assert [(each["row"], each["reward"]) for each in saved if each["error"]] == [(POEMS[3], None)]


def test_the_report_has_each_named_reward_and_set(mixed, tmp_path):
    assert nvfp4_rl(["report", str(mixed[0]), "-o", str(tmp_path / "report.html")]) == 0
    titles = re.findall("<figcaption>(.*?)<", (tmp_path / "report.html").read_text())
    assert {"Set poems", "Field passed_share", "sums: accuracy", "code: length"} <= set(titles)


PEAKED = """
def f(completions, trainer_state, **kwargs):
    return [1 - abs(trainer_state.global_step - 2) / 10 + len(text) % 2 / 100 for text in completions]
"""


def saved_steps(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/step_????????"))]


def test_the_best_checkpoint_stays_and_a_set_can_be_added_on_resume(tmp_path):
    (tmp_path / "peaked.py").write_text(PEAKED)
    settings = [f"data.path={write(tmp_path / 'sums.jsonl', SUMS)}", f"data.reward={tmp_path}/peaked.py:f"]
    settings += ["eval.every=1", "checkpoint.keep=1", "checkpoint.keep_best=reward"]
    run = tmp_path / "run"
    forked.train(run, *settings, "steps=3", "data.date=2001-02-03")
    assert saved_steps(run) == [2, 3]

    added = f"data.eval_path={{extra: {write(tmp_path / 'extra.jsonl', rows_of(('5+5=', '10')))}}}"
    output = forked.train(run, *settings, "steps=5", added, "data.concurrency=2").stdout
    assert saved_steps(run) == [2, 4, 5]  # the best before the sets changed, and the best since
    assert f"The best checkpoint by reward is {run}/checkpoints/step_00000004" in output
    assert {"reward/extra", "reward/holdout"} <= records(run, "eval")[-1].keys()
    assert "date: '2001-02-03'" in (run / "recipe.yaml").read_text()

    forked.train(tmp_path / "unbroken", *settings, "steps=5", "data.concurrency=1")
    assert without_times(records(run)) == without_times(records(tmp_path / "unbroken"))


def test_a_last_evaluation_that_failed_can_be_repeated_with_other_limits(tmp_path):
    source = "def f(completions, trainer_state): return [1 / (1 - trainer_state.global_step)] * len(completions)"
    (tmp_path / "late.py").write_text(source)
    settings = ["steps=1", f"data.reward={tmp_path}/late.py:f"]
    assert "ZeroDivisionError" in forked.train(tmp_path / "run", *settings, check=False).stdout
    (tmp_path / "late.py").write_text(source.replace("1 -", "2 -"))
    forked.train(tmp_path / "run", *settings, "data.on_error=skip", "data.timeout=900")
    assert [row["step"] for row in records(tmp_path / "run", "eval")] == [0, 1]


def test_a_figure_that_evaluations_lack_is_named_before_the_first_step(tmp_path):
    result = forked.train(tmp_path, "eval.every=1", "checkpoint.keep_best=acuracy", check=False)
    assert (result.returncode, "but no 'acuracy'. Did you mean 'accuracy'?" in result.stdout) == (2, True)
    assert records(tmp_path) == []


def test_eval_saves_responses_and_leaves_the_folder_fit_for_a_run(mixed, tmp_path):
    settings = [f"model.path={mixed[0]}/checkpoints/step_00000002/weights", "model.config=null", "steps=1"]
    output = forked.nvfp4_rl("eval", TINY, f"output_dir={tmp_path}", "eval.save_responses=true", *settings).stdout
    [file] = tmp_path.glob("responses/eval-*.jsonl")
    assert json.loads(output.splitlines()[-1])["responses"] == str(file)
    assert len(file.read_text().splitlines()) == 4
    forked.train(tmp_path, *settings)


@pytest.mark.parametrize(
    ("function", "settings", "status", "message"),
    [
        ("f(response, answer)", [], 0, "The data loads: 19 problems, 1 held out."),
        ("f(response)", [], 2, "data.reward: it is called with (response, answer)"),
        ("f(completions, solution, **kwargs)", [], 2, "the reward asks for the column 'solution'"),
        ("f(response, answer)", ["data.answer_column=gold"], 2, "data.answer_column is 'gold'"),
        ("f(response, answer)", ["data.eval_path={a: {path: generated:nim, weight: 2}}"], 2, "is for training sets"),
        (
            "f(response, answer)",
            ["data.path={a: {path: generated:nim, reward: exact}}", "data.eval_path=generated:nim"],
            2,
            "data.eval_path: no training set is scored by",
        ),
    ],
)
def test_a_dry_run_loads_the_data_and_checks_the_signature(tmp_path, capsys, function, settings, status, message):
    (tmp_path / "mine.py").write_text(f"def {function}: return 0")
    write(tmp_path / "sums.jsonl", SUMS)
    (recipe := tmp_path / "recipe.yaml").write_text(f"extends: {TINY}\ndata: {{path: sums.jsonl, reward: 'mine.py:f'}}")
    assert nemo_run(["launch", str(recipe), f"output_dir={tmp_path}/run", "--dry-run", *settings]) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
