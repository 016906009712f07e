"""Environments that reach the policy through the real clients."""

import asyncio
import json
import random
import sys
from pathlib import Path

import openai

OPENAI = openai.AsyncOpenAI(api_key="-", max_retries=0)
PROGRAM = """
import json, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "sub"}]}).encode()
print(urllib.request.urlopen(urllib.request.Request(sys.argv[1] + "/messages", body, {"x-api-key": input()})).status)
"""


def user(text):
    return {"role": "user", "content": text}


async def ask(episode, *messages, key=None, **options):
    client = OPENAI.with_options(base_url=episode.base_url, api_key=key or episode.api_key)
    extra = {"return_token_ids": True}
    response = await client.chat.completions.create(model="m", messages=messages, extra_body=extra, **options)
    return response.choices[0]


async def branching(problem, episode):
    """A chat of two turns, a fork of it, a retry, and a summary that starts afresh."""
    first = await ask(episode, user("go"))
    history = [user("go"), first.message]

    async def after_a_while(text):
        await asyncio.sleep(random.SystemRandom().random() / 100)
        return await ask(episode, *history, user(text))

    forks = await asyncio.gather(after_a_while("left"), after_a_while("right"))
    retry = await ask(episode, user("go"))
    summary = await ask(episode, user(f"so far: {forks[0].message.content}"))
    judged = await ask(episode, user("fair?"), key=episode.api_key_for("the judge"))
    heard = [each.token_ids for each in (first, *forks, retry, summary)]
    return {"policy": sum(map(sum, heard)) % 2, "the judge": judged.token_ids[0] % 2, "heard": json.dumps(heard)}


async def with_every_client(problem, episode):
    import anthropic

    first = await ask(episode, user(problem.prompt), temperature=0)
    client = anthropic.AsyncAnthropic(base_url=episode.base_url, api_key=episode.api_key)
    history = [user(problem.prompt), {"role": "assistant", "content": first.message.content}, user("and?")]
    async with client.messages.stream(model="m", max_tokens=3, messages=history) as events:
        await events.get_final_message()
    await ask(episode, user("compacted"))
    return sum(first.token_ids) % 2


async def in_a_process(problem, episode):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", PROGRAM, episode.base_url, **pipes)
    return int((await process.communicate(episode.api_key.encode()))[0])


async def blocking(problem, episode):
    client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
    return client.chat.completions.create(model="m", messages=[user("hi")]).usage.completion_tokens


async def at_once(problem, episode):
    await asyncio.gather(*(ask(episode, user(str(number))) for number in range(4)))
    return 1


async def unruly(problem, episode):
    """The first of a worker's episodes misbehaves, as the prompt says. The others outlast it."""
    folder = problem.answer
    log = Path(folder, "begun")
    is_first = not log.exists()
    with log.open("a") as file:
        file.write(".")
    if not is_first:
        while not Path(folder, "over").exists():
            await ask(episode, user("still here"), max_tokens=1)
            await asyncio.sleep(0.1)
        return 1
    try:
        if problem.prompt == "leaves":
            pending = asyncio.create_task(ask(episode, user("unheard"), n=3))
            await ask(episode, user("heard"), max_tokens=1)
            return float(pending.done())
        while True:
            try:
                await ask(
                    episode, user("again") if problem.prompt == "never ends" else {"role": 7}, max_tokens=1, n=100
                )
            except openai.BadRequestError:
                await asyncio.sleep(0.01)
    finally:
        Path(folder, "over").touch()
