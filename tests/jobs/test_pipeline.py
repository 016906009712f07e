"""SFT, teachers and hooks in whole jobs."""

import json
import os
import signal
import sys
from functools import partial

import pytest
import torch
import transformers

from tests import forked
from tests.data.files import SUMS, write
from tests.helpers import assert_same_bits
from tests.models import LLAMA, reference_model
from tests.processes import final_weights, records, stored_tensors, without_times

CHATS = [{"prompt": f"{number}+1=", "completion": str(number + 1)} for number in range(40)]
ADAPTER = ["lora.rank=4", "algorithm.kl=0.1"]


def with_sft(folder):
    data = write(folder / "chats.jsonl", CHATS)
    return [f"sft={{data: {data}, steps: 4, batch_size: 6, checkpoint_every: 2, optimizer: {{lr: 3e-3}}}}"]


def die_before(name):
    def audit(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(name):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def exported_folder(run):
    forked.nvfp4_rl("export", run, run / "export", "--format", "bf16")
    return run / "export"


def exported(run):
    return transformers.AutoModelForCausalLM.from_pretrained(exported_folder(run), dtype=torch.float32)


@pytest.mark.parametrize("more", [["sft.precision=nvfp4_rl"], pytest.param(ADAPTER, marks=pytest.mark.long)])
@pytest.mark.long
def test_from_sft_through_rl_to_an_export_with_a_kill_in_each_stage(tmp_path, more):
    settings = [*with_sft(tmp_path), *more, "pretrain.steps=2", "pretrain.checkpoint_every=1"]
    settings += ["steps=2", "checkpoint.every=1"]
    forked.train(unbroken := tmp_path / "unbroken", *settings)
    run = tmp_path / "run"
    for name in ("pretrained", "finetuned", "checkpoints/step_00000002"):
        assert forked.train(run, *settings, before=partial(die_before, name), check=False).returncode == -signal.SIGKILL
    assert f"Resuming from {run}/checkpoints/step_00000001" in forked.train(run, *settings).stdout
    for log in ("pretrain", "sft", "metrics", "eval"):
        assert without_times(records(run, log)) == without_times(records(unbroken, log))
    for actual, expected in zip(exported(run).parameters(), exported(unbroken).parameters(), strict=True):
        assert_same_bits(actual, expected)
    first, *_, last = records(run, "sft")
    assert last["held_out_loss"] < first["held_out_loss_before"]
    assert {step["logprob_gap_max"] for step in records(run)} == {0}
    assert records(run)[0].get("kl", 0) == 0  # the reference is what SFT made


@pytest.mark.parametrize("more", [[], pytest.param(["lora.rank=4", "pretrain.steps=1"], marks=pytest.mark.long)])
def test_sft_alone_exports_a_model_with_its_held_out_loss(tmp_path, more):
    held_out = write(tmp_path / "held_out.jsonl", CHATS[:1])
    settings = [*with_sft(tmp_path), *more, f"sft.eval_data={held_out}", "steps=0", "data.path=null", "precision=bf16"]
    forked.train(run := tmp_path / "run", *settings)
    model = exported(run)
    tokens = transformers.AutoTokenizer.from_pretrained(run / "export")("0+1=1<|end|>", return_tensors="pt").input_ids
    expected = model(tokens, labels=tokens.where(torch.arange(6) >= 4, -100)).loss.item()
    assert records(run, "sft")[-1]["held_out_loss"] == pytest.approx(expected, rel=0.02)
    assert not (run / "metrics.jsonl").exists()


def test_sft_on_rls_file_leaves_its_held_out_problems_out(tmp_path):
    data = write(tmp_path / "sums.jsonl", SUMS)
    settings = [f"sft={{data: {data}, steps: 2, batch_size: 10, holdout: 0}}", f"data.path={data}", "data.holdout=0.2"]
    output = forked.train(run := tmp_path / "run", *settings, "steps=1").stdout
    assert "Left 4 chats out of SFT" in output and "SFT on 16 chats" in output and "not held out" not in output
    assert "trained_problems" not in forked.nvfp4_rl("eval", run / "recipe.yaml").stdout
    seen_too = forked.nvfp4_rl("eval", run / "recipe.yaml", f"data.eval_path={data}", "eval.prompts=null").stdout
    assert json.loads(seen_too.splitlines()[-1])["trained_problems"] == 16  # RL's 4 are among them


@pytest.mark.long
def test_problems_that_are_held_out_only_after_sft_are_named(tmp_path):
    data = write(tmp_path / "sums.jsonl", SUMS)
    sft = f"sft={{data: {data}, steps: 2, batch_size: 10, holdout: 0}}"
    forked.train(run := tmp_path / "run", sft, "steps=0", "data.path=null")
    rl = [f"data.path={data}", "data.holdout=0.2", "steps=1"]
    warning = f"4 of the 4 problems in the evaluation are not held out: they were in SFT's data in {run}."
    assert warning in forked.train(tmp_path / "other", f"model.path={run}", *rl).stdout
    assert warning in forked.train(tmp_path / "third", f"model.path={tmp_path}/other", *rl).stdout
    assert warning in forked.train(run, sft, *rl).stdout
    assert not list(exported_folder(run).glob("*questions*"))


@pytest.mark.long
def test_a_branch_in_the_middle_of_sft_knows_what_was_taught_before(tmp_path):
    data = write(tmp_path / "sums.jsonl", SUMS)
    settings = [f"sft={{data: {data}, steps: 3, batch_size: 10, holdout: 0, checkpoint_every: 2}}", "data.path=null"]
    forked.train(run := tmp_path / "run", *settings, "steps=0", before=partial(die_before, "finetuned"), check=False)
    rl = [f"data.path={data}", "data.holdout=0.2", "steps=1", "sft.steps=4"]
    assert "4 of the 4 problems in the evaluation are not" in forked.nvfp4_rl("branch", run, tmp_path / "b", *rl).stdout


@pytest.mark.long
def test_sensitivity_measures_what_sft_made(tmp_path):
    forked.train(run := tmp_path / "run", *with_sft(tmp_path), "steps=0", "data.path=null", "pretrain.steps=1")
    options = ["data.path=generated:addition", "--prompts", 2, "-o", tmp_path / "overrides.yaml"]
    assert f"Measuring {run}/finetuned" in forked.nvfp4_rl("sensitivity", run, *options).stdout


@pytest.mark.long
def test_two_ranks_have_one_ranks_sft_loss(tmp_path):
    settings = [*with_sft(tmp_path), "steps=1"]
    forked.train(tmp_path / "one", *settings)
    forked.finish_ranks(forked.start_ranks(2, tmp_path / "two", *settings, "parallel.pipeline=2"))
    one, two = ([step["loss"] for step in records(tmp_path / name, "sft")] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=0.01)


@pytest.fixture(scope="module")
def dense_teacher(tmp_path_factory):
    reference_model(LLAMA | {"vocab_size": 260}).save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    return [f"algorithm.teacher.path={folder}", "data.reward=none", "rollout.samples=1", "eval.temperature=1"]


def test_a_teacher_alone_teaches(tmp_path, dense_teacher):
    keeping = ["eval.every=6", "checkpoint.keep_best=teacher_kl"]
    said = forked.train(tmp_path, *dense_teacher, *keeping, "algorithm.teacher.precision=nvfp4_rl", "steps=6").stdout
    before, after = (each["teacher_kl"] for each in records(tmp_path, "eval"))
    assert after < 0.9 * before
    assert f"The best checkpoint by teacher_kl is {tmp_path}/checkpoints/step_00000006" in said
    forked.nvfp4_rl("report", tmp_path, "-o", page := tmp_path / "report.html")
    assert f"{before:.3f} → {after:.3f}" in page.read_text()
    assert {step["logprob_gap_max"] for step in records(tmp_path)} == {0}


@pytest.mark.long
@pytest.mark.parametrize("change", ["rollout.temperature=2", "algorithm.teacher.precision.activations=bf16"])
def test_a_kl_is_not_compared_with_one_that_meant_something_else(tmp_path, dense_teacher, change):
    settings = [*dense_teacher, "algorithm.teacher.precision=nvfp4_rl"]
    forked.train(tmp_path, *settings, "steps=1")
    said = forked.train(tmp_path, *settings, "steps=2", change).stdout
    assert f"Held-out teacher_kl: {records(tmp_path, 'eval')[-1]['teacher_kl']:.4g} after 2 steps" in said


@pytest.mark.long
@pytest.mark.parametrize("layout", ["parallel.expert=2", "parallel.pipeline=2", "rollout.max_staleness=1"])
def test_two_ranks_have_one_ranks_teacher_kl(tmp_path, dense_teacher, layout):
    forked.train(tmp_path / "one", *dense_teacher, "steps=2")
    forked.finish_ranks(forked.start_ranks(2, tmp_path / "two", *dense_teacher, "steps=2", layout))
    one, two = (records(tmp_path / name, "eval")[0]["teacher_kl"] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)
    assert records(tmp_path / "two")[0]["grad_norm"] > 0


@pytest.mark.long
def test_the_unquantized_start_teaches_the_same_with_an_adapter_and_after_a_resume(tmp_path):
    settings = ["algorithm.teacher.path=unquantized", "data.reward=none", "pretrain.steps=2"]
    forked.train(tmp_path / "whole", *settings, "steps=2")
    forked.train(tmp_path / "adapter", *settings, "steps=2", "lora.rank=4")
    whole, adapter = (records(tmp_path / name)[0]["teacher_kl"] for name in ("whole", "adapter"))
    assert whole > 0 and adapter == pytest.approx(whole, rel=0.05)
    for steps in (1, 2):
        forked.train(tmp_path / "resumed", *settings, f"steps={steps}")
    assert without_times(records(tmp_path / "resumed")) == without_times(records(tmp_path / "whole"))


def test_a_teacher_with_other_tokens_is_refused(tmp_path):
    reference_model(LLAMA).save_pretrained(tmp_path / "teacher")
    result = forked.train(tmp_path / "run", f"algorithm.teacher.path={tmp_path}/teacher", check=False)
    assert "algorithm.teacher.path: it needs the policy's tokenizer of 257 tokens, and has 67." in result.stdout


def test_hooks_in_a_file_reach_the_weights(tmp_path):
    (tmp_path / "hooks.py").write_text(
        "def loss(logprobs, columns):\n    return -logprobs * (columns['advantage'] - 7)\n"
        "def seven(rewards):\n    return [7] * len(rewards)\n"
    )
    hooks = [f"algorithm.loss={tmp_path}/hooks.py:loss", f"algorithm.advantage={tmp_path}/hooks.py:seven"]
    forked.train(run := tmp_path / "run", *hooks, "steps=1", "pretrain.steps=1", "optimizer.weight_decay=0")
    [step] = records(run)
    assert (step["grad_norm"], step["changed_codes_share"], step["trained_tokens"]) == (0, 0, step["tokens"])
    start = stored_tensors(run / "pretrained")
    for name, tensor in final_weights(run).items():
        assert_same_bits(tensor, start[name])
    assert json.loads((run / "groups/step_00000001.jsonl").read_text().splitlines()[0])["advantage"] == 7
