"""The launcher fetches a Slurm job's inputs, and the job then needs no hub."""

import json
import subprocess
from pathlib import Path

import pytest

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.data.chat import byte_tokenizer
from tests.hub_server import serving
from tests.launch.launcher import LAUNCH
from tests.models import QWEN3, reference_model
from tests.processes import TINY, records, run

pytest.importorskip("nemo_run")


def problems(count):
    rows = "".join(json.dumps({"question": f"{n}+0=", "answer": str(n)}) + "\n" for n in range(count))
    return {"README.md": b"# Sums", "train.jsonl": rows.encode()}


@pytest.fixture
def model_files(tmp_path):
    reference_model(QWEN3 | {"vocab_size": 257}).bfloat16().save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    return {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


@pytest.fixture
def submit(tmp_path, place, hub):
    """With an sbatch that refuses every job, once NeMo-Run has written its scripts."""
    (tmp_path / "bin").mkdir()
    for name in ("sbatch", "squeue"):
        (tmp_path / "bin" / name).write_text("#!/bin/sh\necho only a test >&2; exit 1")
        (tmp_path / "bin" / name).chmod(0o755)
    place["env"] = {name: value for name, value in place["env"].items() if not name.startswith("HF_")}
    place["env"] |= {"PATH": f"{tmp_path}/bin:{place['env']['PATH']}", "HF_ENDPOINT": hub.endpoint}
    (tmp_path / "job.yaml").write_text(
        f"extends: {TINY}\noutput_dir: run\nmodel: {{path: school/model, config: null, tokenizer: null}}\n"
        f"data: {{path: school/sums}}\n"
        f"launch: {{executor: slurm, env: {{HF_HOME: {tmp_path}/hf}}, slurm: {{account: a}}}}"
    )
    return lambda *settings: run([*LAUNCH, "job.yaml", *settings], check=False, **place).stdout


def run_the_newest_job(tmp_path, place):
    script = max(tmp_path.glob("nemo/**/scripts/train.sh"), key=lambda path: path.stat().st_mtime)
    environment = place["env"] | {"TMPDIR": str(tmp_path), "SLURM_JOB_ID": "7"}
    subprocess.run(["bash", script], env=environment, cwd="/", check=True)


@pytest.mark.long
def test_a_job_asks_the_hub_nothing_and_a_run_keeps_its_commits(tmp_path, place, hub, model_files, submit):
    commits = hub.push("school/model", model_files), hub.push("school/sums", problems(20))
    assert "Slurm refused the job: only a test" in submit("steps=1")
    requests = list(hub.requests)
    run_the_newest_job(tmp_path, place)
    assert hub.requests == requests
    recorded = load_recipe(tmp_path / "run/recipe.yaml")
    assert (recorded.model.revision, recorded.data.revision) == commits
    assert Path(recorded.launch.env["HF_HUB_CACHE"]) == tmp_path / "hf/hub"

    newer = hub.push("school/sums", problems(30))
    assert "data.path: its content has changed" in submit("steps=2", f"data.revision={newer}")
    assert "Slurm refused the job" in submit("steps=2")
    run_the_newest_job(tmp_path, place)
    assert [row["step"] for row in records(tmp_path / "run")] == [1, 2]


@pytest.mark.long
def test_weights_that_do_not_fit_their_config_are_found_before_the_queue(hub, model_files, submit):
    config = json.loads(model_files["config.json"]) | {"num_hidden_layers": 3}
    hub.push("school/model", model_files | {"config.json": json.dumps(config).encode()})
    hub.push("school/sums", problems(20))
    assert "does not fit the model's config" in submit()


def test_a_container_must_mount_the_hubs_cache(tmp_path, hub, model_files, submit):
    hub.push("school/model", model_files)
    output = submit("launch.slurm.container=image", f"launch.slurm.mounts=['{tmp_path}/run:{tmp_path}/run']")
    assert f"reads school/model, school/sums from the hub's cache, {tmp_path}/hf/hub" in output
