"""The same episode of four replies, in the two ways to reach the policy."""

import asyncio
from typing import Any

import openai

from nvfp4_rl import Episode, Problem

_CLIENT = openai.AsyncOpenAI(api_key="each episode has its own")
_COMPLETIONS = _CLIENT.chat.completions  # its modules are imported on first use, and workers are forked before that


async def by_reply(problem: Problem, episode: Episode, seconds: float = 0) -> float:
    await episode.reply(problem.prompt)
    for _ in range(3):
        await asyncio.sleep(seconds)
        await episode.reply("On.")
    return episode.rng.random()


async def by_endpoint(problem: Problem, episode: Episode, seconds: float = 0) -> float:
    completions = _CLIENT.with_options(base_url=episode.base_url, api_key=episode.api_key).chat.completions
    messages: list[Any] = [{"role": "user", "content": problem.prompt}]
    response = await completions.create(model="any", messages=messages)
    for _ in range(3):
        await asyncio.sleep(seconds)
        messages += [response.choices[0].message, {"role": "user", "content": "On."}]
        response = await completions.create(model="any", messages=messages)
    return episode.rng.random()
