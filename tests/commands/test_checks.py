import json
import subprocess
import sys

import pytest

from nvfp4_rl.commands import machine
from nvfp4_rl.commands.checks import check_recipe
from nvfp4_rl.commands.main import nemo_run, nvfp4_rl
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.errors import UserError

H100 = machine.GPU("H100", 81559 << 20, "9.0")


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_recipe_passes_its_checks(path):
    corpus = [f"pretrain.data={SHIPPED}"] if "pretrain_to_rl" in path.name else []
    assert check_recipe(load_recipe(path, corpus)).experts > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parallel.expert=2", "parallel.expert: expert 2 x pipeline 1 needs a multiple of 2 training ranks"),
        ("parallel.expert=3 launch.processes=3", "must divide the model's 4 experts"),
        ("parallel.pipeline=3 launch.processes=3", "must divide the model's 2 layers"),
        ("launch.nodes=2", "the local executor has one node"),
        ("precision.activation_scale=tensor", "Set it to token. Or set rollout.exact=false."),
        ("rollout.precision=bf16", "rollout.precision: a sampler with its own policy cannot be exact"),
        ("rollout.max_staleness=1", "Raise launch.processes"),
        ("rollout.samples=1", "at least 2"),
        ("rollout.max_tokens=5000", "the model has 4096 positions"),
        ("model.freeze=[lm_haed]", "model.freeze[0]: 'match: lm_haed' matches nothing. The nearest names are lm_head"),
        ("model.freeze=['*']", "nothing is left to train"),
        ("model.config.rope_scaling.type=yarn", "rope_type is 'yarn'"),
        ("model.config.quantization_config.quant_method=modelopt", "already quantized"),
        ("data.reward=maths", "Did you mean 'math'?"),
        ("data.reward=os:getcwd", "it is called with (response, answer)"),
        ("megatron.bucket_sise=1", "megatron.bucket_sise: unknown key. Did you mean 'bucket_size'?"),
        ("megatron.bucket_size=big", "valid integer"),
        ("megatron.attention_dropout=0.1", "has no effect"),
        ("megatron.lr=1", "use optimizer.lr"),
        ("megatron.sgd_momentum=0.5", "has no effect"),
        ("megatron.num_layers_in_first_pipeline_stage=1", "beside the first and last stage's"),
        ("launch.device=cpu pretrain.optimizer.offload=true", "nowhere to offload"),
        ("launch.device=cpu trainer.spec=transformer_engine rollout.exact=false", "needs Transformer Engine and a GPU"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_launch(capsys, tmp_path, settings, message):
    assert nemo_run(["launch", "recipes/quickstart.yaml", f"output_dir={tmp_path}/run", *settings.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_flagship_on_a_small_machine_says_what_it_needs_without_importing_torch():
    program = (
        "import sys; from nvfp4_rl.commands.main import nemo_run; "
        "status = nemo_run(['launch', 'recipes/qwen3_moe_nvfp4_rl.yaml']); "
        "print(status, sorted({'torch', 'megatron', 'nemo_run', 'huggingface_hub'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env={"PATH": ""})
    assert result.stdout == "2 []\n"
    assert "needs 2 x 8 Hopper GPUs" in result.stderr
    assert "recipes/quickstart.yaml" in result.stderr


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([H100] * 8, "", None),
        ([H100] * 8, "launch.nodes=1 parallel.expert=8", "This machine has 8 x H100 with 80 GiB"),
        ([H100] * 8, "launch.nodes=1 parallel.expert=8 optimizer.offload=true", None),
        ([H100] * 4, "", "This machine has 4 x H100"),
        ([machine.GPU("A100", 81559 << 20, "8.0")] * 8, "", "need a Hopper GPU, not A100"),
        ([], "launch.device=auto", "on a CPU this recipe needs about"),
    ],
)
def test_the_flagship_fits_the_hardware_that_it_names(monkeypatch, gpus, settings, message):
    monkeypatch.setattr(machine, "visible_gpus", lambda: gpus)
    recipe = load_recipe("qwen3_moe_nvfp4_rl.yaml", settings.split())
    if message is None:
        machine.check_machine(recipe, check_recipe(recipe))
        assert machine.device_type(recipe) == "cuda"
    else:
        with pytest.raises(UserError, match=message):
            machine.check_machine(recipe, check_recipe(recipe))


def test_pretraining_and_measuring_have_their_own_memory(monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: [H100] * 8)
    settings = [f"pretrain.data={SHIPPED}", "launch.nodes=1", "parallel.expert=8", "optimizer.offload=true"]
    recipe = load_recipe("qwen3_moe_pretrain_to_rl.yaml", settings)
    with pytest.raises(UserError, match="This machine has 8 x H100"):
        machine.check_machine(recipe, check_recipe(recipe))
    machine.check_machine(recipe, check_recipe(recipe), training=False)


def test_a_container_must_mount_the_output_folder(monkeypatch):
    monkeypatch.setattr(machine.shutil, "which", lambda _: "sbatch")
    site = ["launch.slurm={account: a, container: image, mounts: ['/host:/data:rw']}"]
    machine.check_submission(load_recipe("quickstart.yaml", [*site, "output_dir=/data/run"]), None)
    with pytest.raises(UserError, match="would vanish with the container"):
        machine.check_submission(load_recipe("quickstart.yaml", [*site, "output_dir=/database"]), None)


def test_the_visible_gpus_are_those_that_cuda_names(monkeypatch, tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 0, GPU-a1, T4, 1, 7.5; echo 1, GPU-b2, H100, 81559, 9.0"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for names, expected in {"1": [H100], "GPU-b": [H100], "": [], "-1": []}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", names)
        assert machine.visible_gpus.__wrapped__() == expected


def test_plan_of_the_flagship(capsys):
    assert nvfp4_rl(["plan", "recipes/qwen3_moe_nvfp4_rl.yaml", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameters"] == 30_532_122_624
    assert plan["expert_share"] == pytest.approx(48 * 128 * 3 * 2048 * 768 / plan["parameters"])
    assert plan["quantized_share"] == pytest.approx(plan["expert_share"] * 41 / 48)
    assert nvfp4_rl(["plan", "recipes/qwen3_moe_nvfp4_rl.yaml"]) == 0
    assert ["mlp.experts.down_proj", "41-47", "bf16"] in [
        row.split()[:3] for row in capsys.readouterr().out.split("\n")
    ]
