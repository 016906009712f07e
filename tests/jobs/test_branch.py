import shutil
from functools import partial

import pytest

from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.config.load import load_recipe
from tests import forked
from tests.data.files import SUMS, write
from tests.helpers import assert_same_bits
from tests.jobs.test_pipeline import die_before, with_sft
from tests.processes import final_weights, python_command, records, run, train, without_times

pytestmark = pytest.mark.long

SETTINGS = ["pretrain.steps=1", "algorithm.kl=0.1", "checkpoint.every=1", "checkpoint.keep=3", "launch.env.KEY=hidden"]


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    forked.train(folder := tmp_path_factory.mktemp("trunk") / "run", *SETTINGS, "steps=3")
    return folder


def test_an_unchanged_branch_is_the_run_itself_and_outlives_it(trunk, tmp_path):
    source, new = shutil.copytree(trunk, tmp_path / "source"), tmp_path / "new"
    assert nvfp4_rl(["branch", str(source / "checkpoints/step_00000001"), str(new), "--no-start"]) == 0
    shutil.rmtree(source)
    assert load_recipe(new / "recipe.yaml").launch.env == {"KEY": "hidden"}
    forked.nvfp4_rl("train", new / "recipe.yaml")
    assert without_times(records(new)) == without_times(records(trunk))[1:]
    expected = final_weights(trunk)
    for name, tensor in final_weights(new).items():
        assert_same_bits(tensor, expected[name])


def test_a_refused_resume_points_to_a_branch_which_takes_other_data_rewards_and_precision(trunk, tmp_path):
    changes = [f"data.path={write(tmp_path / 'sums.jsonl', SUMS)}", "data.reward=exact", "precision=fp8", "steps=4"]
    refused = forked.train(trunk, *SETTINGS, *changes, check=False)
    assert f"nvfp4-rl branch {trunk}/checkpoints/step_00000003 NEW_DIR" in refused.stdout
    before = {file: file.read_bytes() for file in trunk.rglob("*") if file.is_file()}
    new = tmp_path / "new"
    for steps in (4, 5):  # the second time it resumes
        forked.nvfp4_rl("branch", trunk, new, *changes, f"steps={steps}", "checkpoint.keep=1")
    assert [(step["step"], step["logprob_gap_max"]) for step in records(new)] == [(4, 0), (5, 0)]
    assert [(each["step"], each["problems"]) for each in records(new, "eval")] == [(3, 1), (4, 1), (5, 1)]
    assert {file: file.read_bytes() for file in trunk.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ([], "the checkpoint is of step 3, and steps count on from there. Set steps higher."),
        (["steps=4", "lora.rank=4"], "lora.rank: changed from 0 to 4, which the checkpoint cannot go on under"),
        (["steps=4", "launch.processes=2"], "Set checkpoint.reset_optimizer=true"),
        (["steps=4", "data.path=absent.jsonl"], "no such file or folder: absent.jsonl"),
        (["steps=4", "output_dir=other"], "NEW_DIR is the branch's output_dir"),
    ],
)
def test_a_branch_that_cannot_work_leaves_nothing(trunk, tmp_path, capsys, settings, cause):
    assert nvfp4_rl(["branch", str(trunk), str(tmp_path / "new"), *settings]) == 2
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_folder_in_use_and_a_lost_secret_are_refused(trunk, tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert nvfp4_rl(["branch", str(trunk), str(tmp_path), "steps=4"]) == 2
    assert "A branch needs a new folder" in capsys.readouterr().err
    alone = shutil.copytree(trunk / "checkpoints", tmp_path / "alone/checkpoints").parent
    assert nvfp4_rl(["branch", str(alone), str(tmp_path / "new"), "steps=4"]) == 2
    assert "launch.env.KEY: the checkpoint has this secret masked" in capsys.readouterr().err


def test_a_branch_is_not_taken_for_one_of_a_later_run_at_the_same_place(trunk, tmp_path, capsys):
    source = shutil.copytree(trunk, tmp_path / "source")
    assert nvfp4_rl(["branch", str(source), str(tmp_path / "new"), "--no-start"]) == 0
    state = source / "checkpoints/step_00000003/state.json"
    state.write_text(state.read_text().replace('"lr": 0.001', '"lr": 0.5'))
    assert nvfp4_rl(["branch", str(source), str(tmp_path / "new"), "steps=4"]) == 2
    assert f"go on with that one: nemo-run launch {tmp_path}/new/recipe.yaml" in capsys.readouterr().err


def test_a_random_start_that_is_still_read_keeps_its_seed(tmp_path, capsys):
    forked.train(tmp_path / "run", "steps=1")
    arguments = ["branch", str(tmp_path / "run"), str(tmp_path / "new"), "seed=7", "--no-start"]
    for setting in ("algorithm.kl=0.1", "algorithm.teacher.path=unquantized"):
        assert nvfp4_rl([*arguments, setting]) == 2
        assert "seed: changed from 1 to 7" in capsys.readouterr().err
    assert nvfp4_rl(arguments) == 0


def test_a_branch_of_an_unfinished_stage_finishes_it(tmp_path):
    settings = [*with_sft(tmp_path), "steps=0", "data.path=null"]
    forked.train(tmp_path / "run", *settings, before=partial(die_before, "finetuned"), check=False)
    forked.nvfp4_rl("branch", tmp_path / "run", tmp_path / "new")
    assert records(tmp_path / "new", "sft") == records(tmp_path / "run", "sft")[2:]


def test_a_branch_of_sfts_adapter_goes_on_to_rl_on_two_ranks(tmp_path):
    forked.train(tmp_path / "sft", *with_sft(tmp_path), "pretrain.steps=1", "lora.rank=4", "steps=0", "data.path=null")
    settings = ["steps=1", "data.path=generated:addition", "launch.processes=2"]
    output = run(python_command("-m", "nvfp4_rl", "branch", tmp_path / "sft", tmp_path / "rl", *settings)).stdout
    assert "2 x cpu" in output and "sft [" not in output
    assert records(tmp_path / "rl")[0]["logprob_gap_max"] == 0


@pytest.mark.gpu
def test_on_a_gpu_a_run_of_sft_alone_branches_into_rl_with_its_profiles(tmp_path):
    sft = ["sft.data=generated:addition", "sft.batch_size=4", "sft.steps=1", "precision.scale_search=all"]
    assert "Measured the experts' inputs" in train(tmp_path / "sft", *sft, "steps=0", "launch.device=cuda").stdout
    branch = python_command("-m", "nvfp4_rl", "branch", tmp_path / "sft", tmp_path / "rl", "steps=2")
    assert "Measured the experts' inputs" not in run(branch).stdout
    assert [(step["step"], step["logprob_gap_max"]) for step in records(tmp_path / "rl")] == [(1, 0), (2, 0)]
