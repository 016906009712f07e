"""Rewards and environments that tests name in recipes."""

from pathlib import Path

from nvfp4_rl import Turn
from nvfp4_rl.envs.rewards import checksum_reward


def broken(response, answer):
    raise RuntimeError("this reward is broken")


_long_episodes = []


def one_long_episode(problem, rng, run):
    """The first episode after step 1 goes on until step 28 is logged. All others have one turn."""

    def steps_done():
        return Path(run, "metrics.jsonl").read_text().count("\n")

    reply = yield Turn(problem.prompt)
    if not _long_episodes and steps_done():
        _long_episodes.append(problem)
        while steps_done() < 28:
            reply = yield Turn("?")
    return {"policy": checksum_reward(reply, "")}


def one_turn_or_many(problem, rng):
    reply = yield Turn(problem.prompt)
    for _ in range(rng.choice([0, 0, 0, 8])):
        reply = yield Turn("?")
    return {"policy": checksum_reward(reply, "")}
