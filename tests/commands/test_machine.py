"""The checks of a machine, and of a login node."""

import shutil
from types import SimpleNamespace

import pytest

from nvfp4_rl.commands import gpus, machine
from nvfp4_rl.commands.submission import check_submission
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.errors import UserError
from nvfp4_rl.integrations import te_recipes
from nvfp4_rl.jobs.checks import check_recipe

H100 = gpus.GPU("H100", 81559 << 20, "9.0")
ONE_NODE = ["launch.executor=local", "launch.nodes=1"]


@pytest.fixture
def node(monkeypatch):
    """Eight H100 with a current driver."""
    monkeypatch.setattr(gpus, "visible_gpus", lambda: [H100] * 8)
    monkeypatch.setattr(gpus, "_driver_cuda_version", lambda: 13)


def check(*settings, recipe="qwen3_moe_nvfp4_rl.yaml", **options):
    loaded = load_recipe(recipe, settings)
    machine.check_machine(loaded, check_recipe(loaded), **options)


def test_the_flagship_fits_the_hardware_that_it_names(node, caplog):
    check()
    assert "Memory may run out" not in caplog.text


def test_one_node_is_told_what_to_set_and_then_accepted(node):
    with pytest.raises(UserError, match="This machine has 8 x H100 with 80 GiB") as refusal:
        check(*ONE_NODE)
    advice = str(refusal.value).partition("It fits with: ")[2].split()
    assert "optimizer.offload=true" in advice
    check(*ONE_NODE, *advice)


def test_one_gpu_is_pointed_to_the_recipe_for_it_and_accepts_that(node, monkeypatch, caplog):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: [H100])
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(total=128 << 30))
    with pytest.raises(UserError, match="trains on one GPU") as refusal:
        check(*ONE_NODE)
    recipe = str(refusal.value).split()[-1]
    check(recipe=recipe)
    assert "may run out" not in caplog.text
    with pytest.raises(UserError, match="multiple of 8, not 12"):
        check("lora.rank=12", recipe=recipe)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(total=32 << 30))
    with pytest.raises(UserError, match="base takes 56 GiB of host memory, and this machine has 32"):
        check(recipe=recipe)


def test_tensors_that_fit_only_without_the_allowances_get_a_warning(node, caplog):
    check("rollout.cache_tokens=204000")
    assert "Memory may run out" in caplog.text


@pytest.mark.parametrize(
    ("found", "settings", "message"),
    [
        ([H100] * 4, [], "This machine has 4 x H100"),
        ([gpus.GPU("V100", 81559 << 20, "7.0")] * 8, [], r"compute capability 8 \(Ampere\) or later, not 7"),
        ([gpus.GPU("A100", 81559 << 20, "8.0")] * 8, ["launch.kernels=hopper"], "'hopper' does not run on"),
        ([], ["launch.device=auto"], "on a CPU this recipe needs about"),
    ],
)
def test_other_hardware_is_refused(monkeypatch, found, settings, message):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: found)
    with pytest.raises(UserError, match=message):
        check(*settings)


@pytest.mark.parametrize("capability", ["8.0", "8.9", "10.0", "12.0"])
def test_ampere_and_blackwell_are_accepted(node, monkeypatch, capability):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: [gpus.GPU("another", H100.memory, capability)] * 8)
    assert check() is None


def test_pretraining_and_measuring_have_their_own_memory(node):
    settings = [f"pretrain.data={SHIPPED}", *ONE_NODE, "optimizer.offload=true"]
    with pytest.raises(UserError, match=r"It fits with: pretrain\.optimizer\.offload=true"):
        check(*settings, recipe="qwen3_moe_pretrain_to_rl.yaml")
    check(*settings, recipe="qwen3_moe_pretrain_to_rl.yaml", training=False)


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}")
    (folder / name).chmod(0o755)


def test_an_old_driver_is_named(node, monkeypatch, tmp_path):
    program(tmp_path, "nvidia-smi", "echo 535.104.05")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_driver_cuda_version", lambda: 12)
    with pytest.raises(UserError, match=r"driver of the 580 series or later\. This machine's is 535\.104\.05"):
        check()


def test_a_missing_c_compiler_is_named(node, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(UserError, match=r"needs a C compiler .* there is no gcc or clang here"):
        check()
    program(tmp_path, "my-cc", "")
    monkeypatch.setenv("CC", "my-cc")
    check()
    monkeypatch.setattr(gpus.sysconfig, "get_path", lambda _: str(tmp_path))
    with pytest.raises(UserError, match=r"Python\.h is missing"):
        check()


def test_an_old_transformer_engine_is_named(monkeypatch):
    monkeypatch.setattr(te_recipes, "find_spec", lambda _: True)
    monkeypatch.setattr(te_recipes.metadata, "version", lambda _: "2.14.0+71bbefbf")
    with pytest.raises(UserError, match=r"2\.14\.0\+71bbefbf is installed, .* need 2\.19 or later"):
        te_recipes.check_installed()


def test_the_visible_gpus_are_those_that_cuda_names(monkeypatch, tmp_path):
    program(tmp_path, "nvidia-smi", "echo 0, GPU-a1, T4, 1, 7.5; echo 1, GPU-b2, H100, 81559, 9.0")
    monkeypatch.setenv("PATH", str(tmp_path))
    for names, expected in {"1": [H100], "GPU-b": [H100], "": [], "-1": []}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", names)
        assert gpus.visible_gpus.__wrapped__() == expected


@pytest.mark.parametrize(("free_gb", "outcome"), [(400, "refused"), (1200, "warned"), (1300, "accepted")])
def test_the_disk_must_hold_three_checkpoints_of_427_gb(monkeypatch, tmp_path, caplog, free_gb, outcome):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_gb * 1e9))
    recipe = load_recipe("qwen3_moe_nvfp4_rl.yaml", [f"output_dir={tmp_path}/new/run"])
    try:
        machine.check_disk(recipe, check_recipe(recipe))
    except UserError:
        assert outcome == "refused"
    else:
        assert outcome == ("warned" if "The disk will fill up" in caplog.text else "accepted")


def test_what_a_broken_save_left_counts_as_free(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    recipe = load_recipe("quickstart.yaml", [f"output_dir={tmp_path}"])
    (partial := tmp_path / "checkpoints/step_00000050.partial/training").mkdir(parents=True)
    with pytest.raises(UserError, match="GiB free"):
        machine.check_disk(recipe, check_recipe(recipe))
    (partial / "__0_0.distcp").write_bytes(bytes(14 * 600_000))
    machine.check_disk(recipe, check_recipe(recipe))


def test_a_mount_that_needs_a_shell_is_refused(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: "sbatch")
    with pytest.raises(UserError, match=r"no shell expands '\$HOME/data:/data'"):
        check_submission(
            load_recipe("quickstart.yaml", ["launch.slurm={account: a, mounts: ['$HOME/data:/data']}"]), None
        )


def test_a_container_must_mount_the_output_folder(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: "sbatch")
    site = ["launch.slurm={account: a, container: image, mounts: ['/host:/data:rw']}"]
    check_submission(load_recipe("quickstart.yaml", [*site, "output_dir=/data/run"]), None)
    with pytest.raises(UserError, match="would vanish with the container"):
        check_submission(load_recipe("quickstart.yaml", [*site, "output_dir=/database"]), None)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("10", 600), ("10:30", 630), ("4:00:01", 14401), ("1-2", 93600), ("0-0:16", 960), ("0-0:16:01", 961), ("0", 0)],
)
def test_a_time_limit_within_the_time_to_save_gets_a_warning(monkeypatch, caplog, time, seconds):
    monkeypatch.setattr(shutil, "which", lambda _: "sbatch")
    recipe = load_recipe("qwen3_moe_nvfp4_rl.yaml", ["launch.slurm.account=a", f"launch.slurm.time={time}"])
    check_submission(recipe, None)
    assert recipe.launch.slurm.time_limit.total_seconds() == seconds
    assert ("leaves no time" in caplog.text) == (0 < seconds <= 960)
