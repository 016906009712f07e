"""Agents in real workers, on a real sampler."""

import json
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from nvfp4_rl import Problem
from nvfp4_rl.config.endpoint import Endpoint
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.envs.scoring import Scoring
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.rollout.episodes import Assignment
from nvfp4_rl.rollout.runner import EpisodeRunner
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from tests import forked
from tests.endpoint.scripted import CHAT
from tests.models import QWEN3, random_model, sampler_for
from tests.processes import ROOT, records

AGENTS = ROOT / "tests/endpoint/agents.py"
NAMES = ("branching", "in_a_process", "blocking", "at_once", "unruly")
SCORINGS = {name: Scoring(environment=f"{AGENTS}:{name}") for name in NAMES}


@pytest.fixture(scope="module")
def model(world):
    return random_model(world, QWEN3 | {"vocab_size": 257})


def runner_for(world, model, scorings, max_tokens=12, timeout=3600, **options):
    rules = Rules(max_tokens, 250)
    workers = Workers(scorings, 1, timeout, calls_per_worker=64)
    return closing(EpisodeRunner(sampler_for(world, model), CHAT, workers, rules, rules, steps=1, **options))


@pytest.fixture(scope="module")
def runner(world, model):
    with runner_for(world, model, list(SCORINGS.values())) as runner:
        yield runner


def play(runner, scoring, samples=1, problem=Problem("hi")):  # noqa: B008
    runner.start(Assignment(0, problem, samples, 1.0, seed=0, origin=SetSpec("", scoring)))
    while not (groups := runner.step()):
        pass
    assert not runner.sampler.busy
    return groups[0]


def test_each_sampled_token_is_recorded_once_with_the_trainers_log_probability(world, model, runner):
    group = play(runner, SCORINGS["branching"], samples=2)
    assert [(each.seat, each.opened) for each in group.trajectories] == [("policy", True), ("the judge", False)] * 2
    for trajectory in group.by_seat()[0]:
        payload = group.payloads[trajectory.key]
        first, left, right, retry, summary = json.loads(payload.texts["heard"])
        trained = [[each.tokens[place] for place in each.loss_positions] for each in payload.segments]
        assert trained in ([first + left, right, retry, summary], [first + right, left, retry, summary])
        assert retry != first
        assert payload.segments[1].tokens[7 : 7 + len(first)] == first
        samples = [Sample(np.array(each.tokens), np.array(each.loss_positions)) for each in payload.segments]
        scores = MicroBatchRunner(world, 1000).score(model, samples)
        for number, segment in enumerate(payload.segments):
            assert torch.equal(scores[number]["logprobs"].cpu(), torch.tensor(segment.logprobs))


def test_the_order_in_which_requests_arrive_changes_no_token(runner):
    def heard():
        group = play(runner, SCORINGS["branching"], samples=3)
        return [group.payloads[each.key].texts["heard"] for each in group.trajectories]

    assert len(set(once := heard())) == 3
    assert heard() == once


@pytest.mark.parametrize("name", ["in_a_process", "blocking"])
def test_an_agent_may_run_in_another_process_or_block_its_own(runner, name):
    for each in play(runner, SCORINGS[name], samples=2).trajectories:
        assert each.reward == (200 if name == "in_a_process" else each.loss_tokens) > 0


@pytest.mark.long
def test_the_trainers_turn_does_not_count_towards_an_agents_timeout(world, model):
    with runner_for(world, model, [SCORINGS["branching"]], timeout=6) as runner:
        play(runner, SCORINGS["branching"])  # its worker has imported all that it needs
        runner.start(Assignment(0, Problem("hi"), 1, 1.0, seed=0, origin=SetSpec("", SCORINGS["branching"])))
        runner.pause()
        time.sleep(7)
        while not (groups := runner.step()):
            pass
    assert (len(groups[0].trajectories), groups[0].failures) == (2, [])


def test_an_agents_calls_decode_at_once(runner, monkeypatch):
    """The sampler does not step until all four wait for it."""
    step, batches = runner.sampler.step, []

    def step_once_all_have_come():
        if not batches and len(runner.sampler.scheduler.waiting) < 4:
            return []
        finished = step()
        batches.append(len(runner.sampler.scheduler.running) + len(finished))
        return finished

    monkeypatch.setattr(runner.sampler, "step", step_once_all_have_come)
    assert len(play(runner, SCORINGS["at_once"]).trajectories[0].segments) == max(batches) == 4


@pytest.mark.long
@pytest.mark.parametrize("fault", ["leaves", "never ends", "sends rubbish"])
def test_an_unruly_agent_costs_no_other_episode(world, model, tmp_path, monkeypatch, fault):
    monkeypatch.setattr("nvfp4_rl.envs.workers.slot._BLOCKING_SECONDS", 3)  # so that a busy machine blocks no worker
    options = {"skip_failures": True, "endpoint": Endpoint(max_replies=200), "timeout": 5, "max_tokens": 200}
    with runner_for(world, model, list(SCORINGS.values()), **options) as runner:
        step, scheduler = runner.sampler.step, runner.sampler.scheduler

        def step_only_for_short_requests():
            """So the request that is left behind cannot finish while its agent is slow to leave."""
            return (
                step() if any(each.request.max_tokens == 1 for each in (*scheduler.waiting, *scheduler.running)) else []
            )

        runner.sampler.step = step_only_for_short_requests
        group = play(runner, SCORINGS["unruly"], samples=3, problem=Problem(fault, tmp_path))
    assert (tmp_path / "begun").read_text() == "..."  # none was played again
    assert [each.reward for each in group.trajectories if each.sample] == [1, 1]
    if fault == "leaves":
        assert (group.trajectories[0].loss_tokens, group.failures) == (1, [])
    else:
        [failure] = group.failures
        assert failure.cause.endswith("it did not return within data.timeout, 5 s.")
        assert [(each.loss_tokens, each.truncated) for each in failure.trajectories] == [(200, True)] * (
            fault == "never ends"
        )


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, ["rollout.top_p=0.9", "rollout.speculation.method=lookup"]),
        (2, []),
        (2, ["rollout.max_staleness=1", "rollout.audit=true"]),
        (1, ["rollout.max_staleness=1", "rollout.audit=true"]),
    ],
    ids=["one rank", "two ranks", "overlap", "staleness in turns"],
)
def test_a_run_trains_through_both_clients(tmp_path, ranks, settings):
    agent = [f"data.environment={AGENTS}:with_every_client", "data.chat_template=true", "data.concurrency=2"]
    sizes = ["steps=2", "rollout.max_episode_tokens=64", "data.max_prompt_tokens=32"]
    forked.finish_ranks(forked.start_ranks(ranks, tmp_path, *agent, *sizes, *settings))
    steps = records(tmp_path)
    assert (steps[0]["logprob_gap_max"], steps[0]["logprob_gap_tokens"] > 0) == (0, True)
    assert all(step["grad_norm"] > 0 and not step["logprob_gap_max"] for step in steps)
    assert "u:and?<|end|>a:" in records(tmp_path, "episodes")[-1]["response"]


@pytest.mark.long
def test_a_dry_run_plays_an_agent(tmp_path, capsys):
    from nvfp4_rl.commands.main import nemo_run

    nemo_run(["launch", str(ROOT / "examples/compacting_agent.yaml"), f"output_dir={tmp_path}/run", "--dry-run"])
    assert "play on the reply 'The answer is 1.': reward 0.0, compactions 1.0" in capsys.readouterr().err
