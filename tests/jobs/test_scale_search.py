"""Whole jobs with a scale search: a run measures its profiles once, and all that follows has the same bytes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nvfp4_rl.checkpoint.input_profiles import PROFILES
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.jobs.memory import estimate_disk, estimate_memory
from nvfp4_rl.jobs.planning import model_spec
from nvfp4_rl.quant import formats
from nvfp4_rl.quant.nvfp4 import NVFP4Scheme
from tests import forked
from tests.checkpoint.test_export import tensors_in
from tests.helpers import assert_near, assert_same_bits
from tests.processes import ROOT, TINY, final_weights, records, train, without_times

SEARCH = ["precision.scale_search=all", "logging.quantization_kl_every=2", "rollout.audit=true"]
SAVED = ["eval.temperature=1", "eval.save_responses=true", "eval.max_tokens=40"]
MEASURED = "Measured the experts' inputs"
WEIGHTS = "checkpoints/step_00000002/weights"
GATE_UP = "decoder.layers.0.mlp.experts.linear_fc1.weight"


def profiles_of(run):
    return load_file(max((run / "checkpoints").iterdir()) / "weights" / PROFILES)


def evaluated(*settings):
    output = forked.nvfp4_rl("eval", TINY, *SEARCH, *SAVED, *settings).stdout
    assert MEASURED not in output
    return Path(json.loads(output.splitlines()[-1])["responses"]).read_text()


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halfway")
    assert MEASURED in forked.train(folder, *SEARCH, *SAVED, "steps=2").stdout
    return folder


@pytest.mark.long
def test_a_resumed_run_keeps_its_profiles_and_ends_as_an_unbroken_one(halfway, tmp_path):
    copy, unbroken = shutil.copytree(halfway, tmp_path / "copy"), tmp_path / "unbroken"
    assert MEASURED not in forked.train(copy, *SEARCH, *SAVED).stdout
    forked.train(unbroken, *SEARCH, *SAVED)
    assert without_times(records(copy)) == without_times(records(unbroken))
    assert [row["logprob_gap_max"] for row in records(copy)] == [0] * 4
    assert [row.get("quantization_kl", 0) > 0 for row in records(copy)] == [True, False, True, False]
    assert_same_bits(profiles_of(copy)[GATE_UP], profiles_of(halfway)[GATE_UP])


def test_the_export_has_the_searched_bytes_and_the_runs_responses(halfway, tmp_path):
    output = forked.nvfp4_rl("export", halfway, tmp_path / "export", "--format", "modelopt").stdout
    assert "no engine searches the activations' scales" in output
    weight = final_weights(halfway)["decoder.layers.mlp.experts.experts.linear_fc1.weight"][0, 2]
    tensors = tensors_in(tmp_path / "export")
    codes = torch.cat([tensors[f"model.layers.0.mlp.experts.2.{half}_proj.weight"] for half in ("gate", "up")])
    search = (weight, formats.amax_of_runs(weight, 1), NVFP4Scheme("mse", 256, search=True))
    assert_same_bits(codes, formats.encode(*search, profiles_of(halfway)[GATE_UP][[2]]).codes)
    assert not torch.equal(codes, formats.encode(*search).codes)

    at_the_end = max((halfway / "responses").iterdir()).read_text()
    assert evaluated(f"output_dir={shutil.copytree(halfway, tmp_path / 'copy')}") == at_the_end


@pytest.mark.long
@pytest.mark.parametrize("way", ["export", "copy"])
def test_the_policy_travels_with_its_weights(halfway, tmp_path, way):
    model = tmp_path / "model"
    if way == "export":
        forked.nvfp4_rl("export", halfway, model, "--format", "bf16")
    else:
        shutil.copytree(halfway / WEIGHTS, model)
    at_the_end = max((halfway / "responses").iterdir()).read_text()
    # A recipe's pretraining stage does not apply to a model that is only evaluated.
    assert evaluated(f"model.path={model}", f"output_dir={tmp_path}/check", "pretrain.steps=2") == at_the_end
    assert MEASURED not in forked.train(tmp_path / "next", *SEARCH, *SAVED, f"model.path={model}", "steps=1").stdout
    assert min((tmp_path / "next/responses").iterdir()).read_text() == at_the_end
    assert_same_bits(profiles_of(tmp_path / "next")[GATE_UP], profiles_of(halfway)[GATE_UP])


def test_the_measurement_calls_no_reward(tmp_path):
    """One may be slow, cost money, or leave episodes unscored."""
    calls = tmp_path / "calls"
    (tmp_path / "judge.py").write_text(
        "def judge(response, answer):\n"
        f"    with open({str(calls)!r}, 'a') as calls:\n"
        "        calls.write('.')\n"
        "    return len(response) % 2\n"
    )
    forked.train(tmp_path / "run", *SEARCH, f"data.reward={tmp_path}/judge.py:judge", "steps=1")
    assert len(calls.read_text()) == 4 + 4 * 4 + 4  # an evaluation, the step and an evaluation


@pytest.mark.parametrize(
    ("settings", "is_same"), [("eval.max_tokens=1 eval.top_k=1", True), ("rollout.top_k=2 eval.max_tokens=40", False)]
)
def test_the_measurement_samples_as_training_does(halfway, tmp_path, settings, is_same):
    forked.train(tmp_path, *SEARCH, *settings.split(), "steps=1")
    assert torch.equal(profiles_of(tmp_path)[GATE_UP], profiles_of(halfway)[GATE_UP]) == is_same


def test_pretraining_leaves_the_profiles_of_its_start_behind(halfway, tmp_path):
    settings = [f"model.path={halfway / WEIGHTS}", "pretrain.steps=1", "steps=1"]
    assert MEASURED in forked.train(tmp_path, *SEARCH, *settings).stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "pretrain.steps=1"),
        (1, "sft.steps=1 pretrain.steps=1 lora.rank=4"),
        (2, "sft.steps=1 parallel.expert=2 data.path=null"),
        (2, "sft.steps=1 parallel.pipeline=2 sft.precision=nvfp4_rl"),
    ],
)
def test_a_run_without_rl_exports_the_searched_policy_that_it_evaluates(tmp_path, ranks, settings):
    run, export = tmp_path / "run", tmp_path / "export"
    settings = ["steps=0", "sft.data=generated:addition", "sft.batch_size=4", "sft.steps=0", *settings.split()]
    settings = list({setting.partition("=")[0]: setting for setting in settings}.values())
    output = forked.finish_ranks(forked.start_ranks(ranks, run, *SEARCH, *SAVED, *settings))[0].stdout
    assert output.count(MEASURED) == 1
    forked.nvfp4_rl("export", run, export, "--format", "modelopt")
    own = evaluated(f"output_dir={run}", *(each for each in settings if each.startswith(("sft", "pretrain", "lora"))))
    assert evaluated(f"model.path={export}", f"output_dir={tmp_path}/check") == own


@pytest.mark.long
def test_the_weights_from_before_rl_are_not_exported_without_profiles(tmp_path):
    forked.train(tmp_path / "run", *SEARCH, "pretrain.steps=1", "steps=1")
    result = forked.nvfp4_rl(
        "export", tmp_path / "run/pretrained", tmp_path / "out", "--format", "modelopt", check=False
    )
    assert "was saved before the run measured them. Export a later checkpoint" in result.stdout


def test_another_models_profiles_are_refused(halfway, tmp_path):
    model = shutil.copytree(halfway / WEIGHTS, tmp_path / "model", ignore=shutil.ignore_patterns("*checksums*"))
    save_file({GATE_UP: profiles_of(halfway)[GATE_UP][:1]}, model / PROFILES)
    assert "are another model's" in forked.train(tmp_path / "run", *SEARCH, f"model.path={model}", check=False).stdout


def test_the_export_of_a_run_of_version_2_gets_its_profiles(tmp_path):
    run = shutil.copytree(ROOT / "tests/released/v2/run", tmp_path / "run")
    forked.nvfp4_rl("export", run, tmp_path / "bf16", "--format", "bf16")
    stored = load_file(run / "checkpoints/step_00000002/input_profiles.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "bf16" / PROFILES), stored, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["parallel.expert=2", "parallel.pipeline=2"])
@pytest.mark.long
def test_another_layout_measures_the_same(halfway, tmp_path, layout):
    forked.finish_ranks(forked.start_ranks(2, tmp_path, *SEARCH, *SAVED, layout, "steps=1"))
    for name, profiles in profiles_of(halfway).items():
        assert_same_bits(profiles_of(tmp_path)[name], profiles)
    (row,) = records(tmp_path)
    assert row["logprob_gap_max"] == 0
    assert_near(torch.tensor(row["quantization_kl"]), torch.tensor(records(halfway)[0]["quantization_kl"]), 1e-4)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, ["lora.rank=8", "algorithm.kl=0.1"]), (1, ["algorithm.kl=0.1"]), (2, ["rollout.max_staleness=1"])],
    ids=["adapter", "reference", "overlap"],
)
@pytest.mark.long
def test_frozen_weights_are_searched_in_every_copy(tmp_path, device, ranks, settings):
    """The samplers get them twice, since they sample the text of the measurement first."""
    settings = [*SEARCH, *settings, "model.freeze=[{layers: 0}]", "steps=1", f"launch.device={device.type}"]
    if device.type == "cuda":
        train(tmp_path, *settings, ranks=ranks, device="cuda")
    else:
        forked.finish_ranks(forked.start_ranks(ranks, tmp_path, *settings))
    (row,) = records(tmp_path)
    assert (row["logprob_gap_max"], row.get("kl", 0)) == (0, 0)


def test_damaged_profiles_are_named(halfway, tmp_path):
    copy = shutil.copytree(halfway, tmp_path / "copy")
    file = copy / WEIGHTS / PROFILES
    file.write_bytes(file.read_bytes()[:-1] + b"\x00")
    result = forked.nvfp4_rl("export", copy, tmp_path / "export", "--format", "modelopt", check=False)
    assert result.returncode
    assert PROFILES in result.stdout
    assert "Traceback" not in result.stdout


def test_a_copy_of_the_weights_verifies_its_profiles(halfway, tmp_path):
    model = shutil.copytree(halfway / WEIGHTS, tmp_path / "model")
    (model / PROFILES).write_bytes((model / PROFILES).read_bytes()[:-64] + bytes(64))
    result = forked.train(tmp_path / "run", *SEARCH, f"model.path={model}", check=False)
    assert f"{PROFILES} has changed" in result.stdout


def test_the_plan_counts_the_profiles(halfway):
    recipes = [load_recipe(TINY, settings) for settings in (SEARCH, [])]
    spec = model_spec(recipes[0])
    memory, memory_without = (estimate_memory(recipe, spec) for recipe in recipes)
    disk, disk_without = (estimate_disk(recipe, spec) for recipe in recipes)
    stored = sum(profile.nbytes for profile in profiles_of(halfway).values())
    assert memory.trainer["weights"] - memory_without.trainer["weights"] == pytest.approx(stored)
    assert memory.host - memory_without.host == stored
    assert disk.checkpoint - disk_without.checkpoint == stored


def test_an_export_without_the_profiles_is_refused(halfway, tmp_path):
    copy = shutil.copytree(halfway, tmp_path / "copy")
    state = copy / "checkpoints/step_00000002/state.json"
    state.write_text(state.read_text().replace(PROFILES, "other"))
    (copy / WEIGHTS / PROFILES).rename(copy / WEIGHTS / "other")
    result = forked.nvfp4_rl("export", copy, tmp_path / "export", "--format", "modelopt", check=False)
    assert result.returncode
    assert f"lacks the scale search's profile of {GATE_UP}" in result.stdout
