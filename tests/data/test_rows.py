"""Rows as real data sets have them."""

import json

import datasets
import pytest

from nvfp4_rl import Message, Problem, math_reward
from nvfp4_rl.envs.rewards import exact_reward
from nvfp4_rl.errors import UserError
from tests.data import files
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


@pytest.mark.parametrize(
    "label", ["#DIV/0!", "#VALUE!", "#NAME?", "#WERT!", "Err:502", "(4)", "($1,200)", "(3.50)", "7-"]
)
def test_a_spreadsheets_error_or_an_unclear_sign_is_no_label(tmp_path, label):
    with pytest.raises(UserError, match=r"line 2: the answer in 'answer' is .*(spreadsheet's error|accountant's)"):
        load(write(tmp_path / "a.csv", rows_of(("Q", label))))


@pytest.mark.parametrize("label", ["(1,234)", "(2, 5)", "(A)", "#### 4", "(x+1)"])
def test_tuples_and_choices_are_labels(tmp_path, label):
    assert load(write(tmp_path / "a.csv", rows_of(("Q", label))))[0].answer == label


def test_a_row_of_totals_is_no_problem(tmp_path, caplog):
    rows = rows_of(("Sum", "3"), ("1+1", "2"), ("Total:", "5"), ("Average", "2.5"))
    assert [problem.prompt for problem in load(write(tmp_path / "a.csv", rows))] == ["Sum", "1+1"]
    assert "left out line 4, which is a row of totals" in caplog.text
    assert len(load(write(tmp_path / "a.jsonl", rows))) == 4


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("prompt", ["def f(x):\n    ", "The larger is "])
def test_a_text_to_complete_keeps_its_white_space(tmp_path, suffix, prompt):
    data = write(tmp_path / f"a.{suffix}", rows_of((prompt, "1")))
    task = files.task_of(f"data.eval_path={data}")
    assert task.held_out[0].problems[0].prompt == prompt


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.mark.parametrize(
    "tools",
    [
        [{"name": "weather", "parameters": SCHEMA}, {"name": "now"}],
        [{"name": "weather", "inputSchema": SCHEMA}, {"name": "now"}],
        json.dumps({"tools": [{"name": "weather", "input_schema": SCHEMA}, {"name": "now"}]}),
        [json.dumps({"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}), '{"name": "now"}'],
    ],
)
def test_tools_are_read_in_each_usual_form(tmp_path, tools):
    [problem] = load(write(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": 1, "tools": tools}]))
    assert [tool["function"] for tool in problem.tools] == [{"name": "weather", "parameters": SCHEMA}, {"name": "now"}]


def test_columns_that_the_model_will_not_see_are_named(tmp_path, caplog):
    load(write(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": 1, "tools": ["hammer"], "system": "Be brief."}]))
    assert "does not see 'tools'" in caplog.text
    assert "but not 'system'" in caplog.text


def test_a_row_has_variables_for_the_chat_template_but_not_its_options(tmp_path):
    rows = [{"prompt": "Q", "answer": 1, "chat_template_kwargs": {"enable_thinking": each}} for each in (True, False)]
    problems = load(write(tmp_path / "a.parquet", rows))
    assert [problem.template_kwargs["enable_thinking"] for problem in problems] == [True, False]
    with pytest.raises(UserError, match="has 'chat_template', which is no variable"):
        load(write(tmp_path / "a.jsonl", [rows[0] | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}]))


@pytest.mark.parametrize("whole_rows", [False, True])
def test_parquets_json_type_is_read_as_datasets_reads_it(tmp_path, whole_rows):
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    chat = [{"role": "user", "content": "Q"}]
    row = {"prompt": chat, "answer": "abc", "tools": [tool], "extra": {"deep": {"x": [1, None]}}}
    json_ = datasets.Json()
    features = {
        "prompt": datasets.List(json_),
        "answer": json_,
        "tools": datasets.List(json_),
        "extra": {"deep": json_},
    }
    written = datasets.Dataset.from_list([row], datasets.Features(features))
    written.to_parquet(tmp_path / "a.parquet")
    [problem] = load(tmp_path / "a.parquet", "exact", whole_rows)
    assert (problem.row, problem.tools) == (written[0], (tool,))
