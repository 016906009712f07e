"""A user's files and completed steps survive mistakes and failures. Real processes throughout."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.report.runs import Run
from tests import faults, forked
from tests.helpers import assert_same_bits
from tests.models import QWEN3, reference_model
from tests.processes import TINY, final_weights, records, wait_until

OVERLAP = ["rollout.max_staleness=1", "rollout.prompts=2", "rollout.samples=2", "rollout.max_tokens=2"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_steps(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/step_????????"))]


def write_problems(path, answers):
    path.write_text("".join(json.dumps({"question": f"{n}+0=", "answer": str(n)}) + "\n" for n in answers))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two steps with a KL term, from a Hugging Face folder and data files beside the run."""
    home = tmp_path_factory.mktemp("home")
    reference_model(QWEN3 | {"vocab_size": 257}).bfloat16().save_pretrained(home / "model")
    write_problems(home / "train.jsonl", range(20))
    write_problems(home / "eval.jsonl", range(20, 24))
    (home / "recipe.yaml").write_text(
        f"extends: {TINY}\nsteps: 2\nmodel: {{path: model, config: null}}\nalgorithm: {{kl: 0.1}}\n"
        "data: {path: train.jsonl, eval_path: eval.jsonl}\n"
    )
    forked.train(home / "run", recipe=home / "recipe.yaml")
    return home, shutil.copytree(home, tmp_path_factory.mktemp("pristine"), dirs_exist_ok=True)


@pytest.fixture
def home(original):
    """Always at the same path, which the stored recipe names."""
    home, pristine = original
    shutil.rmtree(home)
    return shutil.copytree(pristine, home)


def resume(home, *settings, **options):
    return forked.train(home / "run", "steps=3", *settings, recipe=home / "recipe.yaml", **options)


def assert_refused(home, message, *settings):
    before = contents(home)
    result = resume(home, *settings, check=False)
    assert (result.returncode, message in result.stdout) == (2, True), result.stdout
    assert contents(home) == before


def test_a_folder_with_other_files_is_refused_and_left_alone(tmp_path):
    (tmp_path / "pretrain_checkpoints/iter_0100000").mkdir(parents=True)
    (tmp_path / "pretrain_checkpoints/iter_0100000/weights").write_text("a month of compute")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "theirs": true}\n')
    (tmp_path / "recipe.yaml").write_text(f"# mine\nextends: {TINY}\npretrain: {{steps: 1}}\n")
    before = contents(tmp_path)
    result = forked.train(tmp_path, recipe=tmp_path / "recipe.yaml", check=False)
    assert result.returncode == 2
    assert "neither empty nor a run of nvfp4-rl: it holds metrics.jsonl, pretrain_checkpoints" in result.stdout
    assert contents(tmp_path) == before


def test_files_that_a_user_adds_to_a_run_stay(home):
    shutil.rmtree(home / "run/checkpoints")
    added = [home / "run" / name / "mine" for name in ("pretrain_checkpoints/iter_1", "a.partial", "checkpoints/best")]
    for file in added:
        file.parent.mkdir(parents=True)
        file.touch()
    resume(home, "pretrain.steps=2", "pretrain.checkpoint_every=1")
    assert all(file.exists() for file in added)
    assert not list(home.glob("run/pretrain_checkpoints/step_*"))


def test_a_run_from_its_own_recipe_file_leaves_that_as_it_is(home):
    file = home / "run/recipe.yaml"
    file.write_text(text := f"# my notes\n{file.read_text()}")
    forked.nvfp4_rl("train", file, "steps=3")
    assert file.read_text() == text
    assert Run.read(home / "run").settings["steps"] == 3
    text = (file := home / "run/recipe.resolved.yaml").read_text()
    forked.nvfp4_rl("train", file, "steps=4")
    assert file.read_text() == text


@pytest.mark.parametrize("setting", ["data.path={}/episodes.jsonl", "model.path={}/checkpoints/step_00000002/weights"])
def test_an_input_that_the_run_would_replace_is_refused(home, setting):
    assert_refused(home, "this run would replace", setting.format(home / "run"))


def test_logs_without_a_checkpoint_are_kept(home):
    run = home / "run"
    before = {name: (run / name).read_text() for name in ("metrics.jsonl", "eval.jsonl", "recipe.yaml")}
    shutil.rmtree(run / "checkpoints")
    assert "They stay in" in resume(home, "seed=2").stdout
    assert {name: (run / "superseded" / name.replace(".", ".1.")).read_text() for name in before} == before
    assert [row["step"] for row in records(run)] == [1, 2, 3]


def write_zeros(shard):
    with shard.open("r+b") as file:
        file.seek(shard.stat().st_size // 2)
        file.write(bytes(4096))


@pytest.mark.parametrize("part", ["weights", "training"])
def test_a_damaged_shard_is_not_trained_on(home, part):
    write_zeros(home / f"run/checkpoints/step_00000002/{part}/__0_0.distcp")
    assert_refused(home, f"{part}/__0_0.distcp has changed since it was written")


def test_a_damaged_shard_is_neither_exported_nor_measured_nor_started_from(home):
    weights = home / "run/checkpoints/step_00000002/weights"
    write_zeros(weights / "__0_0.distcp")
    recipe = home / "recipe.yaml"
    (home / "best").symlink_to(weights)
    shutil.copytree(weights, home / "copy")
    for arguments in (
        ["export", home / "run", home / "out", "--format=bf16"],
        ["eval", recipe, f"output_dir={home}/run"],
        ["train", recipe, f"output_dir={home}/next", f"model.path={home}/best"],
        ["train", recipe, f"output_dir={home}/next", f"model.path={home}/copy"],
    ):
        result = forked.nvfp4_rl(*arguments, check=False)
        assert (result.returncode, "/__0_0.distcp has changed" in result.stdout) == (2, True)
    assert not (home / "out").exists()


def test_a_damaged_config_in_a_checkpoint_is_named(home):
    file = home / "run/checkpoints/step_00000002/weights/config.json"
    file.write_bytes(bytes(file.stat().st_size))
    assert_refused(home, "weights/config.json cannot be read")


def test_checkpoints_may_be_a_link_to_another_disk(tmp_path):
    for name in ("run", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "scratch")
    forked.train(tmp_path / "run", "steps=1")
    assert (tmp_path / "scratch/step_00000001/state.json").exists()


def test_every_rank_hears_of_a_shard_that_one_finds_damaged(tmp_path):
    for rank in forked.start_ranks(2, tmp_path, "parallel.expert=2", "steps=1"):
        rank.finish()
    write_zeros(tmp_path / "checkpoints/step_00000001/training/__1_0.distcp")
    for rank in forked.start_ranks(2, tmp_path, "parallel.expert=2", "steps=2"):
        assert "training/__1_0.distcp has changed" in rank.finish(check=False).stdout


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "RuntimeError: the judge is down"),
        ("nan", "needs a finite number"),
        ("exit", "SystemExit: 0"),
        pytest.param("cancel", "CancelledError", marks=pytest.mark.long),
        pytest.param("interrupt", "KeyboardInterrupt", marks=pytest.mark.long),
        pytest.param("vanish", "its process exited with status 0", marks=pytest.mark.long),
        pytest.param("hang", "did not return within data.timeout, 5 s", marks=pytest.mark.long),
    ],
)
def test_a_reward_that_fails_in_step_3_saves_step_2_and_fails_the_job(tmp_path, fault, message):
    settings = faults.failing_in_step_3(tmp_path / "run", fault)
    if fault == "hang":
        settings.append("data.timeout=5")
    result = forked.train(tmp_path / "run", "steps=6", *settings, check=False)
    assert (result.returncode, message in result.stdout) == (2, True), result.stdout
    assert saved_steps(tmp_path / "run") == [2]


def test_gradients_that_stay_infinite_save_the_weights_and_remove_no_checkpoint(tmp_path):
    settings = [*faults.failing_in_step_3(tmp_path / "run", "huge"), "checkpoint.every=3", "checkpoint.keep=1"]
    settings.append("algorithm.normalize=false")
    result = forked.train(tmp_path / "run", "steps=6", *settings, check=False)
    assert (result.returncode, "3 times in a row" in result.stdout) == (2, True)
    assert saved_steps(tmp_path / "run") == [3, 4]


def test_a_sampler_that_runs_out_of_memory_costs_no_step(tmp_path):
    result = forked.train(tmp_path, before=faults.run_out_of_memory_in_rollout_3, check=False)
    assert (result.returncode, "the GPU's memory ran out" in result.stdout) == (2, True)
    assert saved_steps(tmp_path) == [2]


def test_only_a_mistake_that_would_recur_is_marked_for_the_batch_script(tmp_path):
    mark = f"--mistake-file={tmp_path}/final"
    passing = forked.train(tmp_path / "run", "steps=1", mark, before=faults.fail_to_write, check=False)
    assert (passing.returncode, "Stale file handle" in passing.stdout) == (1, True)
    assert not (tmp_path / "final").exists()
    assert forked.train(tmp_path / "run", "rollout.samples=1", mark, check=False).returncode == 2
    assert (tmp_path / "final").exists()


@pytest.mark.long
def test_the_step_that_a_failure_saves_is_the_one_that_an_unbroken_run_has(tmp_path):
    settings = [*faults.failing_in_step_3(tmp_path / "run", "raise", rank=1), "parallel.expert=2"]
    ranks = forked.start_ranks(2, tmp_path / "run", *settings)
    assert [rank.finish(check=False).returncode for rank in ranks] == [2, 2]
    for rank in forked.start_ranks(2, tmp_path / "unbroken", "parallel.expert=2", "steps=2"):
        rank.finish()
    expected = final_weights(tmp_path / "unbroken")
    for name, tensor in final_weights(tmp_path / "run").items():
        assert_same_bits(tensor, expected[name])


def test_a_reward_that_fails_on_a_sampler_rank_saves_and_fails_the_job(tmp_path):
    settings = faults.failing_in_step_3(tmp_path / "run", "exit")
    trainer, sampler = forked.start_ranks(2, tmp_path / "run", *OVERLAP, "steps=50", *settings)
    result = trainer.finish(check=False)
    assert (result.returncode, "SystemExit: 0" in result.stdout) == (2, True)
    assert saved_steps(tmp_path / "run") == [records(tmp_path / "run")[-1]["step"]]
    assert "Traceback" not in sampler.finish(check=False).stdout


def test_the_recipes_variables_reach_a_reward_as_it_is_imported(tmp_path):
    (tmp_path / "mine.py").write_text("import os\nVALUE = float(os.environ['PAY'])\nf = lambda *_: VALUE")
    variables = [f"launch.env.PYTHONPATH={tmp_path}", "launch.env.PAY=0.25"]
    forked.train(tmp_path / "run", "steps=1", "data.reward=mine:f", *variables)
    assert records(tmp_path / "run")[0]["reward"] == 0.25


def test_a_reward_file_that_exits_on_import_is_a_failure(tmp_path):
    (tmp_path / "reward.py").write_text("import sys\nsys.exit(0)")
    result = forked.train(tmp_path / "run", f"data.reward={tmp_path}/reward.py:f", check=False)
    assert (result.returncode, "SystemExit" in result.stdout) == (2, True)


@pytest.mark.parametrize("freeze", [faults.freeze_in_a_transfer, faults.freeze_in_a_rollout])
@pytest.mark.long
def test_a_frozen_sampler_makes_the_trainer_save_and_fail(tmp_path, freeze):
    trainer, sampler = forked.start_ranks(2, tmp_path, *OVERLAP, "steps=50", before=freeze)
    try:
        result = trainer.finish(check=False)
    finally:
        sampler.process.kill()
    assert (result.returncode, "sampler 1 has been silent" in result.stdout) == (1, True), result.stdout
    assert saved_steps(tmp_path) == [records(tmp_path)[-1]["step"]]


@pytest.mark.long
def test_a_trainer_that_waits_for_a_frozen_sampler_obeys_sigterm(tmp_path):
    trainer, sampler = forked.start_ranks(2, tmp_path, *OVERLAP, "steps=50", before=faults.freeze_for_ever)
    try:
        wait_until(lambda: faults.is_frozen(sampler.process.pid))
        trainer.process.terminate()
        assert trainer.finish(check=False).returncode == 130
    finally:
        sampler.process.kill()
    assert saved_steps(tmp_path) == [records(tmp_path)[-1]["step"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts_per_tok": 1}, "was saved: num_experts_per_tok from 2 to 1"),
        ({"rope_parameters": {"rope_theta": 500.0}}, "rope_theta from 10000.0 to 500.0"),
    ],
)
def test_a_changed_config_is_refused(home, change, message):
    file = home / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert_refused(home, message)


def test_a_changed_expert_of_the_kl_reference_is_refused(home):
    tensors = load_file(file := home / "model/model.safetensors")
    tensors[max(name for name in tensors if ".experts." in name)].view(-1)[-1] += 1
    save_file(tensors, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)
    assert_refused(home, "the KL reference, have changed")


def test_changed_training_data_is_refused(home):
    write_problems(home / "train.jsonl", range(19))
    assert_refused(home, "data.path: its content has changed", "optimizer.lr=0.5")


@pytest.mark.long
def test_a_changed_tokenizer_is_refused(home, tmp_path):
    tokenizer = shutil.copytree(home / "run/checkpoints/step_00000002/weights", tmp_path / "tokenizer")
    settings = [f"model.tokenizer={tokenizer}", "steps=1"]
    forked.train(tmp_path / "run", *settings)
    stored = json.loads((file := tokenizer / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    file.write_text(json.dumps(stored))
    result = forked.train(tmp_path / "run", settings[0], "steps=2", check=False)
    assert (result.returncode, "model.tokenizer: its content has changed" in result.stdout) == (2, True)


@pytest.mark.long
def test_changed_evaluation_data_is_announced(home):
    assert "have changed" not in resume(home).stdout
    write_problems(home / "eval.jsonl", range(30, 34))
    output = forked.train(home / "run", "steps=4", recipe=home / "recipe.yaml").stdout
    assert "The held-out problems have changed: evaluations after step 3" in output


def test_a_refused_key_changes_nothing(home):
    assert_refused(home, "seed: changed from 1 to 2", "seed=2")


@pytest.mark.parametrize("place", ["working folder", "link", "after a killed export"])
def test_export_to_an_empty_folder_by_any_name(home, place):
    (target := home / "empty").mkdir()
    (home / "link").symlink_to(target)
    if place == "after a killed export":
        (target / ".export.partial").mkdir()
        (target / ".export.partial/model-00002.safetensors").touch()
    name = {"working folder": ".", "link": home / "link"}.get(place, target)
    forked.nvfp4_rl("export", home / "run", name, "--format=bf16", cwd=target)
    assert (home / "link").is_symlink()
    assert [path.name for path in target.glob("*.safetensors")] == ["model-00001.safetensors"]
    assert (target / "config.json").exists()
    assert not (target / ".export.partial").exists()


def test_a_second_job_is_told_the_host_and_process_of_the_first(tmp_path):
    first = forked.Command("train", TINY, f"output_dir={tmp_path}", "steps=100000")
    try:
        wait_until(lambda: "rl [" in first.output)
        result = forked.train(tmp_path, check=False)
    finally:
        os.kill(first.process.pid, signal.SIGTERM)
    assert f"another job is using {tmp_path}: process {first.process.pid} on {socket.gethostname()}" in result.stdout
    assert first.finish(check=False).returncode == 130


def test_a_gap_under_exact_is_a_loud_warning(tmp_path):
    assert "NOT EXACT" not in forked.train(tmp_path / "sound", "steps=1").stdout
    output = forked.train(tmp_path / "faulty", "steps=2", before=faults.miscompute_in_the_sampler).stdout
    assert output.count("WARNING: NOT EXACT") == 2


def test_the_recorded_recipe_reads_back_unchanged(home):
    stored = json.loads(Path(home, "run/checkpoints/step_00000002/state.json").read_text())["recipe"]
    assert load_recipe(home / "run/recipe.yaml").model_dump(mode="json") == stored
