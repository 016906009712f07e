import json
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nvfp4_rl import Message, Problem, Turn
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.engine.requests import Completion
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.envs import calculator, nim
from nvfp4_rl.envs.scoring import Scoring
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.episodes import Assignment
from nvfp4_rl.rollout.runner import EpisodeRunner
from nvfp4_rl.rollout.summaries import eval_metrics
from nvfp4_rl.rollout.weight_updates import update_sampler
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from tests.models import QWEN3, random_model, sampler_for
from tests.rollout import environments

BYTES = QWEN3 | {"vocab_size": 257}
CHAT = Chat(byte_tokenizer(), frozenset({256}), template=False)
HI = Problem("hi", "")


def playing(name, **kwargs):
    return Scoring(
        environment=name if name in ("nim", "calculator") else f"{environments.__file__}:{name}", kwargs=kwargs
    )


def scoring_by(name, **kwargs):
    return Scoring(((f"{environments.__file__}:{name}", 1.0),), kwargs=kwargs)


@pytest.fixture
def start(world):
    started = []

    def start(scoring, samples=1, problem=HI, chat=CHAT, sampler=None, max_tokens=4, concurrency=4, **options):
        sampler = sampler or sampler_for(world, random_model(world, BYTES))
        rules = Rules(max_tokens, sampler.limits.max_length), Rules(7, 9)
        workers = Workers([scoring], concurrency, timeout=3600)
        runner = EpisodeRunner(sampler, chat, workers, *rules, steps=1, skip_failures=options.pop("skip", False))
        origin = SetSpec("", scoring, options.pop("system_prompt", None))
        runner.start(Assignment(0, problem, samples, 1.0, seed=0, origin=origin, **options))
        started.append(runner)
        return runner

    yield start
    for runner in started:
        runner.close()


def finish(runner):
    while not (groups := runner.step()):
        pass
    return groups[0]


def seats_of(group):
    """Each trajectory's header, texts and only segment, as one object."""
    seats = []
    for trajectory in group.trajectories:
        payload = group.payloads[trajectory.key]
        [segment] = payload.segments
        assert trajectory.segments == [(len(segment.tokens), len(segment.loss_positions), segment.prefix)]
        seats.append(SimpleNamespace(**vars(trajectory) | vars(segment), texts=payload.texts))
    return seats


def heard_by(seat):
    return json.loads(seat.texts["heard"])


def test_two_seats_have_their_own_tokens_and_rewards(start):
    a, b = seats_of(finish(start(playing("relay"))))
    heard = heard_by(a)
    assert (a.seat, a.reward, a.loss_positions) == ("a", 1, [2, 3, 4, 5, 9, 10, 11, 12])
    assert (b.seat, b.reward, b.loss_positions) == ("b", 0.5, [2, 3, 4, 5])
    assert heard == [CHAT.reply(tokens) for tokens in (a.tokens[2:6], b.tokens[2:], a.tokens[9:])]
    assert CHAT.reply(a.tokens[6:9]) == "ccc"
    assert CHAT.tokenizer.encode(heard[0]) != a.tokens[2:6]  # random bytes are no UTF-8, and still they are kept


def test_each_token_keeps_the_version_log_probability_and_routes_that_it_was_sampled_with(world, start):
    models = [random_model(world, BYTES, seed=seed) for seed in range(3)]
    sampler = sampler_for(world, models[0], record_routes=True)
    runner = start(playing("talk", text="go on", turns=10), sampler=sampler, max_tokens=3)
    version, first_routes = 0, None
    step = sampler.step

    def step_and_update():
        nonlocal version, first_routes
        finished = step()
        if first_routes is None:
            first_routes = np.stack(next(iter(sampler.scheduler.running)).routes)
        version += 1
        update_sampler(sampler, models[version % 3], version)
        return finished

    sampler.step = step_and_update
    (trajectory,) = seats_of(finish(runner))
    assert trajectory.versions == list(range(version))
    assert version >= 24
    assert np.array_equal(trajectory.routes[: len(first_routes)], first_routes)

    sample = Sample(np.array(trajectory.tokens), np.array(trajectory.loss_positions))
    by_model = torch.stack([MicroBatchRunner(world, 1000).score(model, [sample])[0]["logprobs"] for model in models])
    matches = by_model == torch.tensor(trajectory.logprobs)
    assert matches.T.nonzero()[:, 1].tolist() == [version % 3 for version in trajectory.versions]


def test_each_token_of_ten_turns_is_prefilled_once(start):
    endless = replace(CHAT, stop_tokens=frozenset())
    group = finish(start(playing("talk", text="Please go on.", turns=10), samples=3, chat=endless))
    assert [len(trajectory.tokens) for trajectory in seats_of(group)] == [10 * (13 + 4)] * 3
    # The first turn is shared. Each later one follows a sampled token that has not been an input yet.
    assert group.prefilled == 13 + 1 + 1 + 3 * 9 * (13 + 1)


def test_a_group_tokenizes_each_first_turn_once_and_tells_apart_those_that_differ_at_all(start, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.name }}{{ m.content }}{% endfor %}"
    turns = {
        "a": Turn("a"),
        "b": Turn("b"),
        "xa": Turn(Message("user", "a", {"name": "x"})),
        "ya": Turn(Message("user", "a", {"name": "y"})),
    }
    opened, opening = [], Chat.opening
    monkeypatch.setattr(Chat, "opening", lambda *given: opened.append(given) or opening(*given))
    chat = Chat(tokenizer, frozenset({256}))
    seats = seats_of(finish(start(playing("asking_one_of", turns=tuple(turns.values())), samples=16, chat=chat)))
    asked = {(each.reward, tokenizer.decode(each.tokens[: each.loss_positions[0]])) for each in seats}
    assert asked == set(enumerate(turns))
    assert len(opened) == len(turns)


def test_a_seat_without_room_gives_empty_replies(world, start):
    cramped = sampler_for(world, random_model(world, BYTES), max_length=16)
    (trajectory,) = seats_of(finish(start(playing("talk", text="12345", turns=4), sampler=cramped)))
    assert (len(trajectory.tokens), trajectory.truncated, heard_by(trajectory).count("")) == (16, True, 2)


@pytest.mark.parametrize(
    ("turn", "rewards", "message"),
    [
        ("hi", {"policy": 1}, "must yield nvfp4_rl.Turn"),
        (Turn("hi"), "1", "an episode needs a finite number"),
        (Turn("hi"), {"policy": float("inf")}, "seat 'policy' needs a finite number"),
        (Turn("hi", "a"), {"b": 1}, "seat 'a' needs a finite number"),
        (Turn("x" * 300), {}, "rollout.max_episode_tokens"),
        (Turn([{"role": "user"}]), {}, "seat 'policy' has a message without text"),
        (Turn(Message("tool", None)), {}, "has a message without text"),
        (Turn("hi", tools=["add"]), {}, "tools must be a list of JSON schemas"),
    ],
)
def test_a_faulty_environment_is_explained(start, turn, rewards, message):
    with pytest.raises(UserError, match=message):
        finish(start(playing("scripted", turn=turn, rewards=rewards)))


def test_a_turn_may_be_plain_dicts_and_gets_the_system_prompt(start):
    scoring = playing("scripted", turn=Turn([{"role": "user", "content": "hi"}]), rewards=1)
    (trajectory,) = seats_of(finish(start(scoring, chat=replace(CHAT, template=True), system_prompt="Be kind.")))
    assert CHAT.tokenizer.decode(trajectory.tokens[: trajectory.loss_positions[0]]) == "s:Be kind.<|end|>u:hi<|end|>a:"


@pytest.mark.parametrize(("moves", "winner"), [("311", "first"), ("23", "second"), ("33", "first"), ("x", "second")])
def test_nim_from_five_stones(moves, winner):
    game = nim.play(Problem("5", ""), Random(0))
    assert next(game) == Turn("05>", "first")
    with pytest.raises(StopIteration) as end:
        for move in moves:
            game.send(move)
    assert end.value.value == {"first": winner == "first", "second": winner == "second"}


def test_against_the_fixed_opponent_the_policy_has_one_seat(start):
    trajectories = seats_of(finish(start(playing("nim", opponent="random"), 12, Problem("9", ""), max_tokens=2)))
    assert len(trajectories) == 12
    assert {trajectory.seat for trajectory in trajectories} == {"first", "second"}


@pytest.mark.parametrize(("evaluating", "length"), [(False, 3), (True, 7)])
def test_evaluation_has_a_length_of_its_own(start, evaluating, length):
    runner = start(SetSpec().scoring, chat=replace(CHAT, stop_tokens=frozenset()), max_tokens=3, evaluating=evaluating)
    assert len(seats_of(finish(runner))[0].loss_positions) == length


def test_the_reward_sees_that_a_prompts_thought_never_closed(start):
    (trajectory,) = seats_of(finish(start(playing("thinking"))))
    assert [reply.startswith("<think>") for reply in heard_by(trajectory)] == [True, False]


def test_accuracy_counts_episodes_and_each_seat_has_figures_of_its_own(start):
    metrics = eval_metrics({"": [finish(start(playing("solver_and_checker"), samples=2))]})
    assert (metrics["accuracy"], metrics["pass@2"], metrics["reward"]) == (0, 0, 0.5)
    assert (metrics["seat_pass@2/solver"], metrics["seat_pass@2/checker"]) == (0, 1)


def test_a_stop_string_ends_a_reply_without_truncating_it(start):
    (free,) = seats_of(finish(start(SetSpec().scoring, max_tokens=40)))
    stop = next(text for text in map(CHAT.tokenizer.decode, free.tokens[5:]) if text.isascii())
    (stopped,) = seats_of(finish(start(SetSpec().scoring, max_tokens=40, chat=replace(CHAT, stop_strings=[stop]))))
    assert stopped.tokens == free.tokens[: free.tokens.index(CHAT.tokenizer.encode(stop)[0], 2) + 1]
    assert (free.truncated, stopped.truncated) == (True, False)


def test_a_tools_result_comes_back_as_a_message_and_gets_no_loss(world, start, monkeypatch):
    call = '<tool_call>{"name":  "mul", "arguments": {"b": 3, "a": 7}}</tool_call>'
    script = iter(CHAT.tokenizer.encode(f"{call}<|end|>21<|end|>"))
    sampler = sampler_for(world, random_model(world, BYTES))
    add = Completion.add
    monkeypatch.setattr(Completion, "add", lambda completion, _, *rest: add(completion, next(script), *rest))
    problem = replace(calculator.problems("test")[0], prompt="7*3", answer="21")
    runner = start(playing("calculator"), 1, problem, replace(CHAT, template=True), sampler, max_tokens=99)
    (trajectory,) = seats_of(finish(runner))
    assert CHAT.tokenizer.decode(trajectory.tokens) == f"add mul u:7*3<|end|>a:{call}<|end|>t:21<|end|>a:21<|end|>"
    assert (
        CHAT.tokenizer.decode([trajectory.tokens[place] for place in trajectory.loss_positions])
        == f"{call}<|end|>21<|end|>"
    )
    assert (trajectory.reward, trajectory.fields) == (1, {"tool_calls": 1})


def test_decoding_goes_on_while_a_reward_waits(start, tmp_path):
    """The first problem's reward returns only when the second, which starts after it is called, has been scored."""
    scoring = scoring_by("waiting_for_the_other", folder=str(tmp_path))
    runner = start(scoring, problem=Problem("hi", "waits"))
    while not (tmp_path / "waiting").exists():
        assert not runner.step()
    runner.start(Assignment(1, Problem("ho", "frees"), 1, 1.0, seed=0, origin=SetSpec("", scoring)))
    groups = []
    while runner.busy:
        groups += runner.step()
    assert sorted(group.assignment.number for group in groups) == [0, 1]


def test_the_order_in_which_calls_finish_changes_nothing(start):
    def played(concurrency):
        group = finish(start(playing("jittery"), samples=6, concurrency=concurrency))
        return [(trajectory.tokens, trajectory.logprobs, trajectory.reward) for trajectory in seats_of(group)]

    assert played(1) == played(6) == played(3)


def test_an_episode_that_shared_a_process_with_a_crash_is_played_again(start):
    sound = finish(start(playing("crashing", doomed=None), samples=4))
    doomed = sound.trajectories[2].reward
    group = finish(start(playing("crashing", doomed=doomed), samples=4, concurrency=1, skip=True))
    assert [(t.sample, t.tokens) for t in seats_of(group)] == [
        (t.sample, t.tokens) for t in seats_of(sound) if t.sample != 2
    ]
    [failure] = group.failures
    assert failure.cause.endswith("its process exited with status 3.")


def test_one_number_rewards_every_seat(start):
    assert [(each.seat, each.reward) for each in seats_of(finish(start(playing("one_for_all"))))] == [
        ("a", 1),
        ("b", 1),
    ]


def test_a_response_that_no_function_scores_is_left_out_and_ends_no_job(start):
    group = finish(start(scoring_by("abstaining"), samples=3))
    assert [each.reward for each in seats_of(group)] == [-1, -1]
    assert "every reward function returned None" in group.failures[0].cause


def test_slime_gets_the_rendered_prompt_and_verl_the_thought_that_it_opened(start):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "U:{{ messages[0].content }}<|end|>{{ tag }}"
    chat = Chat(tokenizer, frozenset({256}))
    problem = Problem([Message("user", "hi")], template_kwargs={"tag": "<think>"})
    slime, verl = (
        seats_of(finish(start(scoring_by(name), problem=problem, chat=chat)))[0] for name in ("slime", "verl")
    )
    assert slime.texts == {"prompt": "U:hi<|end|><think>", "status": "truncated"}
    assert verl.texts["text"].startswith("<think>")
