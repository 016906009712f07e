"""The benchmarks need a GPU. This is the part of their set-up that does not."""

import sys
import time
from unittest.mock import Mock

import pytest
import torch

from benchmarks import interfaces, staleness, study_runs
from benchmarks.acceptance import Tally
from benchmarks.host_time import host_time
from benchmarks.rounding import lost_gradients
from benchmarks.stale_run import stale_run
from benchmarks.stock_megatron import with_stock_optimizer
from benchmarks.study_runs import Case, Runs
from benchmarks.study_tables import comparison
from benchmarks.training import prefix_saving
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.episodes import Group
from nvfp4_rl.rollout.runner import EpisodeRunner
from tests.models import QWEN3, random_model, sampler_for
from tests.processes import TINY


def test_megatrons_stock_optimizer_steps_in_our_world(world):
    model = random_model(world)
    _, optimizer = with_stock_optimizer(model)
    head = model.output_layer.weight
    head.data.zero_()
    optimizer.reload_model_params()
    head.main_grad.fill_(1.0)
    optimizer.step()
    assert torch.allclose(head.float().cpu(), torch.tensor(-1e-6), rtol=0.02)  # Adam's first step is its learning rate


@pytest.mark.long
@pytest.mark.no_gpu
def test_the_shared_prompt_is_timed_with_and_without_sharing(world, monkeypatch):
    rows, forward = [], LanguageModel.forward
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(
        LanguageModel, "forward", lambda model, batch: rows.append(len(batch.tokens)) or forward(model, batch)
    )
    prefix_saving(world, QWEN3, 320, 4)
    assert rows[:4] == [319 + 8 * 4] * 4
    assert sum(rows[4:]) == 4 * 8 * 323


def test_the_studys_rollouts_are_all_equally_old_and_none_is_played_in_vain(world, monkeypatch):
    played, start = [], EpisodeRunner.start
    monkeypatch.setattr(EpisodeRunner, "start", lambda runner, each: played.append(each) or start(runner, each))
    settings = [*Case("exact W4A4", 1e-3, age=2, seed=1).arguments(prompts=4), "steps=5", "eval.every=3"]
    result = stale_run(load_recipe(TINY, settings), world)
    ages = [(step["staleness_mean"], step["staleness_max"]) for step in result["steps"]]
    assert ages == [(0, 0), (1, 1), (2, 2), (2, 2), (2, 2)]
    assert [each["step"] for each in result["evaluations"]] == [0, 3, 5]
    assert [each.number for each in played if not each.evaluating] == list(range(5 * 4))


def test_a_study_that_drops_groups_plays_the_problems_that_it_had_put_off(world, monkeypatch):
    monkeypatch.setattr(Group, "uniform", property(lambda group: group.assignment.number in (9, 10)))
    settings = [*Case("BF16", 1e-3, age=1, seed=1).arguments(prompts=4), "algorithm.drop_uniform_groups=true"]
    steps = stale_run(load_recipe(TINY, [*settings, "steps=3"]), world)["steps"]
    assert [step["dropped_groups"] for step in steps] == [0, 0, 2]


def test_a_sampler_that_sums_in_reverse_differs_from_the_trainer_by_rounding_alone(world):
    recipe = load_recipe(TINY, ["steps=1", "precision=bf16", "model.config.hidden_size=512", "rollout.samples=16"])
    [in_order], [in_reverse] = (stale_run(recipe, world, reverses_sums)["steps"] for reverses_sums in (False, True))
    assert in_order["logprob_gap_mean"] == 0 < in_reverse["logprob_gap_mean"] < 0.02


@pytest.mark.no_gpu
def test_staleness_is_timed_on_the_lengths_of_the_rollouts_and_trains_on_all_their_tokens(world):
    steps = staleness.steps_of(load_recipe(TINY, ["steps=2", "rollout.samples=2", "rollout.max_tokens=16"]), world)
    tokens = 4 + 5 + 5 + 8 + 7 + 11 + 11 + 16  # 1,541 to 8,187 tokens, divided by 512
    counts = [(step["tokens"], step["sampled_tokens"], step["uniform_share"]) for step in steps]
    assert counts == [(tokens, tokens, 0)] * 2


@pytest.mark.no_gpu
@pytest.mark.parametrize(("length", "tokens"), [(1, 16), (10**9, 16 * 6)])
def test_the_hosts_time_is_taken_on_whole_rollouts_without_the_model(world, monkeypatch, length, tokens):
    monkeypatch.setattr(LanguageModel, "forward", None)
    [row] = host_time(load_recipe(TINY, []), world, length, rollouts=2)
    assert (row["replies"], row["tokens"]) == (16, tokens)


def test_staleness_sums_up_the_steps_after_the_first():
    tokens = "tokens", "sampled_tokens", "tokens_per_pass"
    keys = "seconds", "seconds_rollout", *tokens, "staleness_mean", "logprob_gap_max"
    steps = [(90, 80, 100, 250, 1, 0, 0), (4, 3, 100, 200, 2, 1, None), (6, 3, 300, 100, 3, 2, 0.5)]
    *each, timed = staleness.rows(dict(zip(keys, step, strict=True)) for step in steps)
    assert [row["gap"] for row in each] == [0, "", 0.5]
    assert list(timed.values()) == ["2 to 3", 5, 3, 200, 150, 2.5, 40, 1.5, 0.5]


@pytest.mark.long
@pytest.mark.no_gpu
def test_the_checkpoint_that_is_timed_loads_and_exports(world, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(interfaces, "_RECIPE", TINY)
    monkeypatch.setattr(interfaces, "_TO_SAVE", [])
    whole, _, weights, _ = (row["GB"] for row in interfaces.checkpoints(world))
    assert whole > 5 * weights  # FP32 weights and two moments, beside the BF16 weights


@pytest.mark.long
@pytest.mark.no_gpu
def test_top_p_is_timed_on_narrow_and_on_wide_sets(world, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    narrow, wide = interfaces.top_p_steps(sampler_for(world, random_model(world)), batches=[2])
    assert narrow["mean set in training"] < 8 < wide["mean set in training"]


def test_rounding_costs_ppo_gradients_and_the_default_loss_none(world):
    settings = ["steps=1", "algorithm.mini_batches=4", "optimizer.lr=3e-3", "algorithm.clip_high=0.01"]
    ppo, default = (
        lost_gradients(load_recipe(TINY, [*settings, f"algorithm.loss={loss}"]), world) for loss in ("ppo", "auto")
    )
    assert ppo["% without a gradient"] > 5
    assert (default["loss"], default["% without a gradient"]) == ("cispo", 0)
    assert default["clipped_share"] > 0.05


def study_result(accuracies, rewards, norms):
    gaps = {"logprob_gap_mean": 0, "logprob_gap_max": 0}
    constant = gaps | {"clipped_share": 0, "importance_outside_share": 0, "spike": None, "staleness_mean": 4}
    return {
        "evaluations": [{"accuracy": accuracy} for accuracy in accuracies],
        "steps": [
            constant | {"reward": reward, "grad_norm": norm} for reward, norm in zip(rewards, norms, strict=True)
        ],
    }


def test_the_study_pairs_its_arms_by_seed():
    bf16 = [study_result([0.3, 0.9], [0.4, 0.8, 0.9], [1, 1, 1]), study_result([0.3, 0.5], [0.4, 0.4, 0.4], [1, 1, 1])]
    other = [study_result([0.3, 0.8], [0.3, 0.7, 0.8], [1, 2, 8]), study_result([0.3, 0.2], [0.3, 0.3, 0.3], [0, 0, 3])]
    _, row = comparison({"BF16": bf16, "other": other})
    assert row["after"] == "0.500 ± 0.300"
    assert row["after, minus BF16's"] == "-0.200 ± 0.100"
    assert row["reward, minus BF16's"] == "-0.100 ± 0.000"
    assert row["runs that collapse"] == 1
    assert row["largest norm / median"] == 4


def test_the_study_refuses_a_folder_with_the_results_of_other_settings(tmp_path, monkeypatch):
    for directory in tmp_path, tmp_path.parent:  # where it is run from is no setting
        monkeypatch.chdir(directory)
        Runs(str(TINY), ["steps=2"], tmp_path, processes=1).results([])
    with pytest.raises(SystemExit, match="holds a study with other settings"):
        Runs(str(TINY), ["steps=3"], tmp_path, processes=1).results([])


def test_a_run_that_fails_does_not_cost_the_study_its_other_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(study_runs, "python", lambda *words: sys.exit("it failed") if "seed=1" in words else "{}")
    cases = [Case("BF16", 1e-3, age=0, seed=seed) for seed in range(1, 9)]
    with pytest.raises(SystemExit, match="it failed"):
        Runs(str(TINY), [], tmp_path, processes=1).results(cases)
    assert {file.stem for file in tmp_path.glob("BF16*")} == {case.name for case in cases[1:]}


def test_an_interrupted_study_starts_no_more_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(study_runs, "python", lambda *_: time.sleep(0.5) or "{}")
    monkeypatch.setattr(study_runs, "wait", Mock(side_effect=KeyboardInterrupt))
    cases = [Case("BF16", 1e-3, age=0, seed=seed) for seed in range(1, 9)]
    with pytest.raises(KeyboardInterrupt):
        Runs(str(TINY), [], tmp_path, processes=2).results(cases)
    assert not (tmp_path / f"{cases[-1].name}.json").exists()


def test_a_draft_counts_only_if_all_before_it_were_right():
    tally = Tally(most=7, fixed=3)
    tally.observe(batch=4, count=tally.choose(), accepted=[0, 1, 3], seconds=None)
    tally.observe(batch=1, count=0, accepted=[0], seconds=None)
    assert tally.acceptance() == 4 / (1 + 2 + 3)
    assert (tally.tokens_per_pass(), tally.drafts_per_pass()) == (2, 9 / 4)
