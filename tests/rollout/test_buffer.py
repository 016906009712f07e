"""Which groups make up a step, with samplers whose episodes take as long as the test says."""

from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.task import Task
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.jobs.assembly import build_buffer
from nvfp4_rl.rollout.episodes import Group, Trajectory
from tests.processes import TINY

TASK = Task([Problem(str(number), "") for number in range(6)], [])


class Scripted:
    def __init__(self, durations=(1,), uniform=lambda number: False):
        self.durations, self.uniform, self.now, self.version, self.running = durations, uniform, 0, 0, []

    def start(self, assignments):
        self.running += [
            (self.now + self.durations[a.number % len(self.durations)], self.version, a) for a in assignments
        ]

    def wait(self):
        self.running.sort(key=lambda entry: entry[0])
        self.now, version, assignment = self.running.pop(0)
        rewards = (0, 0) if self.uniform(assignment.number) else (0, 1)
        return [Group(assignment, [Trajectory("policy", versions=[version], reward=reward) for reward in rewards])]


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
    groups, dropped = build_buffer(recipe, TASK, Scripted(uniform=lambda number: number in (1, 2, 4))).collect(0)
    assert (numbers(groups), dropped) == ([0, 3, 5, 6], 3)


def test_refilling_ends_when_every_group_is_uniform():
    recipe = load_recipe(TINY, ["algorithm.drop_uniform_groups=true", "algorithm.max_refills=2"])
    groups, dropped = build_buffer(recipe, TASK, Scripted(uniform=lambda _: True)).collect(0)
    assert (len(groups), dropped) == (4, 8)


@given(st.lists(st.sampled_from([1, 2, 3, 50]), min_size=1, max_size=9), st.integers(1, 4), st.integers(4, 12))
def test_staleness_and_work_in_flight_are_bounded_and_no_problem_is_lost(durations, bound, in_flight):
    recipe = load_recipe(TINY, [f"rollout.max_staleness={bound}", f"rollout.max_in_flight={in_flight}"])
    samplers, used = Scripted(durations), []
    buffer = build_buffer(recipe, TASK, samplers)
    for samplers.version in range(12):
        groups, _ = buffer.collect(samplers.version)
        assert len(groups) >= 4
        assert len(groups) + len(buffer.state()["unused"]) <= in_flight
        assert all(samplers.version - group.trajectories[0].versions[0] <= bound for group in groups)
        used += numbers(groups)
    assert sorted(used + buffer.state()["unused"]) == list(range(buffer.state()["next"]))
