"""The scripts that NeMo-Run would submit, run by bash beside stand-ins for Slurm's programs."""

import io
import json
import logging
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nvfp4_rl.config import yaml_text
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.launch import scripts
from tests.processes import ENVIRONMENT, ROOT, TINY, records, reserved_port, run, wait_until

experiment = pytest.importorskip("nvfp4_rl.launch.experiment")

HOSTILE = 'R&D it\'s "$(touch pwned)" `touch pwned` ${HOME} /nemo_run %j \\ é;'
SLURM = {
    "scontrol": 'if [ "$1" = show ]; then echo node1 node2; else echo "$*" >>"$STATE/calls"; fi',
    "squeue": 'case "$*" in *%r*) echo "${REASON:-None}" ;; *) echo "${JOB_STATE:-RUNNING}" ;; esac',
    "srun": """
        case "$*" in *--ip-address) echo "${ADDRESSES:-10.0.0.1}"; exit ;; esac
        case "$*" in *" hostname") echo node1.cluster; exit ;; esac
        printf '%s\\0' "$@" >"$STATE/arguments"
        eval "${JOB:-true}"
    """,
}


class Job:
    def __init__(self, folder, *settings, recipe=TINY):
        self.folder, self.run_dir, self.attempts = folder, folder / "run", 0
        given = {"output_dir": self.run_dir, "launch.executor": "slurm", "launch.nodes": 2}
        given |= dict(setting.split("=", 1) for setting in settings)
        text = experiment.script_files(load_recipe(recipe, [f"{key}={value}" for key, value in given.items()]))
        self.script = text.split("# ---- ")[1].partition("\n")[2]
        for name, source in SLURM.items():
            (folder / name).write_text(f"#!/bin/bash\n{source}")
            (folder / name).chmod(0o755)

    def start(self, **variables):
        (self.folder / "calls").write_text("")
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_RESTART_COUNT": str(self.attempts)}
        places = {"PATH": f"{self.folder}:/usr/bin:/bin", "STATE": str(self.folder), "RUN": str(self.run_dir)}
        self.attempts += 1
        (self.folder / "batch.sh").write_text(self.script)
        environment = slurm | places | variables
        return subprocess.Popen(["bash", "batch.sh"], cwd=self.folder, env=environment, stderr=subprocess.DEVNULL)

    def is_requeued(self, **variables):
        self.status = self.start(**variables).wait()
        return self.was_requeued

    @property
    def was_requeued(self):
        return (self.folder / "calls").read_text() == "requeue 7\n"

    @property
    def srun(self):
        return (self.folder / "arguments").read_text().split("\0")

    @property
    def log(self):
        return (self.run_dir / "logs/job-7.log").read_text()

    @property
    def sbatch(self):
        return [shlex.split(line)[1] for line in self.script.splitlines() if line.startswith("#SBATCH")]


@pytest.fixture(autouse=True)
def room_for_nemo_run(monkeypatch):
    """It reads stdin, which pytest's refuses, and sets the root logger's level."""
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    level = logging.root.level
    yield
    logging.root.setLevel(level)


SAVES_AND_STOPS = 'mkdir -p "$RUN/checkpoints/step_0000000$SLURM_RESTART_COUNT"; exit 1'


def test_a_job_that_saves_is_requeued_until_it_ends(tmp_path):
    job = Job(tmp_path)
    assert all(job.is_requeued(JOB=SAVES_AND_STOPS) for _ in range(9))
    assert (job.is_requeued(JOB="echo done"), job.status) == (False, 0)
    assert job.log.count("Slurm job 7, attempt") == 10
    assert job.log.endswith("done\njob exited with code 0\n")


def test_crashes_are_requeued_twice_in_a_row_and_a_checkpoint_starts_the_count_anew(tmp_path):
    job = Job(tmp_path)
    endings = ["exit 137", "exit 137", SAVES_AND_STOPS, "exit 137", "exit 137", "exit 137"]
    assert [job.is_requeued(JOB=ending) for ending in endings] == [True] * 5 + [False]
    assert job.status == 137


def test_requeues_still_sets_a_limit(tmp_path):
    job = Job(tmp_path, "launch.slurm.requeues=1")
    assert [job.is_requeued(JOB=SAVES_AND_STOPS) for _ in range(2)] == [True, False]


def test_a_mistake_is_not_requeued_although_the_job_saved(tmp_path):
    rank = scripts.slurm_node(load_recipe(TINY, [f"output_dir={tmp_path}/run", "rollout.samples=1"]))
    (tmp_path / "rank.sh").write_text(rank)
    job = Job(tmp_path)
    assert not job.is_requeued(JOB=f"bash rank.sh; {SAVES_AND_STOPS}", TMPDIR=str(tmp_path))
    assert "at least 2" in job.log
    assert "Not requeued: the error above would come again" in job.log


@pytest.mark.parametrize(("reason", "requeued"), [("TimeLimit", True), ("None", False)], ids=["time-out", "scancel"])
def test_a_job_that_hangs_until_slurm_ends_it(tmp_path, reason, requeued):
    job = Job(tmp_path)
    batch = job.start(JOB='until [ -e "$STATE/end" ]; do sleep 0.05; done', REASON=reason, JOB_STATE="COMPLETING")
    try:
        wait_until((tmp_path / "arguments").exists)
        batch.terminate()
        with pytest.raises(subprocess.TimeoutExpired):  # it leaves the ranks all the time that Slurm does
            batch.wait(0.5)
    finally:
        (tmp_path / "end").touch()
    assert batch.wait() == 143
    assert job.was_requeued == requeued


def test_a_cancelled_job_whose_step_ends_first_is_not_requeued(tmp_path):
    assert not Job(tmp_path).is_requeued(JOB=SAVES_AND_STOPS, JOB_STATE="COMPLETING")


def test_setup_lines_reach_the_job_and_one_that_fails_ends_it(tmp_path):
    (tmp_path / "site.sh").write_text('false\nlog=mine\nexport GREETING="from $SLURM_JOB_ID"')
    job = Job(tmp_path, """launch.slurm.setup=['source site.sh  # a comment', 'test -z "$BROKEN"']""")
    assert not job.is_requeued(JOB='echo "$GREETING"')
    assert "from 7\n" in job.log
    assert (job.is_requeued(JOB="echo started", BROKEN="1"), job.status) == (False, 2)
    assert job.log.endswith("line 2 of launch.slurm.setup failed.\n")


@pytest.mark.parametrize(
    ("addresses", "host"),
    [("10.0.0.1 10.1.0.1", "10.0.0.1"), ("fe80::1 127.0.1.1 10.1.0.1", "10.1.0.1"), ("127.0.1.1", "node1.cluster")],
)
def test_the_nodes_meet_at_one_address_that_all_can_reach(tmp_path, addresses, host):
    job = Job(tmp_path)
    job.is_requeued(ADDRESSES=addresses, JOB='echo "at $RENDEZVOUS_HOST with $PET_RDZV_CONF"')
    assert f"at {host} with timeout=900" in job.log


@pytest.mark.long
def test_the_scripts_of_two_nodes_make_one_job(tmp_path):
    settings = [f"output_dir={tmp_path}/run", "steps=1", "launch.nodes=2", "parallel.expert=2"]
    environment = ENVIRONMENT | {"TMPDIR": str(tmp_path), "SLURM_JOB_ID": "7", "RENDEZVOUS_HOST": "127.0.0.1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    with reserved_port() as port, ThreadPoolExecutor(2) as nodes:
        script = scripts.slurm_node(load_recipe(TINY, settings)).replace(":29500", f":{port.getsockname()[1]}")
        environments = [environment | {"SLURM_NODEID": str(node)} for node in range(2)]
        outputs = list(nodes.map(lambda env: run(["bash", "-c", script], env=env).stdout, environments))
    assert "c10d" not in script
    assert "2 x cpu" in "".join(outputs)
    assert records(tmp_path / "run")[0]["logprob_gap_max"] == 0


def test_text_stays_text_in_the_batch_script(tmp_path):
    slurm = {
        "container": f"/images/{HOSTILE}.sqsh",
        "mounts": ["/shared/R&D data:/data", f"{tmp_path}/{HOSTILE}:/runs"],
        "srun": {"comment": HOSTILE, "overlap": True},
    }
    job = Job(tmp_path, f"launch.slurm={json.dumps(slurm)}", "output_dir=/runs/run")
    job.run_dir = Path(f"{tmp_path}/{HOSTILE}/run")
    job.is_requeued()
    assert job.srun[job.srun.index("--container-image") + 1] == slurm["container"]
    assert job.srun[job.srun.index("--container-mounts") + 1].split(",")[:2] == slurm["mounts"]
    assert {f"--comment={HOSTILE}", "--overlap"} <= set(job.srun)
    assert "attempt 1" in job.log
    assert not list(tmp_path.rglob("pwned"))


def test_an_image_may_be_in_the_home_folder(tmp_path):
    job = Job(tmp_path, "launch.slurm.container=~/my image.sqsh")
    job.is_requeued(HOME="/home/me")
    assert "/home/me/my image.sqsh" in job.srun


def test_the_flagship_with_the_example_site(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"extends: [qwen3_moe_nvfp4_rl.yaml, {ROOT}/launch/sites/example.yaml]")
    job = Job(tmp_path, recipe=tmp_path / "mine.yaml")
    expected = {"--nodes=2", "--gpus-per-node=8", "--account=my-account", "--signal=URG@900", "--mem=0", "--exclusive"}
    assert expected <= set(job.sbatch)


def test_a_site_can_add_and_drop_options(tmp_path):
    site = "{qos: high, constraint: 'h100&ib', memory: null, sbatch: {gres: 'gpu:8', gpus_per_node: null, "
    site += "exclusive: false, no-kill: true, cpus-per-task: 96, mail-type: END}}"
    options = Job(tmp_path, f"launch.slurm={site}", "launch.device=cuda").sbatch
    assert {"--qos=high", "--constraint=h100&ib", "--gres=gpu:8", "--no-kill", "--cpus-per-task=96"} <= set(options)
    assert not [option for option in options if option.startswith(("--mem", "--gpus", "--exclusive"))]


@pytest.mark.parametrize("executor", ["local", "slurm"])
def test_a_dry_run_shows_no_secret_and_no_default(executor):
    secrets = [
        "launch.env.MINE=hush1",
        "launch.slurm.setup=[export X=hush2]",
        "data.environment_kwargs.api_key=hush3",
    ]
    text = experiment.describe(load_recipe(TINY, [f"launch.executor={executor}", *secrets]))
    assert ("hush" in text, "export MINE='***'" in text, "api_key" in text) == (False, True, True)
    assert ("steps: 4" in text, "save_seconds" in text) == (True, False)


def rank_sees(tmp_path, monkeypatch, *settings):
    """Return the recipe and the environment with which a rank's script starts Python."""
    (python := tmp_path / "python").write_text('#!/bin/bash\ncp "${@: -1}" seen.yaml; env -0 >env')
    python.chmod(0o755)
    recipe = load_recipe(TINY, [f"output_dir={tmp_path}/run", *settings])
    monkeypatch.setattr(sys, "executable", str(python))
    script = scripts.slurm_node(recipe).replace("/nemo_run", "/as/nemo/run/does")
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env={"TMPDIR": str(tmp_path), "SLURM_JOB_ID": "7"}, check=True)
    variables = dict(line.split("=", 1) for line in (tmp_path / "env").read_text().split("\0") if line)
    assert not list(tmp_path.glob("tmp.*"))
    return load_recipe(tmp_path / "seen.yaml"), variables


@pytest.mark.parametrize("text", ["\x7f", "a\x85b", "a\u2028b", "\ufeff🙂", HOSTILE])
def test_a_rank_gets_the_recipes_text_unchanged(tmp_path, monkeypatch, text):
    recipe, variables = rank_sees(tmp_path, monkeypatch, f"data.instruction={text}", f"launch.env.MINE={text}")
    assert recipe.data.instruction == variables["MINE"] == text


def test_compile_caches_are_on_the_node_unless_the_recipe_says_otherwise(tmp_path, monkeypatch):
    _, variables = rank_sees(tmp_path, monkeypatch, "launch.env.TRITON_CACHE_DIR=/mine")
    assert variables["TRITON_CACHE_DIR"] == "/mine"
    assert all(Path(variables[name]).is_relative_to(tmp_path) for name in ("HUMMING_CACHE_DIR", "HUMMING_TMP_DIR"))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
@example(["1e3", "off", "1_000", "null", "~", "4:00:00", "007", ".5", "1e-06", 1e-6, 1e22, " padded ", "", "-"])
def test_any_value_reads_back_as_it_was_written(value):
    assert yaml_text.guess_types(yaml_text.parse(yaml_text.dump({"key": value})).values) == {"key": value}
