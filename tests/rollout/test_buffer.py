"""Which groups make up a step, with samplers whose episodes take as long as the test says."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.data.task import HeldOutSet, Task, TrainingSet
from nvfp4_rl.distributed.stopping import Stopped
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.jobs.assembly import build_buffer, build_evaluation
from nvfp4_rl.rollout.episodes import FailedEpisode, Group, Trajectory
from nvfp4_rl.rollout.samplers import Samplers
from nvfp4_rl.rollout.summaries import eval_metrics
from tests.processes import TINY

TASK = Task([TrainingSet(SetSpec(), [Problem(str(number), "") for number in range(6)])])


class Scripted(Samplers):
    def __init__(self, durations=(1,), uniform=lambda number: False):
        super().__init__()
        self.durations, self.uniform, self.now, self.version, self.running = durations, uniform, 0, 0, []

    def update(self, model, version, is_provisional=False):
        self.version = version

    def start(self, assignments):
        self.running += [
            (self.now + self.durations[a.number % len(self.durations)], self.version, a) for a in assignments
        ]

    def _receive(self):
        self.running.sort(key=lambda entry: entry[0])
        self.now, version, assignment = self.running.pop(0)
        rewards = (0, 0) if self.uniform(assignment.number) else (0, 1)
        return [
            Group(assignment, [Trajectory("policy", versions=Counter([version]), reward=reward) for reward in rewards])
        ]


def numbers(groups):
    return [group.assignment.number for group in groups]


def test_each_epoch_has_every_problem_once_and_a_restart_keeps_the_order():
    recipe = load_recipe(TINY)
    buffer = build_buffer(recipe, TASK, Scripted())
    first, state = buffer.collect(0)[0], buffer.state()
    rest = buffer.collect(1)[0] + buffer.collect(2)[0]
    prompts = [group.assignment.problem.prompt for group in first + rest]
    assert sorted(prompts[:6]) == sorted(prompts[6:]) == list("012345")
    assert prompts[:6] != prompts[6:]
    assert build_buffer(recipe, TASK, Scripted(), state).collect(1)[0] == rest[:4]


def test_uniform_groups_are_replaced():
    recipe = load_recipe(TINY, ["algorithm.drop_uniform_groups=true"])
    groups, counts = build_buffer(recipe, TASK, Scripted(uniform=lambda number: number in (1, 2, 4))).collect(0)
    assert (numbers(groups), counts["dropped_groups"]) == ([0, 3, 5, 6], 3)


def test_refilling_ends_when_every_group_is_uniform():
    recipe = load_recipe(TINY, ["algorithm.drop_uniform_groups=true", "algorithm.max_refills=2"])
    groups, counts = build_buffer(recipe, TASK, Scripted(uniform=lambda _: True)).collect(0)
    assert (len(groups), counts["dropped_groups"]) == (4, 8)


@given(st.lists(st.sampled_from([1, 2, 3, 50]), min_size=1, max_size=9), st.integers(1, 4), st.integers(4, 12))
def test_staleness_and_work_in_flight_are_bounded_and_no_problem_is_lost(durations, bound, in_flight):
    recipe = load_recipe(TINY, [f"rollout.max_staleness={bound}", f"rollout.max_in_flight={in_flight}"])
    samplers, used = Scripted(durations), []
    buffer = build_buffer(recipe, TASK, samplers)
    for samplers.version in range(12):
        groups, _ = buffer.collect(samplers.version)
        assert len(groups) >= 4
        assert len(groups) + len(buffer.state()["unused"]) <= in_flight
        assert all(samplers.version - min(group.trajectories[0].versions) <= bound for group in groups)
        used += numbers(groups)
    assert sorted(used + buffer.state()["unused"]) == list(range(buffer.state()["next"]))


class Failing(Scripted):
    def __init__(self, failures):
        super().__init__()
        self.failures = failures

    def _receive(self):
        [group] = super()._receive()
        failed = self.failures(group.assignment.number)
        rewards = range(group.assignment.samples - failed)
        trajectories = [Trajectory("policy", versions=Counter([0]), reward=reward) for reward in rewards]
        return [Group(group.assignment, trajectories, [FailedEpisode("it broke", [])] * failed)]


def test_failed_episodes_are_counted_and_a_group_without_any_other_is_replaced(caplog):
    buffer = build_buffer(load_recipe(TINY), TASK, Failing(lambda number: {0: 4, 2: 1}.get(number, 0)))
    groups, counts = buffer.collect(0)
    assert (numbers(groups), counts["failed_episodes"]) == ([1, 2, 3, 4], 5)
    assert "5 of 20 episodes in this step failed. In the first, it broke" in caplog.text
    assert buffer.collect(1)[1]["failed_episodes"] == 0


@pytest.mark.parametrize("share", [0.5, 0.99])
def test_too_many_failures_stop_the_job(share):
    buffer = build_buffer(load_recipe(TINY, [f"data.max_failed_share={share}"]), TASK, Failing(lambda _: 4))
    with pytest.raises(Stopped) as stopped:
        buffer.collect(0)
    assert str(stopped.value.failure).startswith(f"data.max_failed_share: it is {share}, and")


def test_each_evaluation_set_has_its_own_samples_and_figures():
    problems = TASK.training[0].problems
    sets = [HeldOutSet(SetSpec("a"), problems[:2], samples=4), HeldOutSet(SetSpec("b"), problems[:3], samples=2)]
    samplers = Failing(lambda number: int(number == 0))
    metrics = eval_metrics(
        build_evaluation(load_recipe(TINY), sets, 1.0).play(samplers.sample, step=0), correct="reward"
    )
    # Each problem's first response is wrong. The first problem of each set has lost its last.
    expected = {"accuracy/a": (2 / 3 + 3 / 4) / 2, "accuracy/b": 1 / 3, "pass@2/b": 1, "pass@4/a": 1, "problems/b": 3}
    expected |= {"accuracy": (17 / 24 + 1 / 3) / 2, "problems": 5, "failed_episodes": 2}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert "pass@4" not in metrics


class InRounds(Scripted):
    """As colocated samplers do, it answers when all that was started is done."""

    def __init__(self, uniform):
        super().__init__(uniform=uniform)
        self.rounds = []

    def _receive(self):
        self.rounds.append(len(self.running))
        return [group for _ in range(self.rounds[-1]) for group in Scripted._receive(self)]


@given(st.sets(st.integers(0, 40)), st.integers(1, 3))
def test_spare_refills_change_no_step(uniform, refills):
    recipe = load_recipe(TINY, ["algorithm.drop_uniform_groups=true", f"algorithm.max_refills={refills}"])
    samplers, order = InRounds(uniform.__contains__), count()
    buffer = build_buffer(recipe, TASK, samplers)
    for samplers.version in range(4):
        expected, dropped = [], 0
        while len(expected) < 4:
            if (number := next(order)) in uniform and dropped < 4 * refills:
                dropped += 1
            else:
                expected.append(number)
        groups, counts = buffer.collect(samplers.version)
        assert (numbers(groups), counts["dropped_groups"]) == (expected, dropped)
        assert {min(group.trajectories[0].versions) for group in groups} == {samplers.version}
        assert buffer.state() == {"next": expected[-1] + 1, "unused": []}
    assert max(samplers.rounds) == 4


def test_refills_take_one_more_round_where_they_would_take_five():
    samplers = InRounds(lambda number: number % 2 == 0)
    recipe = load_recipe(TINY, ["algorithm.drop_uniform_groups=true", "rollout.prompts=32"])
    build_buffer(recipe, TASK, samplers).collect(0)
    assert samplers.rounds == [32, 32]  # and not 32, 16, 8, 4, 2, 1


class Solving(Scripted):
    """All samples of the problems in `solved` are right."""

    solved = ("0", "1")

    def _receive(self):
        [group] = super()._receive()
        for trajectory in group.trajectories if group.assignment.problem.prompt in self.solved else ():
            trajectory.reward = 1
        return [group]


def test_a_problem_retires_after_its_streak_and_stays_retired_in_a_resumed_run():
    recipe = load_recipe(TINY, ["rollout.prompts=2", "algorithm.retire_after=2"])
    buffer, drawn = build_buffer(recipe, TASK, Solving()), Counter()
    for step in range(12):
        groups, counts = buffer.collect(step)
        drawn.update(group.assignment.problem.prompt for group in groups)
        buffer = build_buffer(recipe, TASK, Solving(), buffer.state())
    assert (drawn, counts["retired_problems"]) == ({"0": 2, "1": 2} | dict.fromkeys("2345", 5), 2)


def test_a_run_stops_when_all_problems_have_retired():
    samplers = Solving()
    samplers.solved = tuple("012345")
    buffer = build_buffer(load_recipe(TINY, ["rollout.prompts=2", "algorithm.retire_after=1"]), TASK, samplers)
    for step in range(3):
        buffer.collect(step)
    with pytest.raises(Stopped) as stopped:
        buffer.collect(3)
    assert "all 6 problems have retired" in str(stopped.value.failure)
