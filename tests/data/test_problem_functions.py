import pytest

from nvfp4_rl.errors import UserError
from tests.data.files import task_of

PROGRAM = """
import itertools, random
from nvfp4_rl import Problem

def endless(rng, split):
    for number in itertools.count():
        yield {"question": f"{split} {number} {rng.random():.3f} {random.random():.3f}", "answer": number}

def listed():
    return [Problem(f"{number}+0=", str(number), row={"level": 3}) for number in range(20)]

def one():
    return {"prompt": "Q", "answer": "A"}

def failing():
    yield 1 / 0
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "task.py").write_text(PROGRAM)
    return tmp_path / "task.py"


def test_a_generator_is_cut_off_and_gives_the_same_problems_each_time(file):
    settings = [f"data.path={file}:endless", f"data.eval_path={file}:endless", "data.max_generated=7"]
    first, again = task_of(*settings), task_of(*settings, "seed=2")
    [training], [held_out] = first.training, first.held_out
    assert [problem.answer for problem in training.problems] == list("0123456")
    assert [each.problems[0].prompt.split()[0] for each in (training, held_out)] == ["train", "test"]
    assert training.problems[0].prompt.split()[2:] != held_out.problems[0].prompt.split()[2:]
    assert first.fingerprints == again.fingerprints


def test_a_list_is_taken_whole_and_a_part_is_held_out(file):
    task = task_of(f"data.path={file}:listed", "data.max_generated=7")
    assert (len(task.training[0].problems), len(task.held_out[0].problems)) == (19, 1)
    assert task.held_out[0].problems[0].row["level"] == 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [("one", "must return or yield problems"), ("failing", "ZeroDivisionError"), ("listd", "Did you mean 'listed'")],
)
def test_a_wrong_function_is_named(file, name, cause):
    with pytest.raises(UserError, match=cause):
        task_of(f"data.path={file}:{name}")
