"""What users stored with a release opens in this one. README.md says how each release's files were made."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.config import migrations
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.yaml_text import flatten
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.planning import recipe_of, with_earlier_runs
from nvfp4_rl.jobs.resuming import resumable
from tests import forked
from tests.processes import final_weights, records


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def run(release, tmp_path):
    return shutil.copytree(release / "run", tmp_path / "run")


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


def edit_state(folder, edit):
    state = json.loads((folder / "state.json").read_text())
    edit(state)
    (folder / "state.json").write_text(json.dumps(state))


@pytest.mark.parametrize("recipe", ["run.yaml", "run/recipe.yaml"])
def test_a_run_takes_the_step_that_its_release_took(release, run, expected, recipe):
    forked.train(run, "steps=3", recipe=release / recipe)
    assert records(run)[:2] == records(release / "run")
    step = records(run)[2]
    assert {name: step[name] for name in expected["step 3"]} == pytest.approx(expected["step 3"], rel=1e-3)
    assert step["logprob_gap_max"] == 0
    # An optimizer that started afresh would move every weight by the whole learning rate, 0.01.
    then = expected.get("weights after step 3") or {
        "decoder.layers.self_attention.linear_proj.weight": expected["first output projection after step 3"]
    }
    for name, values in then.items():
        assert final_weights(run)[name].flatten()[: len(values)].tolist() == pytest.approx(values, abs=0.002)


def test_a_run_exports_the_bytes_that_its_release_did(run, expected, tmp_path):
    for layout, then in expected["sha256 of each export's tensors"].items():
        out = tmp_path / layout
        forked.nvfp4_rl("export", run, out, "--format", layout)
        files = [*out.glob("model*.safetensors"), *out.glob("adapter_model.safetensors")]
        tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
        digest = hashlib.sha256()
        for name in sorted(tensors):
            digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).numpy().tobytes())
        assert digest.hexdigest() == then, layout


def test_a_run_is_reported(run, tmp_path):
    assert nvfp4_rl(["report", str(run), "-o", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "2 of 2" in page
    assert f"{sum(row['reward'] for row in records(run)) / 2:.3f}" in page


def test_every_key_keeps_its_value(release):
    written = yaml.safe_load((release / "every_key.yaml").read_text())
    migrations.move_keys(migrations.Document(written))
    loaded = flatten(load_recipe(release / "every_key.yaml").model_dump(mode="json"))
    assert flatten(written).items() <= loaded.items()


def test_version_1_still_guards_its_kl_reference(tmp_path):
    release = Path(__file__).with_name("v1")
    run = shutil.copytree(release / "run", tmp_path / "run")
    edit_state(run / "checkpoints/step_00000002", lambda state: state["inputs"].update({"model.path": "another"}))
    result = forked.train(run, "steps=3", recipe=release / "run.yaml", check=False)
    assert (result.returncode, "the KL reference, have changed" in result.stdout) == (2, True)


def test_renamed_and_retired_keys_are_migrated(release, run, tmp_path, monkeypatch):
    def as_an_older_release(state):
        state["recipe"]["rollout"]["group_size"] = state["recipe"]["rollout"].pop("samples")
        state["recipe"]["old_section"] = {"flag": True}

    edit_state(run / "checkpoints/step_00000002", as_an_older_release)
    recipe = with_earlier_runs(load_recipe(release / "run.yaml", [f"output_dir={run}"]))
    with pytest.raises(UserError, match=r"this release cannot read: rollout\.group_size: unknown key"):
        resumable(recipe)

    moved = {("rollout", "group_size"): ("rollout", "samples"), ("old_section",): None}
    monkeypatch.setattr(migrations, "MOVED_KEYS", migrations.MOVED_KEYS | moved)
    assert recipe_of(resumable(recipe)).rollout.samples == 4
    (tmp_path / "old.yaml").write_text(f"extends: {release}/run.yaml\nrollout: {{group_size: 6}}\nold_section: 1")
    assert load_recipe(tmp_path / "old.yaml").rollout.samples == 6
    assert load_recipe(release / "run.yaml", ["rollout.group_size=5"]).rollout.samples == 5


def test_a_run_on_the_users_own_data_keeps_its_problems_and_defaults_and_hears_of_its_labels(tmp_path):
    home = shutil.copytree(Path(__file__).with_name("v2"), tmp_path / "release")
    run = home / "own_data"
    state = run / "checkpoints/step_00000002/state.json"
    state.write_text(state.read_text().replace("/tmp/release", str(home)))
    said = forked.train(run, "steps=3", recipe=home / "own_data.yaml").stdout
    then = json.loads((home / "expected.json").read_text())["step 3 of own_data"]
    assert {name: records(run)[2][name] for name in then} == pytest.approx(then, rel=1e-3)
    assert "the reward gets 13 labels as they are written" in said
    assert "changes from" not in said
    before, *_, after = (each["reward/label_length"] for each in records(run, "eval"))
    assert after > before
    assert "as they are written" not in forked.train(run, "steps=4", recipe=home / "own_data.yaml").stdout


def test_a_released_runs_best_checkpoint_stays_the_one_to_beat(tmp_path):
    release = Path(__file__).with_name("v2")
    run = shutil.copytree(release / "run", tmp_path / "run")
    evaluations = [each | {"accuracy": float(each["step"] == 2)} for each in records(run, "eval")]
    (run / "eval.jsonl").write_text("".join(json.dumps(each) + "\n" for each in evaluations))
    said = forked.train(run, "steps=3", recipe=release / "run.yaml").stdout
    assert f"The best checkpoint by accuracy is {run}/checkpoints/step_00000002" in said
