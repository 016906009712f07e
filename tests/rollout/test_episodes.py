from functools import partial
from random import Random

import numpy as np
import pytest
import torch

from nvfp4_rl import Message, Problem, Turn
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.envs import nim
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.episodes import Assignment, EpisodeRunner, Rules
from nvfp4_rl.rollout.summaries import eval_metrics
from nvfp4_rl.rollout.weight_updates import update_sampler
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes
from tests.models import QWEN3, random_model, sampler_for

BYTES = QWEN3 | {"vocab_size": 257}
CHAT = Chat(byte_tokenizer(), frozenset({256}), template=False)


def start(world, environment, model=None, samples=1, max_tokens=4, **options):
    sampler = sampler_for(world, model or random_model(world, BYTES), **options)
    runner = EpisodeRunner(sampler, CHAT, {False: Rules(environment, max_tokens, sampler.limits.max_length)})
    runner.start(Assignment(0, Problem("hi", ""), samples, 1.0, seed=0))
    return runner


def finish(runner):
    while not (groups := runner.step()):
        pass
    return groups[0]


def test_two_seats_have_their_own_tokens_and_rewards(world):
    heard = []

    def relay(problem, rng):
        heard.append((yield Turn(problem.prompt, "a")))
        heard.append((yield Turn([Message("user", "bb")], "b")))
        heard.append((yield Turn("ccc", "a")))
        return {"a": 1, "b": 0.5, "a seat that the environment played": 0}

    a, b = finish(start(world, relay)).trajectories
    assert (a.seat, a.reward, a.sampled) == ("a", 1, [2, 3, 4, 5, 9, 10, 11, 12])
    assert (b.seat, b.reward, b.sampled) == ("b", 0.5, [2, 3, 4, 5])
    assert heard == [CHAT.reply(tokens) for tokens in (a.tokens[2:6], b.tokens[2:], a.tokens[9:])]
    assert CHAT.reply(a.tokens[6:9]) == "ccc"
    assert CHAT.tokenizer.encode(heard[0]) != a.tokens[2:6]  # random bytes are no UTF-8, and still they are kept


def test_each_token_keeps_the_version_log_probability_and_routes_that_it_was_sampled_with(world):
    def long_talk(problem, rng):
        for _ in range(10):
            yield Turn("go on")
        return {"policy": 0}

    models = [random_model(world, BYTES, seed=seed) for seed in range(3)]
    runner, version, first_routes = (start(world, long_talk, models[0], max_tokens=3, record_routes=True), 0, None)
    while not (groups := runner.step()):
        if first_routes is None:
            first_routes = np.stack(next(iter(runner.sampler.scheduler.running)).routes)
        update_sampler(runner.sampler, models[(version := version + 1) % 3], version)
    (trajectory,) = groups[0].trajectories
    assert trajectory.versions == list(range(version + 1))
    assert version >= 24
    assert np.array_equal(trajectory.routes[: len(first_routes)], first_routes)

    sample = Sample(np.array(trajectory.tokens), np.array(trajectory.sampled))
    by_model = torch.stack([Passes(world, 1000).score(model, [sample])[0]["logprobs"] for model in models])
    matches = by_model == torch.tensor(trajectory.logprobs)
    assert matches.T.nonzero()[:, 1].tolist() == [version % 3 for version in trajectory.versions]


def test_a_seat_without_room_gives_empty_replies(world):
    def talk(problem, rng):
        replies = []
        for _ in range(4):
            replies.append((yield Turn("12345")))
        return {"policy": replies.count("")}

    (trajectory,) = finish(start(world, talk, max_length=16)).trajectories
    assert (len(trajectory.tokens), trajectory.truncated, trajectory.reward) == (16, True, 2)


@pytest.mark.parametrize(
    ("turn", "rewards", "message"),
    [
        ("hi", {"policy": 1}, "must yield nvfp4_rl.Turn"),
        (Turn("hi"), 1.0, "seat 'policy' needs a finite number"),
        (Turn("hi"), {"policy": float("nan")}, "seat 'policy' needs a finite number"),
        (Turn("hi", "a"), {"b": 1}, "seat 'a' needs a finite number"),
        (Turn("x" * 300), {}, "rollout.max_episode_tokens"),
    ],
)
def test_a_faulty_environment_is_explained(world, turn, rewards, message):
    def faulty(problem, rng):
        yield turn
        return rewards

    with pytest.raises(UserError, match=message):
        finish(start(world, faulty))


@pytest.mark.parametrize(("moves", "winner"), [("311", "first"), ("23", "second"), ("33", "first"), ("x", "second")])
def test_nim_from_five_stones(moves, winner):
    game = nim.play(Problem("5", ""), Random(0))
    assert next(game) == Turn("05>", "first")
    with pytest.raises(StopIteration) as end:
        for move in moves:
            game.send(move)
    assert end.value.value == {"first": winner == "first", "second": winner == "second"}


def test_against_the_fixed_opponent_the_policy_has_one_seat(world):
    rules = Rules(partial(nim.play, opponent="random"), max_tokens=2, max_length=256)
    runner = EpisodeRunner(sampler_for(world, random_model(world, BYTES)), CHAT, {True: rules})
    runner.start(Assignment(0, Problem("9", ""), 12, 1.0, seed=0, evaluating=True))
    trajectories = finish(runner).trajectories
    assert len(trajectories) == 12
    assert {trajectory.seat for trajectory in trajectories} == {"first", "second"}


def test_evaluation_has_a_length_of_its_own(world):
    def talk(problem, rng):
        yield Turn(problem.prompt)
        return {"policy": 0}

    endless = Chat(byte_tokenizer(), frozenset(), template=False)
    rules = {False: Rules(talk, max_tokens=3, max_length=5), True: Rules(talk, max_tokens=7, max_length=9)}
    runner = EpisodeRunner(sampler_for(world, random_model(world, BYTES)), endless, rules)
    for evaluating, length in ((False, 3), (True, 7)):
        runner.start(Assignment(0, Problem("hi", ""), 1, 1.0, seed=0, evaluating=evaluating))
        assert len(finish(runner).trajectories[0].sampled) == length


def test_the_reward_sees_that_a_prompts_thought_never_closed(world):
    heard = []

    def listen(problem, rng):
        heard.append((yield Turn("Assistant: <think>")))
        heard.append((yield Turn("And now?")))
        return {"policy": 0}

    finish(start(world, listen))
    assert [reply.startswith("<think>") for reply in heard] == [True, False]


def test_accuracy_counts_episodes_and_not_seats(world):
    def solver_and_checker(problem, rng):
        yield Turn(problem.prompt, "solver")
        yield Turn("is it right?", "checker")
        return {"solver": 0, "checker": 1}

    metrics = eval_metrics([finish(start(world, solver_and_checker, samples=2))], samples=2)
    assert (metrics["accuracy"], metrics["pass@2"], metrics["reward"]) == (0, 0, 0.5)
