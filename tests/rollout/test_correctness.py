"""What an evaluation counts as right."""

import pytest

from nvfp4_rl import Problem
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.envs.scoring import Scoring
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.episodes import Assignment, Group, Trajectory
from nvfp4_rl.rollout.summaries import check_names_a_figure, eval_metrics


def groups_of(weights, results, sources=None):
    """A result is a reward, or a reward and its fields."""
    origin = SetSpec(
        "", Scoring(tuple((name if name == "math" else f"my.py:{name}", w) for name, w in weights.items()))
    )
    groups = []
    for number, result in enumerate(results):
        reward, fields = result if isinstance(result, tuple) else (result, {})
        problem = Problem("Q", row={"data_source": sources[number]} if sources else {})
        trajectory = Trajectory("policy", reward=reward, fields=fields)
        groups.append(Group(Assignment(number, problem, 1, 0.0, 0, origin=origin), [trajectory]))
    return groups


def summed(weights, *rows):
    return [
        (sum(w * s for w, s in zip(weights.values(), row, strict=True)), dict(zip(weights, row, strict=True)))
        for row in rows
    ]


@pytest.mark.parametrize(
    ("weights", "rows", "named", "accuracy"),
    [
        ({"accuracy_reward": 1, "format_reward": 1}, [(0, 1), (0, 1)], None, 0),
        ({"correctness_reward_func": 1, "correct_format": 1}, [(2, 1), (0, 1)], None, 0.5),
        ({"right": 1, "short": 0.1}, [(1, -3), (0, -1)], None, 0.5),
        ({"math": 0.5, "short": 1}, [(1, -3), (1, -1)], None, 1),
        ({"tests": 1, "style": 1}, [(0, 1), (1, 1)], None, None),
        ({"tests": 1, "style": 1}, [(0, 1), (1, 1)], "tests", 0.5),
        ({"tests": 1, "style": 1}, [(0, 1), (1, 1)], "reward", 1),
        ({"correct": 1, "style": 1}, [(0, 1), (1, 1)], "style", 1),
    ],
)
def test_in_a_list_of_rewards_one_function_decides(weights, rows, named, accuracy):
    metrics = eval_metrics({"": groups_of(weights, summed(weights, *rows))}, named)
    assert metrics.get("accuracy") == metrics.get("pass@1") == accuracy
    assert "reward" in metrics


@pytest.mark.parametrize(
    ("weight", "results", "accuracy"),
    [
        (1, [1, 0, 0, 0], 0.25),
        (1, [1, -1], 0.5),
        (0.3, [0.3, 0], 0.5),
        (1, [0.97, -0.02], None),
        (1, [2, 1], None),
        (1, [(0.9, {"acc": 1.0}), (1.0, {"acc": 0.0})], 0.5),
        (1, [(0.9, {"correct": 1.0}), 0], 0.5),
    ],
)
def test_a_lone_reward_decides_by_a_field_or_by_being_right_or_wrong(weight, results, accuracy):
    assert eval_metrics({"": groups_of({"f": weight}, results)}).get("accuracy") == accuracy


def test_a_name_that_decides_nothing_is_refused():
    with pytest.raises(UserError, match=r"eval\.correct: there is no 'passd'.*Did you mean 'passed'"):
        check_names_a_figure("passd", {"": groups_of({"f": 1}, [(1, {"passed": 1.0})])})


def test_each_data_source_has_its_own_figures():
    metrics = eval_metrics({"": groups_of({"f": 1}, [1, 1, 1, 0], ["a/math", "a/math", "aime", "aime"])})
    assert [metrics[key] for key in ("accuracy", "accuracy/a/math", "accuracy/aime", "problems")] == [0.75, 1, 0.5, 4]
