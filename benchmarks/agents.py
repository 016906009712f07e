"""What agents cost: many that wait, on a CPU, and the endpoint beside `episode.reply`, on a GPU."""

import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks.jobs import train
from benchmarks.models import FLAGSHIP, full_sampler
from benchmarks.tables import Row, print_table
from nvfp4_rl import Problem
from nvfp4_rl.config.data import Data
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.sets import SetSpec
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.envs.scoring import Scoring
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.rollout.episodes import Assignment
from nvfp4_rl.rollout.runner import EpisodeRunner

_ENVIRONMENTS = Path(__file__).with_name("agent_environments.py")
_WAYS = {"`episode.reply`": "by_reply", "The endpoint, with `openai`": "by_endpoint"}
_AGENTS = 64
_SETTINGS = ["steps=3", "pretrain.steps=0", "eval.prompts=1", "launch.device=cpu", "rollout.max_episode_tokens=64"]
_SETTINGS += ["rollout.prompts=125", "rollout.samples=8", "rollout.max_tokens=4"]


def agents(world: World, sampler: Sampler | None = None) -> Iterator[Row]:
    """64 episodes of four replies of 200 tokens, after a round of shorter ones that starts the workers."""
    sampler = sampler or full_sampler(world, FLAGSHIP, Limits(_AGENTS, 1024, _AGENTS * 1024))
    scorings = {way: Scoring(environment=f"{_ENVIRONMENTS}:{name}") for way, name in _WAYS.items()}
    data, rules = Data(path="-"), (Rules(max_tokens=200, max_length=1024), Rules(max_tokens=16, max_length=1024))
    workers = Workers(list(scorings.values()), data.concurrency, data.timeout, data.calls_at_once)
    with closing(EpisodeRunner(sampler, Chat(byte_tokenizer(), frozenset()), workers, *rules, 1)) as runner:
        for is_timed in (False, True):
            for way, scoring in scorings.items():
                start = time.perf_counter()
                runner.start(Assignment(0, Problem("Begin."), _AGENTS, 1.0, 0, not is_timed, SetSpec("", scoring)))
                while not (groups := runner.step()):
                    pass
                tokens = sum(each.loss_tokens for each in groups[0].trajectories)
                if is_timed:
                    yield {"through": way, "tokens/s": tokens / (time.perf_counter() - start)}


def _waiting(folder: Path) -> Iterator[Row]:
    for way, name in _WAYS.items():
        for seconds in (0, 1):
            environment = [f"data.environment={_ENVIRONMENTS}:{name}", f"data.environment_kwargs.seconds={seconds}"]
            done = threading.Event()
            with ThreadPoolExecutor(1) as thread:
                peak = thread.submit(_peak_bytes, done)
                try:
                    run = train("quickstart.yaml", folder / f"{name}{seconds}", [*_SETTINGS, *environment])
                finally:
                    done.set()
            later = min(step["seconds_rollout"] for step in run.steps[1:])
            yield {"Through": way, "Each wait, s": seconds, "Rollout, s": later, "GiB": peak.result() / GIB}


def _peak_bytes(done: threading.Event) -> int:
    """Of all processes that this one has started. A page that several share counts once."""
    peak = 0
    while not done.wait(3):
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)))
    return peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table("1,000 episodes that wait three times", _waiting(Path(scratch)))
