"""`nvfp4_rl.Policy`, with real ranks."""

import re
import signal
import threading

import psutil
import pytest
import torch
import transformers

import nvfp4_rl
from tests import forked
from tests.helpers import assert_near, assert_same_bits
from tests.models import DENSE, reference_model
from tests.processes import HANG_SECONDS, ROOT, TINY, final_weights, python_command, run, stored_tensors


def likelihood(logprobs, columns):
    return -logprobs * columns["weight"]


def ranks():
    return [child for child in psutil.Process().children() if "nvfp4_rl.api.rank" in child.cmdline()]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def policy(request, tmp_path_factory):
    def length(response, answer):
        return 1 / (answer != "fail") * len(response)

    settings = f"output_dir={tmp_path_factory.mktemp('policy')}", f"launch.device={request.param}"
    with nvfp4_rl.Policy(TINY, *settings, reward=length) as opened:
        yield opened


def test_an_update_raises_what_it_rewards_and_the_sampler_follows(policy):
    [sampled] = policy.sample(["2+2="], samples=8, max_tokens=16)
    responses = sorted(sampled, key=lambda each: len(each.tokens))[-4:]  # a random model may stop early
    assert [len(each.tokens) for each in responses] == [len(each.logprobs) for each in responses] == [16] * 4
    assert len({each.text for each in responses}) == 4
    batch = [each.example(weight=1) for each in responses]
    assert [each.tolist() for each in policy.logprobs(batch)] == [each.logprobs for each in responses]
    metrics = policy.forward_backward(batch, likelihood)
    assert metrics["loss"] == pytest.approx(-sum(sum(each.logprobs) for each in responses))
    assert (metrics["tokens"], metrics["logprob_gap_max"]) == (64, 0)
    step = policy.step
    policy.optim_step(lr=1e-3)
    assert policy.step == step + 1
    assert all(now.sum() > sum(each.logprobs) for now, each in zip(policy.logprobs(batch), responses, strict=True))
    assert policy.forward_backward(batch, likelihood)["logprob_gap_max"] is None
    [[fresh]] = policy.sample([[{"role": "user", "content": "3+3="}]])
    assert policy.forward_backward([fresh.example(weight=1)], likelihood)["logprob_gap_max"] == 0
    policy.optim_step(lr=0)


def test_calls_add_up_and_a_failure_or_an_interrupt_drops_the_gradient(policy, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    [responses] = policy.sample(["1+1="], samples=2)
    first, second = (each.example(weight=range(len(each.tokens))) for each in responses)
    policy.forward_backward([first, second], likelihood)
    together = policy.optim_step(lr=0)["grad_norm"]

    def interrupted(logprobs, columns):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert was_caught.wait(HANG_SECONDS)
        return likelihood(logprobs, columns)

    was_caught = threading.Event()
    for loss, error in [(lambda *_: 1 / 0, ZeroDivisionError), (interrupted, KeyboardInterrupt)]:
        was_caught.clear()
        policy.forward_backward([first], likelihood)
        with pytest.raises(error, match="The gradient since the last optim_step is dropped"):
            policy.forward_backward([second], loss)
        was_caught.set()
        with pytest.raises(nvfp4_rl.UserError, match="there is no gradient"):
            policy.optim_step()
    for example in (first, second):
        policy.forward_backward([example], likelihood)
    assert policy.optim_step(lr=0)["grad_norm"] == pytest.approx(together, rel=1e-2)


def test_play_rewards_with_the_scripts_function_and_goes_on_after_it_fails(policy):
    with pytest.raises(nvfp4_rl.UserError, match="ZeroDivisionError"):
        policy.play([nvfp4_rl.Problem("1+1=", "fail"), policy.problems[0]], samples=2)
    groups = policy.play(policy.held_out[:2], samples=3)
    assert [[each.reward for each in group] for group in groups] == [[len(each.text) for each in g] for g in groups]
    assert [each.sample for each in groups[1]] == [0, 1, 2]


def test_a_wrong_call_names_its_cause_and_harms_nothing(policy, tmp_path):
    [[response]] = policy.sample(["1+1="], temperature=0)
    example = response.example(weight=1)
    (tmp_path / "notes.txt").touch()
    calls = {
        "`prompts` must be a list": lambda: policy.sample("1+1="),
        "For one chat, pass [messages]": lambda: policy.sample([{"role": "user", "content": "1+1="}]),
        "a prompt is empty": lambda: policy.sample([""]),
        "`samples` must be a positive whole number": lambda: policy.sample(["1"], samples=0),
        "may have 126 tokens, too few for max_tokens=126": lambda: policy.sample(["1"], max_tokens=126),
        "one for each of the 6 tokens": lambda: response.example(weight=[1, 2]),
        "'weight' must be a number": lambda: response.example(weight="1"),
        "'weight' must be finite": lambda: response.example(weight=torch.tensor(torch.nan)),
        "gives the column 'old' itself": lambda: response.example(old=0),
        "the batch is empty": lambda: policy.forward_backward([], likelihood),
        "a batch holds what `example` returns": lambda: policy.forward_backward([response], likelihood),
        "example 1 lacks the column 'weight'": lambda: policy.forward_backward([example, response.example()], max),
        "one value for each of the 6 tokens": lambda: policy.forward_backward([example], lambda each, _: each.sum()),
        "a loss cannot call the policy": lambda: policy.forward_backward([example], lambda *_: policy.step),
        "`lr` must be a number of at least 0": lambda: policy.optim_step(lr=-1),
        "exists. Name a new folder": lambda: policy.save(tmp_path),
    }
    for cause, call in calls.items():
        with pytest.raises(nvfp4_rl.UserError, match=re.escape(cause)):
            call()
    assert policy.sample(["1+1="], temperature=0)[0][0].tokens == response.tokens


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["launch.processes=2"],
        ["launch.processes=2", "parallel.pipeline=2"],
        pytest.param(["launch.device=cuda"], marks=pytest.mark.gpu),
    ],
)
def test_a_loss_over_sequences_has_transformers_gradient(tmp_path, layout):
    """With a large epsilon and rate, Adam's first update is minus the gradient."""
    reference = reference_model(DENSE | {"vocab_size": 257})
    reference.save_pretrained(tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text(
        "output_dir: run\nprecision: bf16\nmodel: {path: model, tokenizer: bytes}\nlaunch: {device: cpu}\n"
        "data: {chat_template: false, max_prompt_tokens: 32}\nrollout: {max_tokens: 8}\n"
        "trainer: {micro_batch_tokens: 16}\noptimizer: {lr: 1e4, eps: 1e4, weight_decay: 0, clip_grad: 0}"
    )

    def loss(logprobs, columns):
        sums = logprobs.new_zeros(len(logprobs)).index_add(0, columns["sequence"], logprobs)
        return (sums[columns["sequence"]] / 8).square()

    pairs = [("Hi", "there"), ("2+2=", "4"), ("Why?", "Because")]
    with nvfp4_rl.Policy(tmp_path / "recipe.yaml", f"output_dir={tmp_path}/run", *layout) as policy:
        chats = [[nvfp4_rl.Message("user", asked), nvfp4_rl.Message("assistant", said)] for asked, said in pairs]
        metrics = policy.forward_backward(map(policy.example, chats), loss)
        policy.optim_step()
        policy.save()
    forked.nvfp4_rl("export", tmp_path / "run", tmp_path / "export", "--format", "bf16")
    tokenizer, total = transformers.AutoTokenizer.from_pretrained(tmp_path / "export"), 0
    for asked, said in pairs:
        tokens = tokenizer(f"{asked}{said}<|end|>", return_tensors="pt").input_ids[0]
        logprobs = (
            reference(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[len(asked) - 1 :, 0]
        )
        total += loss(logprobs, {"sequence": torch.zeros(len(logprobs), dtype=torch.long)}).sum()
    total.backward()
    assert metrics["loss"] == pytest.approx(total.item(), rel=5e-3)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype=torch.float32)
    for before, after in zip(reference.parameters(), trained.parameters(), strict=True):
        assert_near(before - after, before.grad, 0.04)


def steps_until(policy, last):
    while policy.step < last:
        seats = [each for group in policy.play(policy.problems[:2], samples=2) for each in group]
        metrics = policy.forward_backward([each.example(weight=each.reward - 0.5) for each in seats], likelihood)
        assert (metrics["logprob_gap_max"], {each.seat for each in seats}) == (0, {"first", "second"})
        policy.optim_step()
    return policy.save()


@pytest.mark.long
def test_a_new_policy_goes_on_bit_for_bit_after_a_rank_is_killed(tmp_path):
    def game(problem, rng):
        for seat in ("first", "second", "first"):
            yield nvfp4_rl.Turn(problem.prompt, seat)
        return {"first": 1.0, "second": 0.0}

    settings = ["launch.processes=2", "parallel.expert=2", "rollout.top_k=50", "data.concurrency=2"]
    others = ranks()
    with nvfp4_rl.Policy(TINY, f"output_dir={tmp_path}/run", *settings, environment=game) as policy:
        steps_until(policy, 1)
        steps_until(policy, 2).rename(unbroken := tmp_path / "unbroken")
        [second] = [rank for rank in ranks() if rank not in others and rank.environ()["RANK"] == "1"]
        second.kill()
        with pytest.raises(nvfp4_rl.Outage, match="rank 1 was killed by SIGKILL"):
            policy.sample(["1"])
        assert ranks() == others
        with pytest.raises(nvfp4_rl.UserError, match="closed, or its job has failed"):
            policy.sample(["1"])
    with nvfp4_rl.Policy(TINY, f"output_dir={tmp_path}/run", *settings, environment=game) as policy:
        assert policy.step == 1
        steps_until(policy, 2)
    expected = stored_tensors(unbroken / "weights")
    for name, tensor in final_weights(tmp_path / "run").items():
        assert_same_bits(tensor, expected[name])


@pytest.mark.long
def test_a_built_in_run_is_opened_and_not_written_to(tmp_path):
    forked.train(trained := tmp_path / "run", "steps=1")
    with nvfp4_rl.Policy(trained / "recipe.yaml") as policy:
        assert policy.step == 1
        with pytest.raises(nvfp4_rl.UserError, match="an earlier Policy of this program still has"):
            nvfp4_rl.Policy(trained / "recipe.yaml")
        with pytest.raises(nvfp4_rl.UserError, match="is a run of the built-in loop"):
            policy.save()
        policy.save(tmp_path / "mine")
    forked.nvfp4_rl("branch", tmp_path / "mine", tmp_path / "branch", "steps=2")
    forked.train(trained, "steps=2")


@pytest.mark.gpu
def test_on_a_gpu_a_new_policy_is_the_one_that_was_saved(tmp_path):
    settings = f"output_dir={tmp_path}", "launch.device=cuda"
    with nvfp4_rl.Policy(TINY, *settings) as policy:
        batch = [each.example(weight=1) for each in policy.sample(["2+2="], samples=4)[0]]
        before = torch.cat(policy.logprobs(batch))
        policy.forward_backward(batch, likelihood)
        policy.optim_step()
        saved = torch.cat(policy.logprobs(batch))
        policy.save()
    assert not torch.equal(saved, before)
    with nvfp4_rl.Policy(TINY, *settings) as policy:
        assert policy.step == 1
        assert_same_bits(torch.cat(policy.logprobs(batch)), saved)


@pytest.mark.long
def test_an_adapter_that_is_saved_elsewhere_still_finds_its_base(tmp_path):
    with nvfp4_rl.Policy(TINY, f"output_dir={tmp_path}/run", "lora.rank=4", "pretrain.steps=1") as policy:
        policy.save(tmp_path / "best")
    forked.nvfp4_rl("export", tmp_path / "best", tmp_path / "export", "--format", "bf16")
    assert "pretrain [" not in forked.nvfp4_rl("branch", tmp_path / "best", tmp_path / "branch", "steps=1").stdout


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_the_shipped_loop_learns_the_quickstarts_task(tmp_path, processes):
    settings = [f"output_dir={tmp_path}", "launch.device=cpu", f"launch.processes={processes}"]
    output = run(python_command(ROOT / "examples/grpo.py", "quickstart.yaml", *settings), timeout=900).stdout
    before, after = map(float, re.findall(r"held-out accuracy ([\d.]+\d)", output))
    assert after > before + 0.3
    assert set(re.findall(r"gap (\S+)", output)) - {"None"} == {"0.0"}
