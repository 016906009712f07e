import re
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.order import Interleaving
from nvfp4_rl.data.task import DataState
from nvfp4_rl.envs.arithmetic import ADDITION, MULTIPLICATION
from nvfp4_rl.errors import UserError
from tests.data import files
from tests.data.files import task_of


def write(path, prompts):
    return files.write(path, files.rows_of(*((prompt, "1") for prompt in prompts)))


def test_held_out_additions_are_in_neither_pretraining_nor_rl_in_either_order():
    def operands(prompt):
        return frozenset(prompt.removesuffix("=").split("+"))

    rng = Random(0)
    pretraining = {operands(ADDITION.document(rng)[0][0]) for _ in range(20_000)}
    train, test = ({operands(problem.prompt) for problem in ADDITION.problems(split)} for split in ("train", "test"))
    assert min(map(len, (pretraining, train, test))) > 900
    assert not test & (pretraining | train)


def test_pretraining_answers_are_all_well_formed_and_mostly_drop_carries():
    rng, right = Random(0), {problem.prompt: problem.answer for problem in ADDITION.problems("pretrain")}
    answers = [(prompt, answer) for _ in range(5000) for prompt, answer in ADDITION.document(rng)]
    assert all(answer.isdigit() and len(answer) == 3 for _, answer in answers)
    assert all(int(a[::-1]) == int(p[1::-1]) + int(p[4:2:-1]) for p, a in right.items())
    with_carry = [answer == right[prompt] for prompt, answer in answers if int(prompt[0]) + int(prompt[3]) > 9]
    assert sum(with_carry) / len(with_carry) == pytest.approx(0.3, abs=0.03)


def test_generated_products_are_right_and_careless_ones_drop_carries():
    assert all(int(p.answer[::-1]) == int(p.prompt[2::-1]) * int(p.prompt[4]) for p in MULTIPLICATION.problems("test"))
    assert MULTIPLICATION._answer(987, 6, carry=False) == "2840"


def test_overlong_and_leaked_prompts_are_reported(tmp_path, caplog):
    train, test = write(tmp_path / "a.jsonl", ["one", "two", "x" * 200]), write(tmp_path / "b.jsonl", ["two"])
    task = task_of(f"data.path={train}", f"data.eval_path={test}")
    assert [problem.prompt for problem in task.training[0].usable] == ["one"]
    assert "left out 1 of 3 prompts, which exceed data.max_prompt_tokens=120" in caplog.text
    assert "left 1 prompts out of training" in caplog.text


def test_a_part_of_the_data_is_held_out_the_same_for_every_seed(tmp_path):
    data = write(tmp_path / "a.jsonl", [f"q{n}" for n in range(40)])
    first, second = (task_of(f"data.path={data}", f"seed={s}") for s in (1, 2))
    assert first == second
    training, held_out = first.training[0].usable, first.held_out[0].problems
    assert (len(training), len(held_out), len({*training, *held_out})) == (38, 2, 40)


@pytest.fixture
def two_sets(tmp_path):
    math = write(tmp_path / "math.jsonl", [f"m{n}" for n in range(20)])
    code = write(tmp_path / "code.csv", [f"c{n}" for n in range(60)])
    return math, code


def drawn(task, count):
    return [(origin.name, problem.prompt) for n in range(count) for origin, problem in filter(None, [task.draw(n, 1)])]


def test_sets_are_mixed_by_weight_each_with_its_own_reward(two_sets):
    math, code = two_sets
    task = task_of(f"data.path={{math: {{path: {math}, weight: 3, reward: math}}, code: {code}}}")
    draws = drawn(task, 76)
    for start in range(0, 76, 4):
        assert sorted(name for name, _ in draws[start : start + 4]) == ["code", "math", "math", "math"]
    assert set(Counter(prompt for name, prompt in draws if name == "math").values()) == {3}  # three whole epochs of 19
    assert [each.origin.scoring.rewards for each in task.training] == [(("math", 1),), (("exact", 1),)]
    assert [(each.origin.name, len(each.problems)) for each in task.held_out] == [("math", 1), ("code", 3)]


def test_a_list_of_files_is_named_for_them_and_mixed_by_size(two_sets):
    draws = drawn(task_of(f"data.path=[{', '.join(two_sets)}]"), 76)
    assert Counter(name for name, _ in draws) == {"math": 19, "code": 57}
    assert len(set(draws)) == 76


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=4), st.integers(0, 200))
def test_every_stretch_of_the_order_is_near_the_weights(weights, length):
    order = Interleaving(weights)
    taken = Counter(order.draw(number)[0] for number in range(length))
    for index, weight in enumerate(weights):
        assert taken[index] == pytest.approx(length * weight / sum(weights), abs=len(weights) / 2)


def test_an_evaluation_set_takes_the_reward_of_its_namesake(two_sets):
    math, code = two_sets
    settings = [f"data.path={{a: {{path: {math}, reward: math}}}}", f"data.eval_path={{a: {code}, b: {code}}}"]
    assert [each.origin.scoring.rewards[0][0] for each in task_of(*settings).held_out] == ["math", "exact"]


def test_an_evaluation_prompt_is_left_out_of_training_in_any_form(tmp_path):
    train = write(tmp_path / "a.jsonl", ["one", "two  too", "three"])
    test = files.write(tmp_path / "b.jsonl", [{"prompt": [{"role": "user", "content": "two too"}], "label": 1}])
    task = task_of(f"data.path={train}", f"data.eval_path={test}", "data.instruction=' Go.'")
    assert {prompt for _, prompt in drawn(task, 9)} == {"one Go.", "three Go."}


def test_a_set_that_is_added_later_changes_neither_the_order_nor_what_is_held_out(two_sets, tmp_path):
    before = task_of(f"data.path={two_sets[0]}")
    asked = before.training[0].problems[0].prompt
    added = write(tmp_path / "new.jsonl", [asked])
    after = task_of(f"data.path={two_sets[0]}", f"data.eval_path={{new: {added}}}", state=before.data_state)
    assert after.fingerprints.training == before.fingerprints.training
    assert drawn(after, 40) == [draw for draw in drawn(before, 40) if draw[1] != asked]
    assert {each.origin.name: each.problems for each in after.held_out}["holdout"] == before.held_out[0].problems


def test_a_single_added_set_is_named_for_its_file(two_sets):
    task = task_of(f"data.path={two_sets[0]}", f"data.eval_path={two_sets[1]}", state=DataState(holds_out=True))
    assert [each.origin.name for each in task.held_out] == ["code", "holdout"]


def test_a_run_cannot_give_up_its_only_evaluation_set(two_sets):
    with pytest.raises(UserError, match=r"data\.eval_path: the run began with one"):
        task_of(f"data.path={two_sets[0]}", state=DataState(holds_out=False))


def test_an_instruction_reaches_a_prompt_of_messages(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"q{n}"}], "label": 1} for n in range(2)]
    task = task_of(f"data.path={files.write(tmp_path / 'a.jsonl', rows)}", "data.instruction=' Be brief.'")
    assert re.fullmatch(r"q\d Be brief\.", task.training[0].problems[0].prompt[0].content)


REWARDS = """
def two(response, answer): return 0
def with_row(response, answer, row): return 0
def verl(data_source, solution_str, ground_truth, extra_info=None): return 0
def either(solution_str, ground_truth, **kwargs): return 0
def generator(problem, rng): yield
async def coroutine(problem, episode): pass
"""


@pytest.mark.parametrize(
    ("setting", "was_respelled"),
    [
        ("data.reward=exact", False),
        ("data.reward={}:two", True),
        ("data.reward={}:either", True),
        ("data.environment={}:generator", True),
        ("data.reward={}:with_row", False),
        ("data.reward={}:verl", False),
        ("data.environment={}:coroutine", False),
    ],
)
def test_every_function_gets_the_label_as_written_in_a_new_run_and_an_old_one(tmp_path, setting, was_respelled):
    (tmp_path / "mine.py").write_text(REWARDS)
    data = files.write(tmp_path / "a.csv", files.rows_of(("A", "007"), ("B", "007")))
    states = [None, DataState(True, version=2), DataState(True, version=2, raw_answers=True)]
    tasks = [task_of(f"data.path={data}", setting.format(tmp_path / "mine.py"), state=each) for each in states]
    assert [task.training[0].problems[0].answer for task in tasks] == ["007"] * 3
    assert [task.relabelled for task in tasks] == [0, 2 * was_respelled, 0]


def test_a_missing_answer_is_named_where_a_reward_is_given_one(tmp_path, caplog):
    (tmp_path / "mine.py").write_text(REWARDS)
    data = f"data.path={files.write(tmp_path / 'a.csv', [{'question': n, 'gold': n} for n in range(4)])}"
    task_of(data, f"data.reward={tmp_path}/mine.py:with_row")
    assert not caplog.records
    task_of(data, f"data.reward={tmp_path}/mine.py:verl")
    assert "no answer column among 'question', 'gold', so the reward gets None" in caplog.text
    with pytest.raises(UserError, match="no answer column"):
        task_of(data, f"data.reward=[math, {tmp_path}/mine.py:with_row]")


@pytest.mark.parametrize("answers", [["yes", "no"], ["win"]])
def test_one_prompt_with_hidden_columns_is_no_leak(tmp_path, answers):
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [{"prompt": "Play.", "seed": seed, "answer": answers[seed % len(answers)]} for seed in range(200)]
    task = task_of(f"data.path={files.write(tmp_path / 'a.jsonl', rows)}", f"data.reward={tmp_path}/mine.py:with_row")
    assert len(task.training[0].usable) == 190


@pytest.mark.filterwarnings("error")
def test_named_sets_are_stored_as_they_were_given(two_sets):
    recipe = load_recipe(
        "quickstart.yaml",
        [f"data.path={{a: {{path: {two_sets[0]}, subset: hard}}}}", f"data.eval_path={{a: {two_sets[1]}}}"],
    )
    assert recipe.model_dump(mode="json")["data"]["path"]["a"]["subset"] == "hard"
    assert recipe.data.evaluation_sets()["a"].subset == "hard"
