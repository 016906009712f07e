"""Stopping and going on, with real processes."""

import json
import resource
import shutil
from functools import partial

import pytest

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.resuming import resumable
from tests import forked
from tests.helpers import assert_near, assert_same_bits
from tests.processes import (
    ENVIRONMENT,
    TINY,
    final_weights,
    python_command,
    records,
    run,
    stored_tensors,
    train,
    without_times,
)

EVERYTHING = [
    *("algorithm.name=ppo", "algorithm.kl=0.1", "algorithm.mini_batches=2", "algorithm.drop_uniform_groups=true"),
    *("pretrain.steps=2", "checkpoint.every=1", "eval.every=2"),
]


def assert_same_run(folder, unbroken):
    for name in ("metrics", "eval", "episodes", "pretrain"):
        assert without_times(records(folder, name)) == without_times(records(unbroken, name))
    expected = final_weights(unbroken)
    for name, tensor in final_weights(folder).items():
        assert_same_bits(tensor, expected[name])


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    forked.train(folder := tmp_path_factory.mktemp("halfway"), *EVERYTHING, "steps=2")
    return folder


@pytest.fixture
def copy(halfway, tmp_path):
    return shutil.copytree(halfway, tmp_path / "copy")


def test_two_steps_and_two_more_equal_four(copy, tmp_path):
    with (copy / "metrics.jsonl").open("a") as log:  # what a crash during a later step leaves
        log.write('{"step": 3, "reward": -1}\n{"step": 4, "rew')
    (copy / "checkpoints/step_00000003.partial").mkdir()
    forked.train(copy, *EVERYTHING)
    forked.train(unbroken := tmp_path / "unbroken", *EVERYTHING)
    assert_same_run(copy, unbroken)
    assert records(copy)[2]["kl"] > 0
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["step_00000003", "step_00000004"]


@pytest.mark.long
def test_a_run_that_is_killed_at_any_of_ten_moments_ends_the_same(tmp_path):
    settings = [TINY, *EVERYTHING, "steps=3", "pretrain.checkpoint_every=1", "checkpoint.keep=1"]
    command = python_command("-m", "tests.jobs.kill_worker", tmp_path, *settings)
    output = run(command, env=ENVIRONMENT | {"OMP_NUM_THREADS": "1"}).stdout
    moments = [line for line in output.splitlines() if line.startswith("Killed at")]
    assert len(moments) == 10
    assert sum(".partial" in moment for moment in moments) >= 3
    for number in range(10):
        assert_same_run(tmp_path / str(number), tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("seed=2", "seed: changed from 1 to 2"),
        ("precision.experts=bf16", "precision.experts: changed from 'nvfp4' to 'bf16'"),
        ("steps=2 optimizer.lr=0", "holds a finished run"),
        ("megatron.bucket_size=1000", "checkpoint.reset_optimizer=true"),
        ("self_check=true", "a self-check cannot resume"),
        ("parallel.expert=2 launch.processes=2", "checkpoint.reset_optimizer=true"),
    ],
)
def test_settings_that_make_the_saved_state_wrong_are_refused(halfway, settings, message):
    with pytest.raises(UserError, match=message):
        resumable(load_recipe(TINY, [f"output_dir={halfway}", *EVERYTHING, *settings.split()]))


def test_weights_go_on_under_another_layout_when_asked(copy):
    ranks = forked.start_ranks(2, copy, *EVERYTHING, "parallel.pipeline=2", "checkpoint.reset_optimizer=true")
    output = forked.finish_ranks(ranks)[0].stdout
    assert "Adam's moments start afresh" in output
    assert [(row["step"], row["logprob_gap_max"]) for row in records(copy)] == [(1, 0), (2, 0), (3, 0), (4, 0)]


@pytest.mark.long
def test_a_run_that_trains_only_experts_on_two_ranks_resumes(tmp_path):
    settings = ["parallel.expert=2", "model.freeze=['*norm', '*self_attn', '*mlp.gate', '*embed_tokens', lm_head]"]
    for folder, steps in [("resumed", 1), ("resumed", 2), ("unbroken", 2)]:
        forked.finish_ranks(forked.start_ranks(2, tmp_path / folder, *settings, f"steps={steps}"))
    expected = final_weights(tmp_path / "unbroken")
    for name, tensor in final_weights(tmp_path / "resumed").items():
        assert_same_bits(tensor, expected[name])


def test_changed_settings_of_adam_take_effect_after_a_resume(copy):
    before = final_weights(copy)
    output = forked.train(copy, *EVERYTHING, "steps=3", "optimizer.weight_decay=500").stdout
    assert "optimizer.weight_decay changes from 0.1 to 500.0" in output
    name = "output_layer.weight"
    assert_near(final_weights(copy)[name], before[name] / 4, 0.2)  # two updates, each by 1 - 500 * lr


def test_a_truncated_shard_is_named_and_the_checkpoint_before_it_is_usable(copy):
    recipe, newest = (load_recipe(TINY, [f"output_dir={copy}", *EVERYTHING]), copy / "checkpoints/step_00000002")
    shard = next(newest.glob("training/*.distcp"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(UserError, match=rf"training/{shard.name} has 100 of its"):
        resumable(recipe)
    shutil.rmtree(newest)
    assert resumable(recipe).step == 1


def test_a_failed_write_is_explained_and_loses_nothing(copy):
    no_room_for_a_shard = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    result = forked.train(copy, *EVERYTHING, before=no_room_for_a_shard, check=False)
    assert result.returncode == 2
    assert "could not write" in result.stdout
    assert resumable(load_recipe(TINY, [f"output_dir={copy}", *EVERYTHING])).step == 2
    assert not list(copy.glob("checkpoints/*.partial"))


@pytest.mark.gpu
def test_an_offloaded_optimizer_resumes_and_learns_as_one_on_the_gpu_does(tmp_path):
    offloaded = [tmp_path / "offloaded", "launch.device=cuda", "optimizer.offload=true", "algorithm.name=ppo"]
    train(*offloaded, "steps=1")
    train(*offloaded, "steps=2")
    train(tmp_path / "plain", "launch.device=cuda", "algorithm.name=ppo", "steps=2", "checkpoint.every=1")
    start = stored_tensors(tmp_path / "plain/checkpoints/step_00000001/weights")
    actual, expected = (final_weights(tmp_path / name) for name in ("offloaded", "plain"))
    name = "decoder.layers.self_attention.linear_proj.weight"
    assert_near(actual[name].float() - start[name], expected[name].float() - start[name], 0.1)
    assert [row["logprob_gap_max"] for row in records(tmp_path / "offloaded")] == [0, 0]


def test_a_newer_format_is_refused(copy):
    file = copy / "checkpoints/step_00000002/state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        resumable(load_recipe(TINY, [f"output_dir={copy}", *EVERYTHING]))


def test_eval_reads_the_newest_weights(halfway):
    output = forked.nvfp4_rl("eval", TINY, f"output_dir={halfway}").stdout
    result = json.loads(output.splitlines()[-1])
    assert result["weights"].endswith("step_00000002/weights")
    assert result["accuracy"] == records(halfway, "eval")[-1]["accuracy"]
