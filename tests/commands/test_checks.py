import subprocess
import sys

import pytest

from nvfp4_rl.commands.main import nemo_run
from nvfp4_rl.config.algorithm import TEACHER
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.jobs.checks import check_recipe, check_without_a_model

UNUSED_DRAFTER = "rollout.speculation.drafter has no effect without rollout.speculation.method=drafter."


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_recipe_passes_its_checks(caplog, path):
    corpus = [f"pretrain.data={SHIPPED}"] if "pretrain_to_rl" in path.name else []
    has_experts = check_recipe(load_recipe(path, corpus)).ffn.experts > 1
    assert has_experts != path.name.startswith("smollm2")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parallel.expert=2", "parallel.expert: expert 2 x pipeline 1 needs a multiple of 2 training ranks"),
        ("parallel.expert=3 launch.processes=3", "must divide the model's 4 experts"),
        ("parallel.pipeline=3 launch.processes=3", "must divide the model's 2 layers"),
        ("parallel.expert=most", "parallel.expert: expected a positive whole number or 'auto', not 'most'"),
        ("eval.max_tokens=5000", "eval.max_tokens: sequences reach 5120 tokens"),
        ("eval.max_tokens=500 rollout.cache_tokens=300", "the longest sequence of an evaluation, 620 tokens"),
        ("data.revision=v1", "data.revision: applies only to a hub name in data.path"),
        ("launch.env.MY-NAME=1", "'MY-NAME' is not the name of an environment variable"),
        ("launch.slurm.sbatch.nodes=4", "'nodes' follows from launch.nodes"),
        ("launch.slurm.srun.n=4", "expected an option's long name"),
        (r'launch.slurm.sbatch.comment="a\nb"', "expected one line"),
        ("launch.nodes=2", "the local executor has one node"),
        ("precision.activation_scale=tensor", "Set it to token. Or set rollout.exact=false."),
        ("rollout.precision=bf16", "rollout.precision: a sampler with its own policy cannot be exact"),
        ("rollout.max_staleness=1 rollout.sampler_ranks=1", "Raise launch.processes"),
        ("sft.data=generated:addition", "sft.data: SFT also needs sft.steps"),
        ("rollout.keep_cache=true", "rollout.keep_cache: no sequence outlasts an update"),
        ("rollout.keep_cache=true rollout.max_staleness=1 rollout.release_memory=true", "frees the cache"),
        ("parallel.context=2", "parallel.context: must divide the training ranks of each pipeline stage, 1"),
        ("trainer.offload_activations=true", "moves what trainer.recompute keeps"),
        ("rollout.samples=1", "at least 2"),
        ("rollout.max_tokens=5000", "the model has 4096 positions"),
        ("model.freeze=[lm_haed]", "model.freeze[0]: 'match: lm_haed' matches nothing. The nearest names are lm_head"),
        ("model.freeze=['*']", "nothing is left to train"),
        ("model.config.rope_scaling.type=dynamic model.config.rope_scaling.factor=4.0", "rope_type is 'dynamic'"),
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


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ("lora.alpha=3", ["lora.alpha has no effect without lora.rank: whole weights are trained."]),
        ("rollout.max_in_flight=99", ["rollout.max_in_flight has no effect without rollout.max_staleness."]),
        ("rollout.max_in_flight=99 rollout.max_staleness=0", []),
        ("rollout.max_in_flight=99 rollout.max_staleness=1", []),
        ("algorithm.teacher.weight=2", ["algorithm.teacher.weight has no effect without algorithm.teacher.path."]),
        ("algorithm.teacher.precision=fp8", [f"algorithm.teacher.precision has no effect without {TEACHER}."]),
        ("rollout.speculation.drafter=a/b", [UNUSED_DRAFTER]),
        ("rollout.speculation.drafter=a/b rollout.speculation.method=lookup", [UNUSED_DRAFTER]),
        ("rollout.speculation.drafter=a/b rollout.speculation.method=none", []),
        ("sft.data=generated:addition sft.steps=0", []),
    ],
)
def test_a_key_without_effect_is_named_once_unless_it_was_turned_off(caplog, tmp_path, settings, warnings):
    recipe = load_recipe("quickstart.yaml", [f"output_dir={tmp_path}", *settings.split()])
    check_without_a_model(recipe, training=True)
    check_recipe(recipe)
    assert caplog.messages == warnings


def test_the_flagship_on_a_small_machine_says_what_it_needs_without_importing_torch():
    program = (
        "import sys; from nvfp4_rl.commands.main import nemo_run; "
        "status = nemo_run(['launch', 'recipes/qwen3_moe_nvfp4_rl.yaml']); "
        "print(status, sorted({'torch', 'megatron', 'nemo_run', 'huggingface_hub'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env={"PATH": ""})
    assert result.stdout == "2 []\n"
    assert "needs 2 x 8 GPUs" in result.stderr
    assert "recipes/quickstart.yaml" in result.stderr
