from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.sets import SetSpec, scoring_of
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.jobs.assembly import build_load_balancer
from nvfp4_rl.rollout.episodes import Assignment, Group, Trajectory
from nvfp4_rl.rollout.samplers import LoadBalancer
from tests.data.files import PLAIN
from tests.processes import TINY


def assignments(count, samples=8, prompt="Q", **options):
    return [Assignment(number, Problem(prompt), samples, 1.0, 0, **options) for number in range(count)]


def played(shard):
    return Group(shard, [Trajectory("policy", reward=0, sample=sample) for sample in shard.to_play])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 17), st.randoms())
def test_pieces_that_arrive_in_any_order_give_the_whole_groups(together, samples, samplers, rng):
    balancer = LoadBalancer(samplers, lambda assignment: together[assignment.number])
    whole = assignments(len(together), samples)
    shards = [shard for shards in balancer.assign(whole) for shard in shards]
    assert all(len(shard.to_play) >= min(together[shard.number], samples) for shard in shards)
    rng.shuffle(shards)
    groups = [group for shard in shards for group in balancer.joined([played(shard)])]
    assert sorted(groups, key=lambda group: group.assignment.number) == list(map(played, whole))


def test_every_sampler_gets_as_many_samples_and_no_two_of_a_short_prompt():
    balancer = LoadBalancer(16, lambda assignment: {0: 8, 1: 3}.get(assignment.number, 1))
    for shards in balancer.assign(assignments(32)):
        assert sum(len(shard.to_play) for shard in shards) == 16
        assert len({shard.number for shard in shards}) == len(shards)


def test_samplers_that_never_pause_are_dealt_to_in_turn():
    balancer = LoadBalancer(3, lambda _: 8)
    turns = [[len(shards) for shards in balancer.assign(assignments(1), in_turn=True)] for _ in range(4)]
    assert turns == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_a_long_prompt_and_a_batched_reward_keep_a_group_together(tmp_path):
    (tmp_path / "trl.py").write_text("def f(completions): pass")
    for reward, prompt, size in [("exact", "Q", 1), ("exact", "Q" * 40, 4), (f"{tmp_path}/trl.py:f", "Q", 8)]:
        recipe = load_recipe(TINY, [f"data.reward={reward}"])
        origin = SetSpec("", scoring_of(recipe.data.training_sets()[""], {}))
        by_sampler = build_load_balancer(recipe, PLAIN, 8).assign(assignments(1, prompt=prompt, origin=origin))
        assert {len(shard.to_play) for shards in by_sampler for shard in shards} == {size}
