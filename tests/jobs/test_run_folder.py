"""What a run keeps in its folder, what it deletes, and who can read it."""

import resource
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.checkpoint.saved import checkpoint_folders
from nvfp4_rl.config.secrets import masked
from tests import forked
from tests.processes import TINY, records, wait_until


def steps_kept(run):
    return [int(folder.name[5:]) for folder in checkpoint_folders(run / "checkpoints")]


@pytest.mark.long
def test_a_resume_that_keeps_fewer_deletes_none_of_those_that_were_kept(tmp_path):
    forked.train(tmp_path, "steps=3", "checkpoint.every=1", "checkpoint.keep=100")
    said = forked.train(tmp_path, "steps=4", "checkpoint.every=1").stdout
    assert "checkpoint.keep changes from 100 to 2" in said
    forked.train(tmp_path, "steps=7", "checkpoint.every=1")
    assert steps_kept(tmp_path) == [1, 2, 3, 6, 7]


def test_pruning_leaves_what_the_user_added_or_moved(tmp_path):
    run = tmp_path / "run"
    forked.train(run, "steps=2", "checkpoint.every=1")
    first, second = checkpoint_folders(run / "checkpoints")
    added = [first / "notes.txt", first / "weights/export/model.safetensors"]
    for file in added:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    second.symlink_to(second.rename(tmp_path / "moved"))
    forked.train(run, "steps=4", "checkpoint.every=1")
    assert steps_kept(run) == [3, 4]
    assert [file.read_text() for file in added] == ["mine"] * 2
    assert not list(first.rglob("*.distcp"))
    assert (tmp_path / "moved/state.json").exists()


@pytest.mark.long
def test_a_job_whose_folder_is_replaced_writes_nothing_into_the_new_one(tmp_path):
    run = tmp_path / "run"
    (tmp_path / "mine.py").write_text(
        "import os, time\n"
        "def f(completions, trainer_state):\n"
        f"    while trainer_state.global_step and not os.path.exists('{tmp_path}/go'):\n"
        f"        os.makedirs('{tmp_path}/waiting', exist_ok=True); time.sleep(0.05)\n"
        "    return [0] * len(completions)\n"
    )
    first = forked.Command("train", TINY, f"output_dir={run}", f"data.reward={tmp_path}/mine.py:f")
    wait_until((tmp_path / "waiting").exists)
    run.rename(tmp_path / "gone")
    forked.train(run, "steps=2")
    (tmp_path / "go").touch()
    result = first.finish(check=False)
    assert (result.returncode, "was deleted or replaced" in result.stdout) == (2, True)
    assert ([row["step"] for row in records(run)], steps_kept(run)) == ([1, 2], [2])


def deleting_the_folder_under_the_tracker():
    from torch.utils.tensorboard import SummaryWriter

    real = SummaryWriter.add_scalar

    def add_scalar(self, *arguments):
        shutil.rmtree(Path(self.log_dir).parents[1], ignore_errors=True)
        real(self, *arguments)
        self.flush()

    SummaryWriter.add_scalar = add_scalar


def deleting_the_folder_under_a_checkpoint():
    from torch.distributed.checkpoint import FileSystemWriter

    real = FileSystemWriter.prepare_global_plan

    def prepare_global_plan(self, plans):
        shutil.rmtree(Path(self.path).parents[2])
        return real(self, plans)

    FileSystemWriter.prepare_global_plan = prepare_global_plan


@pytest.mark.parametrize("fault", [deleting_the_folder_under_the_tracker, deleting_the_folder_under_a_checkpoint])
def test_a_folder_that_is_deleted_during_a_write_is_named_as_the_cause(tmp_path, fault):
    result = forked.train(tmp_path / "run", "steps=1", before=fault, check=False)
    assert result.returncode == 2, result.stdout
    assert "was deleted or replaced" in result.stdout


def breaking_the_tracker_in_step_2():
    from torch.utils.tensorboard import SummaryWriter

    SummaryWriter.add_scalar = lambda self, name, value, step: 1 / (step - 2)


def running_out_of_memory_in_step_3():
    import torch

    from nvfp4_rl.train.micro_batches import MicroBatchRunner

    real, calls = MicroBatchRunner.backward, []

    def backward(*arguments):
        if len(calls) == 2:
            raise torch.OutOfMemoryError("no room")
        calls.append(None)
        return real(*arguments)

    MicroBatchRunner.backward = backward


@pytest.mark.parametrize(
    ("ranks", "fault"), [(2, breaking_the_tracker_in_step_2), (1, running_out_of_memory_in_step_3)]
)
def test_completed_steps_are_saved_after_an_error_that_leaves_the_trainer_whole(tmp_path, ranks, fault):
    results = forked.finish_ranks(forked.start_ranks(ranks, tmp_path, before=fault), check=False)
    assert all(result.returncode for result in results)
    assert steps_kept(tmp_path) == [2]


def test_odd_fields_end_no_job(tmp_path):
    (tmp_path / "mine.py").write_text("def f(response, answer): return {'score': 0, 'a\\ud83d': 1, 'b': 1.7e308}")
    forked.train(tmp_path / "run", "steps=1", f"data.reward={tmp_path}/mine.py:f")
    assert records(tmp_path / "run")[0]["reward/a\ufffd"] == 1


def allowing_2_kib():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 10, 2 << 10))


def allowing_64_kib():
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 10, 64 << 10))


@pytest.mark.parametrize("limit", [allowing_2_kib, allowing_64_kib])
def test_a_limit_on_the_size_of_files_is_named(tmp_path, limit):
    result = forked.train(tmp_path, "steps=1", before=limit, check=False)
    assert (result.returncode, "`ulimit -f`" in result.stdout, "Traceback" in result.stdout) == (2, True, False)


def test_a_report_replaces_only_a_report(tmp_path):
    forked.train(tmp_path, "steps=1")
    result = forked.nvfp4_rl("report", tmp_path, "-o", tmp_path / "metrics.jsonl", check=False)
    assert (result.returncode, len(records(tmp_path))) == (2, 1)
    for _ in range(2):
        forked.nvfp4_rl("report", tmp_path, "-o", tmp_path / "report.html")


def recording_what_wandb_is_given():
    from unittest.mock import MagicMock

    import wandb

    wandb.init = lambda **options: print(options["config"], file=sys.stderr) or MagicMock()


def test_secrets_are_only_in_a_file_that_its_owner_alone_can_read(tmp_path):
    (tmp_path / "mine.py").write_text("def f(response, answer, api_key, rounds): return api_key.startswith('SECRET')")
    usual = [f"data.reward={tmp_path}/mine.py:f", "logging.wandb_project=p", "pretrain.steps=1"]
    said = ""
    for run, steps, number in [("a", 1, 1), ("a", 2, 2), ("b", 1, 3)]:  # a key may be replaced during a run
        secrets = [
            f"launch.env.HF_TOKEN=SECRET{number}",
            f"data.environment_kwargs={{api_key: SECRET{number}, rounds: 2}}",
        ]
        said += forked.train(
            tmp_path / run, *usual, *secrets, f"steps={steps}", before=recording_what_wandb_is_given
        ).stdout
    forked.nvfp4_rl("report", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "a/report.html")
    assert ("SECRET" in said, "'rounds': 2" in said, records(tmp_path / "a")[-1]["reward"]) == (False, True, 1)
    holders = [file for file in (tmp_path / "a").rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]
    assert {file.name: file.stat().st_mode & 0o77 for file in holders} == {"recipe.yaml": 0, "recipe.1.yaml": 0}


@given(
    st.sampled_from(
        [
            {"OPENAI_API_KEY": "S3CRET"},
            {"judge": {"accessToken": "S3CRET"}},
            {"headers": {"X-Own": "S3CRET"}},
            {"api_keys": ["S3CRET"]},
            {"url": "https://me:S3CRET@host/v1"},
            {"url": "https://host/v1?code=S3CRET"},
            {"judge": "sk-S3CRET"},
        ]
    ),
    st.sampled_from([("data",), ("eval",), ("data", "eval_path", "quiz")]),
)
def test_a_secret_is_masked_wherever_keywords_are_given(kwargs, place):
    shown = masked({"environment_kwargs": kwargs | {"max_tokens": 5, "model": "critic"}}, place)["environment_kwargs"]
    assert ("S3CRET" in str(shown), shown["max_tokens"], shown["model"]) == (False, 5, "critic")
