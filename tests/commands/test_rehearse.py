import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.jobs.rehearse.fakes import first_shards, sequence_shape
from nvfp4_rl.train.packing import split
from tests import faults, forked
from tests.processes import TINY, python_command, run

MANY = ["launch.nodes=2", "launch.processes=2", "rollout.prompts=8", "rollout.release_memory=true"]
LONG_PROMPTS = "data.max_prompt_tokens=130048 rollout.max_tokens=1024"


def summary(output):
    return json.loads(output[output.index("{\n") : output.rindex("}") + 1])


def rehearsed(*settings, recipe=TINY):
    return summary(forked.nvfp4_rl("rehearse", recipe, "--json", *settings).stdout)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        "parallel.expert=auto",
        "parallel.expert=4 algorithm.name=ppo algorithm.kl=0.1 algorithm.mini_batches=2",
        "parallel.expert=4 rollout.expert_parallel=2 rollout.top_p=0.9",
    ],
)
def test_a_rank_among_twins_trains_on_a_whole_step_and_stays_exact(tmp_path, settings):
    steps = rehearsed(*MANY, f"output_dir={tmp_path}/run", *settings.split())["steps"]
    assert [(step["tokens"], step["truncated_share"], step["logprob_gap_max"]) for step in steps] == [(192, 1, 0)] * 2
    assert all(step["grad_norm"] > 0 and step["logprob_gap_tokens"] for step in steps)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "blind_spot"),
    [
        ("parallel.pipeline=2 parallel.expert=2", "later pipeline stages"),
        ("parallel.context=2", "parallel.context"),
        ("rollout.max_staleness=2", "overlap itself"),
        ("rollout.max_staleness=2 rollout.expert_parallel=2", "overlap itself"),
    ],
)
@pytest.mark.long
def test_what_one_rank_cannot_compare_is_not_called_exact(settings, blind_spot):
    result = rehearsed(*MANY, *settings.split())
    assert [(step["logprob_gap_max"], step["grad_norm"] > 0) for step in result["steps"]] == [(None, True)] * 2
    assert any(blind_spot in line for line in result["not_seen"])


def test_a_gap_fails_the_rehearsal():
    result = forked.nvfp4_rl("rehearse", TINY, before=faults.miscompute_in_the_sampler, check=False)
    assert (result.returncode, "Do not start this job" in result.stdout) == (2, True)
    assert "Step 2: weight update" in result.stdout


def test_the_flagship_needs_no_download(tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 16, "vocab_size": 99}
    small = [f"model.config.{name}={size}" for name, size in sizes.items()]
    small += ["launch.device=cpu", "launch.nodes=2", "rollout.max_tokens=2", "eval.max_tokens=4"]
    small += ["data.max_prompt_tokens=4", "trainer.micro_batch_tokens=64"]
    output = forked.nvfp4_rl("rehearse", "qwen3_moe_nvfp4_rl.yaml", *small, before=faults.cut_the_network).stdout
    assert "rank 0 of 16 with random weights: 2 layers, 16 of 128 experts in the trainer, 2 x 8 responses" in output


def test_the_flagships_rank_plays_four_samples_of_four_prompts():
    hand = first_shards(load_recipe("qwen3_moe_nvfp4_rl.yaml"))
    assert (len({piece.number for piece in hand}), [len(piece.to_play) for piece in hand]) == (4, [4] * 4)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 2000), st.integers(1, 4), st.integers(1, 4))
def test_a_prompt_is_shortened_only_where_that_fills_micro_batches(prompt_limit, response_limit, budget, groups, ranks):
    limits = [f"data.max_prompt_tokens={prompt_limit}", f"rollout.max_tokens={response_limit}"]
    step = [f"trainer.micro_batch_tokens={budget}", f"rollout.prompts={groups}", f"launch.processes={ranks}"]
    prompt, response = sequence_shape(load_recipe(TINY, [*limits, *step]))
    assert response == response_limit
    assert 0 < prompt <= prompt_limit

    def largest_micro_batch(prompt):
        inputs = prompt + response - 1
        return inputs * max(map(len, split([inputs] * 4 * groups, budget, ranks)))

    if prompt < prompt_limit:
        count, unused = divmod(budget, prompt + response - 1)
        assert unused < count
        assert largest_micro_batch(prompt) > largest_micro_batch(prompt_limit)


@pytest.mark.parametrize(
    ("recipe", "changes", "shape"),
    [
        ("qwen3_moe_nvfp4_rl.yaml", "", (513, 8192)),
        ("qwen3_235b_nvfp4_rl.yaml", "", (513, 8192)),
        ("qwen3_moe_nvfp4_rl_128k_1gpu.yaml", "", (2048, 129024)),
        ("qwen3_moe_nvfp4_rl_128k_1gpu.yaml", LONG_PROMPTS, (130048, 1024)),
        ("qwen3_moe_nvfp4_rl_128k_1gpu.yaml", f"{LONG_PROMPTS} trainer.micro_batch_tokens=131072", (130048, 1024)),
    ],
)
def test_the_lengths_that_are_rehearsed(recipe, changes, shape):
    assert sequence_shape(load_recipe(recipe, changes.split())) == shape


@pytest.mark.gpu
@pytest.mark.parametrize("ep_size", [1, 2])
def test_on_a_gpu_the_peak_includes_what_is_held_back(ep_size):
    arguments = ["rehearse", TINY, "--json", *MANY, "parallel.expert=2", "launch.device=cuda"]
    arguments.append(f"rollout.expert_parallel={ep_size}")
    result = summary(run(python_command("-m", "nvfp4_rl", *arguments)).stdout)
    assert result["memory_gib"]["card"] > result["memory_gib"]["peak"] > result["memory_gib"]["nccl"] > 3
    assert [step["logprob_gap_max"] for step in result["steps"]] == [0, 0]
