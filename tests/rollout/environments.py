"""They run in workers, so they tell what they heard in a field."""

import asyncio
import json
import os
import random
import time
from pathlib import Path

from nvfp4_rl import Message, Turn


def relay(problem, rng):
    heard = [(yield Turn(problem.prompt, "a")), (yield Turn([Message("user", "bb")], "b")), (yield Turn("ccc", "a"))]
    return {"a": 1, "b": 0.5, "a seat that the environment played": 0, "heard": json.dumps(heard)}


async def talk(problem, episode, text, turns):
    return {"policy": 0, "heard": json.dumps([await episode.reply(text) for _ in range(turns)])}


def scripted(problem, rng, turn, rewards):
    yield turn
    return rewards


def asking_one_of(problem, rng, turns):
    choice = rng.randrange(len(turns))
    yield turns[choice]
    return {"policy": choice}


def thinking(problem, rng):
    heard = [(yield Turn("Assistant: <think>")), (yield Turn("And now?"))]
    return {"policy": 0, "heard": json.dumps(heard)}


def solver_and_checker(problem, rng):
    yield Turn(problem.prompt, "solver")
    yield Turn("is it right?", "checker")
    return {"solver": 0, "checker": 1}


def waiting_for_the_other(response, answer, folder):
    Path(folder, "waiting" if answer == "waits" else "freed").touch()
    while not Path(folder, "freed").exists():
        time.sleep(0.01)
    return 0


async def jittery(problem, episode):
    for _ in range(episode.rng.randint(1, 3)):
        await asyncio.sleep(random.SystemRandom().random() / 20)
        reply = await episode.reply(problem.prompt)
    return sum(reply.encode()) + episode.rng.random()


async def crashing(problem, episode, doomed):
    lot = episode.rng.random()
    await episode.reply(problem.prompt)
    if lot == doomed:
        os._exit(3)
    await episode.reply("again")
    return lot


def one_for_all(problem, rng):
    yield Turn("A", seat="a")
    yield Turn("B", seat="b")
    return 1.0


def abstaining(completions):
    return [None, -1, -1]


def slime(args, sample):
    return {"score": 0, "prompt": sample.prompt, "status": sample.status.value}


def verl(data_source, solution_str, ground_truth):
    return {"score": 0, "text": solution_str}
