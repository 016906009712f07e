import json

import pytest

from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.families.weights import stage_of_each_layer
from tests import forked
from tests.processes import TINY

FLAGSHIP = "recipes/qwen3_moe_nvfp4_rl.yaml"


@pytest.fixture
def plan(capsys):
    def plan(*settings, recipe=FLAGSHIP):
        assert nvfp4_rl(["plan", recipe, "--json", *settings]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_the_flagships_formats(plan, capsys):
    result = plan()
    assert result["parameters"] == 30_532_122_624
    assert result["expert_share"] == pytest.approx(48 * 128 * 3 * 2048 * 768 / result["parameters"])
    assert result["quantized_share"] == pytest.approx(result["expert_share"] * 41 / 48)
    assert nvfp4_rl(["plan", FLAGSHIP]) == 0
    text = capsys.readouterr().out
    assert ["mlp.experts.down_proj", "41-47", "bf16"] in [row.split()[:3] for row in text.split("\n")]
    assert "It fits a card of 79 GiB" in text


def test_the_flagship_keeps_its_experts_in_a_node_and_has_room_to_spare(plan):
    result = plan()
    assert (result["layout"]["expert"], result["fits"], result["fits_with"]) == (8, True, {})
    assert result["memory_gib"]["peak"] <= 79 - 3
    per_token = 48 * 2 * 4 * 128 * 2
    assert result["memory_gib"]["sampler"]["cache"] * 2**30 >= (4 * 2048 + 12 * 8192) * per_token
    assert result["disk_gib"]["peak"] * 2**30 == pytest.approx(3 * 14 * (30_532_122_624 + 147_960_320))  # drafter
    assert result["memory_gib"]["host_per_node"] * 2**30 > 12 * 30_532_122_624 / 2


def test_offload_counts_what_pinning_rounds_up(plan):
    """A rehearsal of one of the eight ranks took 68.3 GiB of the host's memory."""
    per_rank = plan("launch.nodes=1", "optimizer.offload=true")["memory_gib"]["host_per_node"] / 8
    assert 68.3 <= per_rank <= 68.3 * 1.05


@pytest.mark.parametrize(
    ("settings", "expert"),
    [
        ("launch.nodes=1", 8),
        ("launch.processes=6", 2),
        ("launch.nodes=1 parallel.pipeline=2", 4),
        ("rollout.max_staleness=1 rollout.sampler_ranks=4", 4),
    ],
)
def test_auto_takes_the_most_expert_ranks_that_a_node_has(plan, settings, expert):
    assert plan(*settings.split())["layout"]["expert"] == expert


def test_auto_keeps_the_layout_that_a_run_was_saved_under(plan, tmp_path):
    for rank in forked.start_ranks(2, tmp_path, "steps=1"):
        rank.finish()
    auto = ["parallel.expert=auto", "launch.processes=2"]
    assert plan(*auto, recipe=TINY)["layout"]["expert"] == 2
    assert plan(*auto, f"output_dir={tmp_path}", recipe=TINY)["layout"]["expert"] == 1


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ("launch.nodes=1", {"optimizer.offload", "launch.env.OMP_NUM_THREADS"}),
        ("rollout.release_memory=false", {"rollout.release_memory"}),
        ("trainer.recompute=false", {"trainer.recompute"}),
        ("parallel.expert=1", {"parallel.expert"}),
        ("launch.nodes=1 launch.processes=1", {"launch.nodes"}),
    ],
)
def test_what_plan_advises_fits_and_none_of_it_is_needless(plan, settings, keys):
    given = dict(setting.split("=") for setting in settings.split())

    def fits(advice):
        return plan(*(f"{key}={value}" for key, value in (given | advice).items()))["fits"]

    advice = plan(*settings.split())["fits_with"]
    assert keys <= advice.keys()
    assert fits(advice)
    for needed in advice.keys() - {"launch.env.OMP_NUM_THREADS"}:
        if needed != "launch.nodes":  # the other advice may be invalid without it
            assert not fits({key: value for key, value in advice.items() if key != needed})


def test_a_card_that_cannot_hold_the_sampler_gets_no_advice(plan):
    result = plan("launch.gpu_memory=12")
    assert (result["fits"], result["fits_with"]) == (False, None)


@pytest.mark.parametrize("name", ["qwen3_moe_bf16_rl", "qwen3_235b_nvfp4_rl", "deepseek_v3_nvfp4_rl"])
def test_the_larger_recipes_fit_and_only_by_sharing_the_samplers_experts(plan, name):
    assert plan(recipe=f"{name}.yaml")["fits"]
    assert "rollout.expert_parallel" in plan("rollout.expert_parallel=1", recipe=f"{name}.yaml")["fits_with"]


@pytest.mark.parametrize(
    "name", ["qwen3_moe_nvfp4_rl_128k", "qwen3_moe_nvfp4_rl_128k_1gpu", "qwen3_5_moe_nvfp4_rl_128k"]
)
def test_the_long_recipes_fit_and_only_by_sharing_or_offloading_activations(plan, name):
    assert plan(recipe=f"{name}.yaml")["fits"]
    assert not plan("parallel.context=1", "trainer.offload_activations=false", recipe=f"{name}.yaml")["fits"]


@pytest.mark.parametrize("model", ["qwen3_moe", "qwen3_5_moe", "gpt_oss"])
def test_the_recipes_for_one_gpu_still_fit_with_staleness(plan, model):
    recipe = f"{model}_nvfp4_rl_1gpu.yaml"
    usual = plan("rollout.max_staleness=2", recipe=recipe)
    larger = plan("rollout.max_staleness=2", "rollout.max_in_flight=8", recipe=recipe)
    assert usual["fits"]
    assert (usual["full_sequences"]["count"], larger["full_sequences"]["count"]) == (26, 64)


def test_qwen3_235b_can_fit_128k_tokens_on_its_gpus_if_they_are_h200s(plan):
    yarn = "model.config.rope_scaling={rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}"
    long = [yarn, "rollout.max_tokens=129024", "launch.gpu_memory=139"]
    advice = plan(*long, recipe="qwen3_235b_nvfp4_rl.yaml")["fits_with"]
    assert "launch.nodes" not in advice
    result = plan(*long, *(f"{key}={value}" for key, value in advice.items()), recipe="qwen3_235b_nvfp4_rl.yaml")
    assert result["fits"]
    assert result["full_sequences"]["count"] == advice["rollout.cache_tokens"] // 131072


@pytest.mark.parametrize("own", [[], ["rollout.precision=nvfp4_rl"]])
def test_it_says_how_many_more_long_sequences_an_fp8_cache_holds_in_the_same_memory(plan, own):
    recipe = "qwen3_moe_nvfp4_rl_128k.yaml"
    before = plan(*own, recipe=recipe)
    after = plan(*own, *(f"{key}={value}" for key, value in before["fp8_cache"]["settings"].items()), recipe=recipe)
    assert (before["full_sequences"]["count"], before["fp8_cache"]["count"]) == (2, after["full_sequences"]["count"])
    assert 0 <= before["memory_gib"]["peak"] - after["memory_gib"]["peak"] < 0.01
    assert after["fp8_cache"] is plan()["fp8_cache"] is None


def test_the_larger_models_have_their_published_sizes_and_deepseek_caches_only_latents(plan):
    assert plan(recipe="qwen3_235b_nvfp4_rl.yaml")["parameters"] == pytest.approx(235e9, rel=1e-3)
    deepseek = plan("rollout.cache_tokens=65536", recipe="deepseek_v3_nvfp4_rl.yaml")
    assert deepseek["parameters"] == pytest.approx(671e9, rel=1e-3)
    assert deepseek["memory_gib"]["sampler"]["cache"] * 2**30 == 65536 * 61 * (512 + 64) * 2


@pytest.mark.parametrize("ep_size", [1, 8])
def test_a_deepseek_job_that_would_be_refused_fails_its_plan(ep_size):
    settings = ["megatron.num_layers_in_first_pipeline_stage=4", f"rollout.expert_parallel={ep_size}"]
    assert nvfp4_rl(["plan", "deepseek_v3_nvfp4_rl.yaml", *settings]) == 2


@pytest.mark.parametrize(
    ("settings", "groups", "channels"),
    [
        ("", 4, 7 * 16 + 7 * 2),
        ("launch.env.NCCL_MAX_P2P_NCHANNELS=64", 4, 7 * 32 + 7 * 2),
        ("launch.env.NCCL_MAX_P2P_NCHANNELS=12 launch.nodes=1", 2, 7 * 16),
        ("rollout.expert_parallel=4", 5, 7 * 16 + 7 * 2 + 3 * 16),
        ("parallel.expert=16", 2, 7 * 2),
        ("rollout.max_staleness=1 rollout.sampler_ranks=8", 3, 7 * 16),
        ("launch.nodes=1 launch.processes=1", 0, 0),
    ],
)
def test_nccl_is_allowed_buffers_for_each_group_and_each_peer_of_an_all_to_all(plan, settings, groups, channels):
    assert plan(*settings.split())["memory_gib"]["runtime"]["nccl"] == 0.75 * groups + channels * 12 / 1024


def test_uneven_pipeline_stages():
    assert stage_of_each_layer(7, 3, {"num_layers_in_first_pipeline_stage": 1}) == [0, 1, 1, 1, 2, 2, 2]
    ends = {"num_layers_in_first_pipeline_stage": 1, "num_layers_in_last_pipeline_stage": 3}
    assert stage_of_each_layer(4, 2, ends) == [0, 1, 1, 1]
    assert stage_of_each_layer(2, 1, {}) == [0, 0]
