"""Prints a taskset as rows, or plays one task and prints its reward. It runs in the Python of `verifiers`."""

import argparse
import asyncio
import json
import os
from itertools import islice
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.envs.single_agent import SingleAgentEnvConfig


async def reward_of(environment: Any, task: Any, model: str) -> float:
    client = TrainClientConfig(base_url=os.environ["POLICY_URL"], api_key_var="POLICY_KEY")
    async with environment.serving():
        episode = await environment.run_episode(task, vf.ModelContext(model, client))
    if not episode.ok:
        raise SystemExit(f"The episode failed: {episode.errors or [trace.errors for trace in episode.traces]}")
    return episode.traces[0].reward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("taskset", help="an installed one, or a module beside this file")
    parser.add_argument("--play", type=int, metavar="TASK")
    parser.add_argument("--model", help="its tokenizer renders the prompts")
    arguments = parser.parse_args()
    # A plain chat in a local process. The library's own default is a shell in a hosted sandbox.
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    config = SingleAgentEnvConfig.model_validate({"taskset": {"id": arguments.taskset}, "agent": agent})
    environment = vf.load_environment(config)
    if arguments.play is None:
        for number, task in enumerate(environment.taskset):
            print(json.dumps({"prompt": str(task.data.prompt), "taskset": arguments.taskset, "task": number}))
    else:
        [task] = islice(environment.taskset, arguments.play, arguments.play + 1)
        print(asyncio.run(reward_of(environment, task, arguments.model)))


if __name__ == "__main__":
    main()
