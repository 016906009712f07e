"""Rows as real data sets have them."""

import json

import datasets
import pytest

from nvfp4_rl import Message, Problem, math_reward
from nvfp4_rl.envs.rewards import exact_reward
from nvfp4_rl.errors import UserError
from tests.data.files import load, rows_of, write

TESTS = 'assert heading("a") == "#### a"'


@pytest.fixture(params=["parquet", "jsonl", "json", "csv"])
def path(request, tmp_path):
    return tmp_path / f"set.{request.param}"


@pytest.mark.parametrize("label", ["007", "3.10", "1,000", TESTS])
@pytest.mark.parametrize("answers", ["written", "exact"])
def test_a_label_stays_as_it_is_written(path, answers, label):
    [problem] = load(write(path, rows_of(("Q", label))), answers)
    assert (problem.answer, exact_reward(label, problem.answer)) == (label, 1)


def test_a_number_in_json_keeps_its_digits(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "Q", "answer": 3.10}')
    [problem] = load(tmp_path / "a.jsonl", "written")
    assert (problem.answer, problem.row["answer"]) == ("3.10", 3.1)


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    [
        ("7", "007", 0),
        ("3.1", "3.10", 0),
        (" 007\n", "007", 1),
        ("1,000", "Ten times 100.\n#### 1,000", 1),
        ("1000", "Ten times 100.\n#### 1,000", 0),
        ("07", r"So \boxed{07}.", 1),
        ('a"', TESTS, 0),
        ("tests\nassert f(1)", "#### tests\nassert f(1)", 0),
        ("b", ["a", "b"], 1),
    ],
)
def test_exact_wants_the_label_or_its_marked_result(response, label, reward):
    assert exact_reward(response, label) == reward


def test_the_datasets_library_would_respell_labels(tmp_path, monkeypatch):
    """Why it resolves cards for us, and reads no rows."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    file = write(tmp_path / "a.csv", rows_of(("A", "007"), ("B", "3.10")))
    assert list(datasets.Dataset.from_csv(file, cache_dir=str(tmp_path))["answer"]) == [7.0, 3.1]
    assert [problem.answer for problem in load(file, "written")] == ["007", "3.10"]


def test_a_problem_has_its_whole_row_and_needs_no_answer(path):
    row = {"prompt": "Write a poem.", "rubric": "It rhymes.", "meta": {"tags": ["a", "b"]}}
    [problem] = load(write(path, [row]), "written", whole_rows=True)
    assert (problem.answer, problem.row) == (None, row)
    with pytest.raises(UserError, match="no answer column among 'prompt', 'rubric'"):
        load(path, "math")


@pytest.mark.parametrize(
    ("label", "right"),
    [(["0.5", "one half"], "1/2"), (["a", "41250"], "41250"), ('["41,250"]', "41250"), ("['5', '7']", "7")],
)
def test_any_listed_spelling_scores(tmp_path, label, right):
    [problem] = load(write(tmp_path / "a.parquet", rows_of(("Q", label))))
    assert [math_reward(rf"\boxed{{{given}}}", problem.answer) for given in (right, "41")] == [1, 0]


def test_a_few_unusable_rows_are_left_out_and_many_refuse_the_file(path, caplog):
    rows = rows_of(*((f"Q{n}", None if n == 9 else "1") for n in range(675)))
    assert len(load(write(path, rows))) == 674
    place = {".parquet": "row 10", ".jsonl": "line 10", ".json": "record 10", ".csv": "line 11"}[path.suffix]
    assert f"Left out 1 of 675 rows, which are unusable. The first is {path}: {place}" in caplog.text
    with pytest.raises(UserError, match="Unusable rows: 101 of 775"):
        load(write(path, rows + rows_of(*((f"R{n}", None) for n in range(100)))))


def test_a_solved_chat_or_an_empty_column_does_not_hide_the_real_one(path):
    solved = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is 4."}]
    assert load(write(path, [{"problem": "Q", "messages": solved, "label": None, "answer": "4"}])) == [
        Problem("Q", "4")
    ]


@pytest.mark.parametrize("column", ["options", "choices", "Body", "input"])
def test_a_question_with_parts_needs_a_template(path, caplog, column):
    write(path, [{"question": "Which?", column: "A) {{ 1 }} B) 2", "answer": "B"}])
    assert load(path)[0].prompt == "Which?"
    assert f"but not '{column}'. If the questions need that, build them with data.prompt_template" in caplog.text
    caplog.clear()
    assert load(path, prompt_template=f"{{{{ question }}}}\n{{{{ {column} }}}}")[0].prompt == "Which?\nA) {{ 1 }} B) 2"
    assert not caplog.records


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{question}", "shows no column"), ("{{ question", "not Jinja"), ("{{ qestion }}", "The columns are question")],
)
def test_a_faulty_template_is_explained(path, template, cause):
    with pytest.raises(UserError, match=cause):
        load(write(path, rows_of(("Q", "1"))), prompt_template=template)


def test_rows_that_differ_in_a_hidden_column_are_different_problems_to_a_reward_that_reads_it(path):
    rows = [{"prompt": "Guess my word.", "secret": word, "label": word} for word in ("ant", "bee", "ant")]
    assert [problem.row["secret"] for problem in load(write(path, rows), "written", whole_rows=True)] == ["ant", "bee"]
    with pytest.raises(UserError, match="let the reward take `row`"):
        load(path, "exact")


def test_tools_come_from_their_column_without_parquets_nulls(path):
    tools = [{"name": name, "parameters": {"properties": {name: {"type": "string"}}}} for name in "ab"]
    [problem] = load(write(path, [{"prompt": "Q", "label": "1", "tools": tools}]))
    assert list(problem.tools) == [{"type": "function", "function": tool} for tool in tools]


def test_a_chat_may_be_json_text_and_agrees_with_the_same_question_as_text(path):
    chat = [{"role": "user", "content": "Q"}]
    assert load(write(path, [{"prompt": json.dumps(chat), "label": "1"}]))[0].prompt == (Message("user", "Q"),)
    assert load(write(path, [{"problem": "Q", "messages": chat, "label": "1"}]))[0].prompt == "Q"


def test_a_large_cell_loads_and_deep_nesting_is_refused(tmp_path):
    assert load(write(tmp_path / "a.csv", rows_of(("Q", "x" * 135_000))), "written")[0].answer == "x" * 135_000
    for depth in (1_200, 100_000):
        (tmp_path / "a.jsonl").write_text(f'{{"question": "Q", "answer": 1, "x": {"[" * depth}{"]" * depth}}}')
        with pytest.raises(UserError, match="line 1 is nested more than 100 levels deep"):
            load(tmp_path / "a.jsonl")


def test_splits_of_any_name_can_be_chosen_and_are_never_merged_silently(tmp_path, caplog):
    for name in ("math", "code"):
        write(tmp_path / f"data/{name}-00000-of-00001.parquet", rows_of((name, "1")))
    assert load(tmp_path, split="code") == [Problem("code", "1")]
    assert not caplog.records
    assert len(load(tmp_path)) == 2
    assert "merging code, math into one set. To take one, set data.split" in caplog.text
    with pytest.raises(UserError, match="Did you mean 'math'"):
        load(tmp_path, split="maths")


def test_a_card_decides_configs_and_splits(tmp_path):
    for name in ("x/1", "x/2", "y/1"):
        write(tmp_path / f"{name}.jsonl", rows_of((name, "1")))
    configs = [
        {
            "config_name": "easy",
            "data_files": [{"split": "train", "path": "*/1.*"}, {"split": "test", "path": "x/2.*"}],
        },
        {"config_name": "hard", "data_files": "y/*", "default": True},
    ]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert [problem.prompt for problem in load(tmp_path)] == ["y/1"]
    assert [problem.prompt for problem in load(tmp_path, subset="easy")] == ["x/1", "y/1"]
    assert [problem.prompt for problem in load(tmp_path, subset="easy", evaluating=True)] == ["x/2"]
