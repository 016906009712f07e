"""`nvfp4-rl serve`, in a real process."""

import json
import re
import shutil
from contextlib import contextmanager

import openai
import pytest

from tests import forked
from tests.data.files import SUMS, write
from tests.models import LLAMA, reference_model
from tests.processes import records, reserved_port, wait_until

CHATS = ["data.chat_template=true", "data.max_prompt_tokens=99"]


@contextmanager
def client_of(*arguments):
    server = forked.Command("serve", *arguments, "--port", 0, env={"NVFP4_RL_API_KEY": "my.key"})
    try:
        wait_until(lambda: "api_key" in server.output or not server.process.is_alive())
        assert "api_key: $NVFP4_RL_API_KEY" in server.output
        yield openai.OpenAI(base_url=re.search(r"base_url: (\S+)", server.output)[1], api_key="my.key")
    finally:
        server.process.kill()


def tokens_in_a_reply(client):
    reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "1+1="}], max_tokens=1)
    return reply.usage.completion_tokens


def test_it_answers_as_the_runs_own_evaluation_did_without_its_data_and_reward(tmp_path):
    (tmp_path / "own").mkdir()
    write(tmp_path / "own/sums.jsonl", SUMS)
    (tmp_path / "own/reward.py").write_text("def f(response, answer): return len(response.encode()) % 2")
    own = [f"data.path={tmp_path}/own/sums.jsonl", f"data.reward={tmp_path}/own/reward.py:f"]
    settings = ["steps=2", *CHATS, "eval.save_responses=true"]
    forked.train(tmp_path / "run", *own, *settings, "data.system_prompt=S", "optimizer.lr=0.02")
    before, after = (records(file.parent, file.stem)[0] for file in sorted(tmp_path.glob("run/responses/*")))
    shutil.rmtree(tmp_path / "own")
    (tmp_path / "run").rename(tmp_path / "moved")

    with client_of(tmp_path / "moved") as client:
        messages = [{"role": "user", "content": re.search(r"u:(.*)<\|end", after["prompt"], re.DOTALL)[1]}]
        [choice] = client.chat.completions.create(model="m", messages=messages, temperature=0).choices
        assert choice.message.content.strip() == after["replies"][0].strip() != before["replies"][0].strip()
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="my").models.list()


def test_a_recipe_without_a_run_serves_its_model(tmp_path):
    reference_model(LLAMA | {"vocab_size": 260}).save_pretrained(tmp_path / "model")
    (recipe := tmp_path / "recipe.yaml").write_text(
        f"output_dir: {tmp_path}/run\nmodel: {{path: model, tokenizer: bytes}}\noptimizer: {{offload: true}}"
    )
    with client_of(recipe, "launch.device=cpu") as client:
        assert tokens_in_a_reply(client) == 1


@pytest.mark.long
def test_a_distilled_run_is_served_and_measured_without_its_teacher(tmp_path):
    reference_model(LLAMA | {"vocab_size": 260}).save_pretrained(teacher := tmp_path / "teacher")
    distilling = [f"algorithm.teacher.path={teacher}", "data.reward=none", "rollout.samples=1", "steps=1"]
    forked.train(run := tmp_path / "run", *CHATS, *distilling)
    shutil.rmtree(teacher)
    with client_of(run) as client:
        assert tokens_in_a_reply(client) == 1
    *notices, result = forked.nvfp4_rl("eval", run).stdout.splitlines()
    assert json.loads(result)["response_length"] == records(run, "eval")[-1]["response_length"]
    assert any("loads no teacher" in notice for notice in notices)


@pytest.mark.long
def test_a_run_that_never_sampled_is_served_within_its_models_positions(tmp_path):
    sft = f"sft={{data: {write(tmp_path / 'chats.jsonl', SUMS)}, steps: 1, batch_size: 2}}"
    unsized = ["rollout={prompts: 100000, samples: 8, max_tokens: 8192, max_episode_tokens: null}"]
    forked.train(run := tmp_path / "run", *CHATS, sft, "steps=0", "data.path=null", *unsized)
    (tmp_path / "chats.jsonl").unlink()
    with client_of(run) as client:
        assert tokens_in_a_reply(client) == 1
        assert [model.max_model_len for model in client.models.list()] == [4096]


@pytest.mark.long
def test_its_key_is_valid_while_the_weights_load(tmp_path):
    forked.train(tmp_path / "run", "steps=1", *CHATS)
    holder = reserved_port()
    port = holder.getsockname()[1]
    program = f"""
import os, urllib.request
from nvfp4_rl.commands.main import nvfp4_rl
from nvfp4_rl.jobs import serve

def ask(*_):
    request = urllib.request.Request("http://127.0.0.1:{port}/v1/models", headers={{"x-api-key": "key"}})
    print("status", urllib.request.urlopen(request).status, flush=True)
    os._exit(0)

serve._load, os.environ["NVFP4_RL_API_KEY"] = ask, "key"
nvfp4_rl(["serve", "{tmp_path}/run", "--port", "{port}"])
"""
    with holder:
        assert "status 200" in forked.python("-c", program).stdout


def test_a_folder_that_is_no_run_is_named(tmp_path):
    assert "has no recipe.yaml" in forked.nvfp4_rl("serve", tmp_path, check=False).stdout
