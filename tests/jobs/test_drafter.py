"""Jobs with `rollout.speculation.method: drafter`."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file

from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.config.fields import GIB
from tests import forked
from tests.drafters.drafters import DFLASH, LAYERS, random_tensors, report_every_load, write_folder
from tests.helpers import assert_same_bits
from tests.hub_server import serving
from tests.processes import TINY, final_weights, records, train, without_times

ON = "rollout.speculation.method=drafter"
NAMED = "rollout.speculation.drafter"
FOR_TINY = DFLASH | {"transformer_layer_config": LAYERS | {"vocab_size": 257}}
FEW_UPDATES = "rollout.speculation.updates=2"


def drafter_of(run, file="model"):
    return load_file(max((run / "checkpoints").glob("step_????????")) / "drafter" / f"{file}.safetensors")


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert_same_bits(tensor, expected[name])


def metrics(run, *left_out):
    """The number of drafts goes by the clock, and so do the tokens a pass."""
    rows = without_times(records(run))
    return [{key: value for key, value in row.items() if key not in ("tokens_per_pass", *left_out)} for row in rows]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    forked.train(run, ON, FEW_UPDATES, "steps=2", "checkpoint.every=1")
    return run


@pytest.fixture
def halfway(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/step_00000002")
    return run


def test_the_policy_learns_the_same_without_it(unbroken, tmp_path, capsys):
    forked.train(tmp_path, "steps=2")
    assert_same_tensors(final_weights(unbroken), final_weights(tmp_path))
    assert metrics(unbroken, "drafter_loss") == metrics(tmp_path)
    assert all(row["drafter_loss"] > 0 for row in records(unbroken))
    assert nvfp4_rl(["export", str(tmp_path), str(tmp_path / "out"), "--format", "speculators"]) == 2
    assert "has no drafter" in capsys.readouterr().err


def test_it_resumes_exactly(unbroken, halfway):
    forked.train(halfway, ON, FEW_UPDATES, "steps=2", "checkpoint.every=1")
    assert metrics(halfway) == metrics(unbroken)
    for file in ("model", "optimizer-0"):
        assert_same_tensors(drafter_of(halfway, file), drafter_of(unbroken, file))


def test_plan_counts_it(capsys):
    def memory(*settings):
        settings += ("rollout.cache_tokens=106496",)
        assert nvfp4_rl(["plan", "recipes/qwen3_moe_nvfp4_rl.yaml", "--json", *settings]) == 0
        return json.loads(capsys.readouterr().out)["memory_gib"]

    plain, looked_up, drafted = (memory(f"rollout.speculation.method={name}") for name in ("none", "lookup", "drafter"))
    assert (looked_up["peak"] - plain["peak"]) * GIB == pytest.approx(106496 * 68)
    assert drafted["sampler"]["drafter_cache"] * GIB == 106496 * 2 * 2 * 4 * 128 * 2
    size = 2 * (2 * 2560 + 3 * 6144) * 2048 + 3 * 2048**2 + 2 * 151936 * 128
    assert drafted["trainer"]["drafter"] * GIB == pytest.approx(12 * size / 16, rel=1e-3)
    added = drafted["trainer"]["drafter"] + drafted["sampler"]["drafter"] + drafted["sampler"]["drafter_cache"]
    assert drafted["peak"] == pytest.approx(plain["peak"] + added)


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        (DFLASH, [], f"{NAMED}: it was made for another model: its vocab_size is 67"),
        ({}, [], "has no config.json"),
        (FOR_TINY, ["parallel.pipeline=2", "launch.processes=2"], "the last stage, which begins at 1"),
        (FOR_TINY, ["trainer.spec=transformer_engine", "rollout.exact=false"], "only trainer.spec=nvfp4_rl"),
        (FOR_TINY, [f"{NAMED}_revision=main"], "applies only to a hub name"),
    ],
)
def test_plan_refuses_one_that_cannot_run(config, settings, cause, tmp_path, capsys):
    write_folder(tmp_path, config, tensors={})
    assert nvfp4_rl(["plan", TINY, ON, f"{NAMED}={tmp_path}", *settings]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())


@pytest.mark.long
def test_eval_and_export_take_the_runs_own(unbroken, halfway, tmp_path):
    forked.nvfp4_rl("export", unbroken, tmp_path / "out", "--format", "speculators")
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), drafter_of(unbroken))
    evaluation = ["eval", TINY, f"output_dir={halfway}", ON]
    forked.nvfp4_rl(*evaluation)
    file = halfway / "checkpoints/step_00000001/drafter/model.safetensors"
    file.write_bytes(file.read_bytes()[:-2] + b"??")
    assert "drafter/model.safetensors has changed" in forked.nvfp4_rl(*evaluation, check=False).stdout


@pytest.mark.long
def test_a_resumed_run_may_drop_it_and_take_another(unbroken, halfway, tmp_path):
    forked.train(halfway, "steps=2")
    assert_same_tensors(final_weights(halfway), final_weights(unbroken))
    forked.train(halfway, "steps=3", ON, f"{NAMED}={write_folder(tmp_path / 'given', FOR_TINY)}")
    assert ["drafter_loss" in row for row in records(halfway)] == [True, False, True]
    assert_same_bits(drafter_of(halfway)["d2t"], random_tensors(FOR_TINY)["d2t"])


@pytest.mark.long
def test_one_from_the_hub_is_pinned_and_trained_beside_an_adapter(tmp_path):
    given = write_folder(tmp_path / "given", FOR_TINY)
    with serving() as hub:
        commit = hub.push("lab/drafter", {file.name: file.read_bytes() for file in given.iterdir()})
        settings = [f"launch.env.HF_ENDPOINT={hub.endpoint}", f"launch.env.HF_HOME={tmp_path}/hub"]
        train(run := tmp_path / "run", ON, f"{NAMED}=lab/drafter", "lora.rank=8", "steps=1", *settings)
    assert commit in (run / "recipe.yaml").read_text()
    assert 0 < (drafter_of(run)["fc.weight"] - random_tensors(FOR_TINY)["fc.weight"]).abs().max() < 0.01


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "samplers"),
    [
        ("rollout.prompts=1 trainer.micro_batch_tokens=8 rollout.samples=3", [0, 1]),  # one rank runs a filler
        ("parallel.pipeline=2", [0, 1]),
        ("rollout.max_staleness=1", [1]),
    ],
)
def test_on_several_ranks_it_learns_and_every_sampler_gets_it(tmp_path, settings, samplers):
    ranks = forked.start_ranks(2, tmp_path, ON, FEW_UPDATES, "steps=2", *settings.split(), before=report_every_load)
    results = forked.finish_ranks(ranks)
    saved = sum(tensor.double().sum().item() for tensor in drafter_of(tmp_path).values())
    for rank in samplers:
        first, *_, last = map(float, re.findall(r"drafter (\S+)\n", results[rank].stdout))
        assert first != pytest.approx(saved, rel=1e-9) == last
    assert all(row["drafter_loss"] > 0 and not row["logprob_gap_max"] for row in records(tmp_path))


@pytest.mark.long
@pytest.mark.parametrize("setting", ["parallel.expert=auto", "rollout.max_staleness=2"])
def test_a_rehearsal_runs_it(setting):
    many = ["launch.nodes=2", "launch.processes=2", "rollout.prompts=8"]
    output = forked.nvfp4_rl("rehearse", TINY, "--json", ON, FEW_UPDATES, *many, setting).stdout
    steps = json.loads(output[output.index("{\n") : output.rindex("}") + 1])["steps"]
    assert all(step["drafter_loss"] > 0 for step in steps)
