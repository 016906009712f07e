"""Each framework's rewards get what that framework would pass."""

import asyncio
import inspect
import sys
from dataclasses import dataclass
from enum import Enum
from textwrap import dedent
from types import SimpleNamespace

import pytest

from nvfp4_rl import Message, Problem
from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.scoring import Scoring, load_scoring
from nvfp4_rl.errors import UserError

ROW = {"data_source": "apps", "reward_model": {"ground_truth": 7}, "extra_info": {"index": 3}, "label": "007"}
PROBLEM = Problem((Message("user", "Q"),), "7", ROW)
RESPONSES = [Response("a<pad>", "a", [1, 0]), Response("bb", "bb", [2, 2])]


@pytest.fixture
def score(tmp_path):
    def score(source, weights=None, problem=PROBLEM, **kwargs):
        (tmp_path / "mine.py").write_text(dedent(source))
        rewards = tuple((f"{tmp_path}/mine.py:{name}", weight) for name, weight in (weights or {"f": 1}).items())
        steps = load_scoring(Scoring(rewards, kwargs=kwargs)).score(problem, RESPONSES, RewardContext("set", 4, 9))
        return [(result.rewards["policy"], result.fields) for result in finish(steps)]

    return score


def finish(steps, value=None):
    try:
        returned = steps.send(value)
    except StopIteration as end:
        return end.value
    return finish(steps, asyncio.run(returned) if inspect.isawaitable(returned) else returned)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verl(score, kind):
    source = f"""
    import numpy
    {kind} f(extra_info, ground_truth, data_source, solution_str, bonus=0):
        assert (data_source, ground_truth, extra_info.pop("index"), extra_info["num_turns"]) == ("apps", 7, 3, 2)
        return {{"score": len(solution_str) + bonus, "acc": numpy.bool_(True), "pred": solution_str, "none": None}}
    """
    assert score(source, bonus=10) == [(11, {"acc": 1, "pred": "a"}), (12, {"acc": 1, "pred": "bb"})]
    assert ROW["extra_info"] == {"index": 3}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_trl(score, kind):
    source = f"""
    {kind} f(prompts, completions, completion_ids, label, trainer_state, log_metric, log_extra, **kwargs):
        assert prompts == [[{{"role": "user", "content": "Q"}}]] * 2
        assert completions == [[{{"role": "assistant", "content": text}}] for text in ("a", "bb")]
        assert (completion_ids, label, kwargs["data_source"]) == ([[1, 0], [2, 2]], ["007"] * 2, ["apps"] * 2)
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("note", ["x", "y"])
        return [0.5, 1]
    """
    assert score(source) == [(0.5, {"progress": 4 / 9, "note": "x"}), (1, {"progress": 4 / 9, "note": "y"})]


def test_trl_gets_texts_for_a_text_prompt_and_its_functions_are_weighted_and_may_abstain(score):
    source = """
    def length(completions, **kwargs): return [len(text) for text in completions]
    def picky(completions, **kwargs): return [None, 1.0]
    """
    scores = score(source, {"length": 0.5, "picky": 10}, Problem("Q"))
    assert scores == [(0.5, {"length": 1}), (11, {"length": 2, "picky": 1})]


def test_each_function_of_a_list_gets_its_own_keywords_and_its_own_name(score):
    source = """
    def times(factor): return lambda response, answer: factor
    two, three = times(2), times(3)
    def judge(completions, url): return [len(url)] * 2
    """
    assert score(source, {"two": 1, "three": 1, "judge": 1}, url="u")[0] == (6, {"two": 2, "three": 3, "judge": 1})
    with pytest.raises(UserError, match="environment_kwargs has 'uri', which is no parameter"):
        score(source, {"two": 1, "three": 1}, uri="u")


def test_verls_batched_form(score):
    verl = """
    def f(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, ground_truths, extra_infos[1]["index"]) == (["apps"] * 2, [7] * 2, 3)
        return [{"score": len(text), "acc": True} for text in solution_strs]
    """
    assert score(verl) == [(1, {"acc": 1}), (2, {"acc": 1})]


def test_slimes_batched_form(score):
    assert score("async def f(args, samples): return [len(each.response) for each in samples]") == [(6, {}), (2, {})]


def test_a_slime_reward_that_insists_on_slimes_class_gets_one(score, monkeypatch):
    @dataclass
    class Sample:
        Status = Enum("Status", "COMPLETED TRUNCATED")
        prompt: str
        tokens: list
        response: str
        response_length: int
        label: str
        metadata: dict
        status: Status

    monkeypatch.setitem(sys.modules, "slime.utils.types", SimpleNamespace(Sample=Sample))
    source = """
    import sys
    def f(args, sample):
        Sample = sys.modules["slime.utils.types"].Sample
        return isinstance(sample, Sample) and sample.status == Sample.Status.COMPLETED
    """
    assert score(source) == [(1, {}), (1, {})]


def test_slime(score):
    source = "async def f(args, sample): return (sample.label == '007') * sample.response_length * args.factor"
    assert score(source, factor=3) == [(6, {}), (6, {})]


@pytest.mark.parametrize(
    ("source", "rewards"),
    [
        ("def f(response, answer): return len(response + answer)", [7, 3]),
        ("def f(solution_str, ground_truth): return len(solution_str + ground_truth)", [7, 3]),
        ("def f(response, answer, row): return row['extra_info']['index']", [3, 3]),
        ("def f(response, answer, row=5): return row", [5, 5]),
    ],
)
def test_our_own(score, source, rewards):
    assert [reward for reward, _ in score(source)] == rewards


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(response): pass", r"data\.reward: it is called with \(response, answer\): too many"),
        ("def f(data_source, solution_str, truth): pass", "verl's .* missing a required argument: 'truth'"),
        ("def f(response, answer): return -1.7e308", "needs a finite number"),
        ("def f(completions): return [1]", "a reward for each of 2 completions"),
        ("def f(completions): return 1", "a reward for each of 2 completions"),
        ("def f(response, answer): return {'reward': 1}", "a dict with one under 'score'"),
        ("def f(response, answer): return '1'", "needs a finite number"),
        ("def g(response, answer): pass", "has no function 'f'"),
    ],
)
def test_what_does_not_fit_is_explained(score, source, cause):
    with pytest.raises(UserError, match=cause):
        score(source)
