"""Parallel layouts against one process, on real processes over gloo and over NCCL."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import forked
from tests.helpers import assert_near
from tests.processes import ENVIRONMENT, python_command, records, run, train_command


def measured(folder, ranks, device, **layout):
    arguments = ("-m", "tests.train.layout_worker", json.dumps(layout), folder / "out.pt", device)
    if device == "cpu":
        forked.python(*arguments, ranks=ranks)
    else:
        run(python_command(*arguments, ranks=ranks, device=device))
    return torch.load(folder / "out.pt")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def alone(tmp_path_factory, device):
    return measured(tmp_path_factory.mktemp("alone"), 1, device)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"expert": 2}),
        pytest.param(2, {}, marks=pytest.mark.long),
        pytest.param(2, {"pipeline": 2}, marks=pytest.mark.long),
        pytest.param(4, {"expert": 2, "pipeline": 2}, marks=pytest.mark.long),
        (2, {"context": 2}),
        pytest.param(4, {"context": 2, "expert": 4}, marks=pytest.mark.long),
        pytest.param(4, {"context": 2, "pipeline": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_gradients_equal_those_of_one_process_and_the_sampler_stays_exact(alone, tmp_path, device, ranks, layout):
    # Only a key's gradient is summed over ranks in BF16. `context_worker.py` compares in FP32.
    tolerance = 0.03 if "context" in layout else 0.01
    for case, result in measured(tmp_path, ranks, device, **layout).items():
        expected = alone[case]
        assert result["loss"] == pytest.approx(expected["loss"], rel=1e-6)
        assert result["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
        assert result["gap"] == 0
        assert result["gradients"].keys() == expected["gradients"].keys()
        for name, gradient in result["gradients"].items():
            assert_near(gradient, expected["gradients"][name], tolerance)
            for of_several_calls in result.get("added up", []):
                assert_near(of_several_calls[name], gradient, tolerance)
        name = "decoder.layers.0.mlp.experts.linear_fc1.weight"
        per_expert = result["gradients"][f"{name}.lora_b" if "adapter" in case else name].view(4, -1)
        assert per_expert.any(1).tolist() == [True, True, True, False]


def test_the_norm_is_that_of_all_gradients(alone):
    for result in alone.values():
        whole = torch.cat(list(result["gradients"].values()))
        assert result["grad_norm"] == pytest.approx(whole.double().norm().item(), rel=1e-4)


def train_on_two_nodes(folder, *settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}", "--nnodes=2"]
    torchrun, job = python_command("-m", "torch.distributed.run", *meeting), train_command(folder, *settings)[1:]
    with ThreadPoolExecutor(2) as nodes:
        environment = ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
        list(nodes.map(lambda node: run([*torchrun, f"--node-rank={node}", *job], env=environment), range(2)))


@pytest.mark.long
def test_a_run_with_experts_on_two_nodes_samples_what_one_process_does(tmp_path):
    settings = ["algorithm.name=ppo", "algorithm.kl=0.1", "steps=2"]
    forked.train(tmp_path / "one", *settings, "trainer.micro_batch_tokens=1000")
    train_on_two_nodes(tmp_path / "two", *settings, "parallel.expert=2")
    one, two = (records(tmp_path / name) for name in ("one", "two"))
    for name in ("reward", "tokens", "loss", "value_loss", "entropy", "grad_norm"):
        assert two[0][name] == pytest.approx(one[0][name], rel=1e-3), name
    assert [row["logprob_gap_max"] for row in two] == [0, 0]
