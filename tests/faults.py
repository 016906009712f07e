"""Faults that tests put into a job's processes."""

import asyncio
import errno
import math
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from nvfp4_rl import Turn
from nvfp4_rl.envs.rewards import checksum_reward

HANG_SECONDS = 3600


def failing_in_step_3(run, fault, rank=None):
    """Return the settings for an environment that works until two steps are logged."""
    kwargs = {"run": run, "fault": fault} | ({} if rank is None else {"rank": rank})
    settings = [f"data.environment_kwargs.{name}={value}" for name, value in kwargs.items()]
    return ["data.environment=tests.faults:environment", *settings]


def environment(problem, rng, run, fault, rank=None):
    reply = yield Turn(problem.prompt)
    if Path(run, "metrics.jsonl").read_text().count("\n") < 2 or rank not in (None, int(os.environ.get("RANK", 0))):
        return {"policy": checksum_reward(reply, "")}
    if fault == "exit":
        sys.exit(0)
    if fault == "vanish":
        os._exit(0)
    if fault == "hang":
        time.sleep(HANG_SECONDS)
    if fault in ("nan", "huge"):
        return {"policy": math.nan if fault == "nan" else 1e30 * rng.random()}
    raise {"cancel": asyncio.CancelledError, "interrupt": KeyboardInterrupt}.get(
        fault, RuntimeError("the judge is down")
    )


def freeze_in_a_transfer(patience=3.0):
    """A sampler gets SIGSTOP when version 2 is announced, so the trainer waits in the broadcast."""
    _freeze_at_version_2(patience, after_the_transfer=False)


def freeze_in_a_rollout():
    _freeze_at_version_2(3.0, after_the_transfer=True)


def freeze_for_ever():
    freeze_in_a_transfer(patience=math.inf)


def is_frozen(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def _freeze_at_version_2(patience, after_the_transfer):
    from nvfp4_rl.distributed import transport
    from nvfp4_rl.rollout import overlap

    receive, update = overlap._receive_weights, overlap.RemoteSamplers.update

    def receive_or_freeze(runner, bridge, version, skipped):
        if version < 2 or after_the_transfer:
            receive(runner, bridge, version, skipped)
        if version == 2:
            os.kill(os.getpid(), signal.SIGSTOP)

    def update_impatiently(samplers, model, version):
        # Only from here on, so that a busy machine cannot pass for a frozen sampler before.
        if version == 2 and not after_the_transfer:
            transport._SILENT_SECONDS = patience
        update(samplers, model, version)
        if version == 2:
            transport._SILENT_SECONDS = patience

    overlap._receive_weights, overlap.RemoteSamplers.update = receive_or_freeze, update_impatiently


def miscompute_in_the_sampler():
    from nvfp4_rl.model.language_model import LanguageModel

    logits = LanguageModel.logits
    LanguageModel.logits = lambda model, hidden: logits(model, hidden) * 1.0001


def run_out_of_memory_in_rollout_3():
    import torch

    from nvfp4_rl.engine.sampler import Sampler

    step = Sampler.step

    def step_or_fail(sampler):
        if sampler.version >= 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(sampler)

    Sampler.step = step_or_fail


def die_in_the_sampler():
    from nvfp4_rl.engine.sampler import Sampler

    Sampler.step = lambda _: os.kill(os.getpid(), signal.SIGKILL)


def fail_to_write():
    from nvfp4_rl.train.trainer import Trainer

    def save(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    Trainer.save = save


def never_refresh():
    from nvfp4_rl.model.projection import QuantizedProjection

    refresh = QuantizedProjection.refresh
    QuantizedProjection.refresh = lambda linear: refresh(linear) if linear.quantized is None else None


def lose_the_experts_gradients():
    from nvfp4_rl.model.projection import ExpertProjection, QuantizedProjection
    from nvfp4_rl.train.learner import Learner

    prepare = Learner.prepare

    def prepare_and_break(*arguments, **options):
        ExpertProjection.add_weight_gradient = QuantizedProjection.add_weight_gradient = lambda *_: None
        return prepare(*arguments, **options)

    Learner.prepare = prepare_and_break


def forget_the_optimizer():
    from nvfp4_rl.train.trainer import Trainer

    load = Trainer.load
    Trainer.load = lambda trainer, folder, _: load(trainer, folder, with_optimizer=False)


def cut_the_network():
    def refuse(event, _):
        assert event not in ("socket.getaddrinfo", "socket.connect"), "this command must not need the network"

    sys.addaudithook(refuse)


def slow_until_the_third_attempt(problem, rng):
    reply = yield Turn(problem.prompt)
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
        time.sleep(1.5)
    return {"policy": checksum_reward(reply, "")}


def hanging_in_the_first_attempt(problem, rng):
    """It freezes the rank itself, which a reward that merely hangs would not keep from saving."""
    reply = yield Turn(problem.prompt)
    if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        _rank_of_this_worker().suspend()
    return {"policy": checksum_reward(reply, "")}


def _rank_of_this_worker():
    return psutil.Process().parent().parent()
