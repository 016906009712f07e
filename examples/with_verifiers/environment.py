"""Train on a `verifiers` taskset. That library has a Python environment of its own, so each episode is a process.

docs/agents.md has the commands.
"""

import asyncio
import os
import subprocess
from pathlib import Path

from nvfp4_rl import Episode, Problem

_DRIVER = Path(__file__).with_name("driver.py")


async def play(problem: Problem, episode: Episode, python: str, tokenizer: str) -> float:
    """`python` is the interpreter that has `verifiers`, and `tokenizer` is the policy's: a hub name or a folder."""
    path = f"{Path(python).absolute().parent}{os.pathsep}{os.environ['PATH']}"  # its harnesses look for `uv`
    variables = os.environ | {"PATH": path, "POLICY_URL": episode.base_url, "POLICY_KEY": episode.api_key}
    command = [python, str(_DRIVER), problem.row["taskset"], f"--play={problem.row['task']}", f"--model={tokenizer}"]
    process = await asyncio.create_subprocess_exec(*command, env=variables, stdout=subprocess.PIPE)
    output, _ = await process.communicate()
    if process.returncode:
        raise RuntimeError(f"{_DRIVER.name} ended with status {process.returncode}. Its error is in the job's output.")
    return float(output.split()[-1])
