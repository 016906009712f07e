from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.sets import Origin, scoring_of
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.jobs.assembly import build_dealer
from nvfp4_rl.rollout.dealing import Dealer
from nvfp4_rl.rollout.episodes import Assignment, Group, Trajectory
from tests.data.files import PLAIN
from tests.processes import TINY


def assignments(count, samples=8, prompt="Q", **options):
    return [Assignment(number, Problem(prompt), samples, 1.0, 0, **options) for number in range(count)]


def played(piece):
    return Group(piece, [Trajectory("policy", reward=0, sample=sample) for sample in piece.to_play])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 17), st.randoms())
def test_pieces_that_arrive_in_any_order_give_the_whole_groups(together, samples, samplers, rng):
    dealer = Dealer(samplers, lambda assignment: together[assignment.number])
    whole = assignments(len(together), samples)
    pieces = [piece for hand in dealer.deal(whole) for piece in hand]
    assert all(len(piece.to_play) >= min(together[piece.number], samples) for piece in pieces)
    rng.shuffle(pieces)
    groups = [group for piece in pieces for group in dealer.joined([played(piece)])]
    assert sorted(groups, key=lambda group: group.assignment.number) == list(map(played, whole))


def test_every_sampler_gets_as_many_samples_and_no_two_of_a_short_prompt():
    dealer = Dealer(16, lambda assignment: {0: 8, 1: 3}.get(assignment.number, 1))
    for hand in dealer.deal(assignments(32)):
        assert sum(len(piece.to_play) for piece in hand) == 16
        assert len({piece.number for piece in hand}) == len(hand)


def test_samplers_that_never_pause_are_dealt_to_in_turn():
    dealer = Dealer(3, lambda _: 8)
    turns = [[len(hand) for hand in dealer.deal(assignments(1), in_turn=True)] for _ in range(4)]
    assert turns == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_a_long_prompt_and_a_batched_reward_keep_a_group_together(tmp_path):
    (tmp_path / "trl.py").write_text("def f(completions): pass")
    for reward, prompt, size in [("exact", "Q", 1), ("exact", "Q" * 40, 4), (f"{tmp_path}/trl.py:f", "Q", 8)]:
        recipe = load_recipe(TINY, [f"data.reward={reward}"])
        origin = Origin("", scoring_of(recipe.data.training_sets()[""], {}))
        hands = build_dealer(recipe, PLAIN, 8).deal(assignments(1, prompt=prompt, origin=origin))
        assert {len(piece.to_play) for hand in hands for piece in hand} == {size}
