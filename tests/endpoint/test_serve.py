"""`nvfp4-rl serve`, in a real process."""

import re
import shutil

import openai
import pytest

from tests import forked
from tests.data.files import SUMS, write
from tests.processes import records, reserved_port, wait_until


def test_it_answers_as_the_runs_own_evaluation_did_without_its_data_and_reward(tmp_path):
    (tmp_path / "own").mkdir()
    write(tmp_path / "own/sums.jsonl", SUMS)
    (tmp_path / "own/reward.py").write_text("def f(response, answer): return len(response.encode()) % 2")
    own = [f"data.path={tmp_path}/own/sums.jsonl", f"data.reward={tmp_path}/own/reward.py:f"]
    settings = ["steps=2", "data.chat_template=true", "data.max_prompt_tokens=99", "eval.save_responses=true"]
    forked.train(tmp_path / "run", *own, *settings, "data.system_prompt=S", "optimizer.lr=0.02")
    before, after = (records(file.parent, file.stem)[0] for file in sorted(tmp_path.glob("run/responses/*")))
    shutil.rmtree(tmp_path / "own")
    (tmp_path / "run").rename(tmp_path / "moved")

    server = forked.Command("serve", tmp_path / "moved", "--port", 0, env={"NVFP4_RL_API_KEY": "my.key"})
    try:
        wait_until(lambda: "api_key" in server.output or not server.process.is_alive())
        assert "api_key: $NVFP4_RL_API_KEY" in server.output
        client = openai.OpenAI(base_url=re.search(r"base_url: (\S+)", server.output)[1], api_key="my.key")
        messages = [{"role": "user", "content": re.search(r"u:(.*)<\|end", after["prompt"], re.DOTALL)[1]}]
        [choice] = client.chat.completions.create(model="m", messages=messages, temperature=0).choices
        assert choice.message.content.strip() == after["replies"][0].strip() != before["replies"][0].strip()
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="my").models.list()
    finally:
        server.process.kill()


@pytest.mark.long
def test_its_key_is_valid_while_the_weights_load(tmp_path):
    forked.train(tmp_path / "run", "steps=1", "data.chat_template=true", "data.max_prompt_tokens=99")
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
