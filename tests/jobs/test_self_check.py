import json

import pytest

from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.self_check import check_run
from tests import faults, forked
from tests.processes import train

SHORT = ["steps=2", "rollout.max_tokens=4", "model.config.num_hidden_layers=2"]
CHECKS = {"cpu": 5, "cuda": 6}  # only a GPU has a driver to give memory back to


def test_the_self_check_passes_on_two_ranks(tmp_path, device):
    settings = [*SHORT, "parallel.expert=2", f"launch.device={device.type}"]
    if device.type == "cpu":
        ranks = forked.finish_ranks(forked.start_ranks(2, tmp_path, *settings, recipe="self_check.yaml"))
        output = "".join(rank.stdout for rank in ranks)
    else:
        output = train(tmp_path, *settings, recipe="self_check.yaml", ranks=2, device="cuda").stdout
    print(output)
    assert output.count("Self-check passed") == CHECKS[device.type]
    assert "in an all-to-all among 2 training ranks" in output
    assert ("NCCL took" in output) == (device.type == "cuda")
    assert not list(tmp_path.glob("*checkpoints"))


@pytest.mark.long
def test_it_passes_with_only_the_experts_trained_and_again_in_the_same_folder(tmp_path):
    frozen = "model.freeze=['*norm', '*self_attn', '*mlp.gate', '*embed_tokens', lm_head]"
    for _ in range(2):
        output = forked.train(tmp_path, *SHORT, "launch.device=cpu", frozen, recipe="self_check.yaml").stdout
        assert "all 4 trained weights changed, 4 of experts" in output


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (faults.miscompute_in_the_sampler, "the largest gap"),
        (faults.lose_the_experts_gradients, "stayed the same, such as model.layers.0.mlp.experts"),
        (faults.never_refresh, "the packed bytes of model.layers.0.mlp.experts"),
        (faults.forget_the_optimizer, "a checkpoint did not give back"),
    ],
)
@pytest.mark.long
def test_the_self_check_finds(tmp_path, fault, finding):
    result = forked.train(tmp_path, *SHORT, "launch.device=cpu", recipe="self_check.yaml", before=fault, check=False)
    assert result.returncode == 2
    assert finding in result.stdout.partition("self-check failed")[2]


def test_a_step_without_an_update_fails_it(tmp_path):
    good = {"logprob_gap_max": 0, "logprob_gap_tokens": 9, "grad_norm": 1, "lr": 1, "skipped_updates": 0}
    (tmp_path / "metrics.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | {'grad_norm': 0})}\n")
    with pytest.raises(UserError, match=r"self-check failed.*1 of 2 steps"):
        check_run(tmp_path)
