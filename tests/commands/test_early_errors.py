"""Mistakes that need no model are found before torch or transformers is imported, and a dry run plays an episode."""

import re
import shlex
import sys

import pytest

from nvfp4_rl.commands.main import nemo_run, nvfp4_rl
from tests import forked
from tests.data.files import SUMS, write
from tests.processes import TINY, run

WITHOUT_LIBRARIES = (
    "import sys; sys.modules.update(torch=None, transformers=None);"
    "from nvfp4_rl.commands.main import nvfp4_rl; sys.exit(nvfp4_rl(sys.argv[1:]))"
)


def test_common_mistakes_need_no_library(tmp_path):
    forked.train(tmp_path / "run", "steps=1")
    data = write(tmp_path / "a.csv", SUMS)
    causes = {
        f"train {TINY} output_dir={tmp_path}/run seed=2": "seed: changed from 1 to 2",
        f"train {TINY} output_dir={tmp_path}/new data.path={data} data.prompt_column=q": "data.prompt_column is 'q'",
        f"eval {TINY} output_dir={tmp_path}/new": "has no checkpoint",
        f"export {tmp_path}/new {tmp_path}/out --format bf16": "has no checkpoint",
    }
    for arguments, cause in causes.items():
        result = run([sys.executable, "-c", WITHOUT_LIBRARIES, *arguments.split()], check=False)
        assert (result.returncode, cause in result.stdout) == (2, True), result.stdout


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        nvfp4_rl(["--version"])
    assert re.fullmatch(r"nvfp4-rl \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_the_setting_that_is_offered_for_a_longer_context_works(capsys):
    command = ["plan", "qwen3_moe_nvfp4_rl.yaml", "rollout.max_tokens=65536"]
    assert nvfp4_rl(command) == 2
    offered = shlex.split(capsys.readouterr().err.partition("YaRN extends it: ")[2])
    assert "factor: 3, original_max_position_embeddings: 32768" in offered[0]
    assert nvfp4_rl([*command, *offered]) == 0


def test_a_dry_run_plays_an_episode(tmp_path, capsys):
    command = ["launch", "calculator.yaml", f"output_dir={tmp_path}/run", "--dry-run"]
    assert nemo_run(command) == 0
    assert "Tried calculator on the reply" in capsys.readouterr().err
    (tmp_path / "mine.py").write_text(
        "async def play(problem, episode):\n"
        "    await episode.reply('Q', tools=[{'type': 'function', 'function': {'name': 'f'}}])\n"
        "    return 1"
    )
    assert nemo_run([*command, f"data.environment={tmp_path}/mine.py:play", "data.chat_template=false"]) == 2
    assert "only with data.chat_template=true" in capsys.readouterr().err
