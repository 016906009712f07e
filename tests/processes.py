"""Running the product as real processes."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from torch.distributed.checkpoint import FileSystemReader, load

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
TINY = str(Path(__file__).parent / "tiny.yaml")
# No test is timed: this only ends one that would never end. A GPU's job may compile first, and Slurm's is requeued.
# Counting GPUs, unlike `is_available`, leaves CUDA usable in a fork.
HANG_SECONDS = 3600 if torch.cuda.device_count() or "NVFP4_RL_THROWAWAY_SLURM" in os.environ else 300

# NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own. They talk through loopback.
_SHARING_ONE_GPU = (
    "export NCCL_HOSTID=host-$RANK LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NCCL_NET=Socket NCCL_IB_DISABLE=1"
    ' NCCL_SOCKET_IFNAME=lo; exec "$@"'
)


def python_command(*arguments, ranks=1, device="cpu"):
    command = [sys.executable, *map(str, arguments)]
    if ranks == 1:
        return command
    if device == "cuda" and torch.cuda.device_count() < ranks:
        command = ["bash", "-c", _SHARING_ONE_GPU, "bash", *command]
    torchrun = [sys.executable, "-m", "nvfp4_rl.launch.torchrun", "--standalone", f"--nproc-per-node={ranks}"]
    return [*torchrun, "--no-python", *command]


def reserved_port():
    """Return a socket whose port no other program is given while it is open. A server that names it can still bind."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def listening_addresses(pid):
    """Of a process and all that it has started."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    sockets = [each for process in family for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run(command, check=True, **options):
    options = {"env": ENVIRONMENT, "timeout": HANG_SECONDS} | options
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0 or not check, result.stdout[-6000:]
    return result


def train_command(folder, *settings, recipe=TINY, **options):
    return python_command("-m", "nvfp4_rl", "train", recipe, f"output_dir={folder}", *settings, **options)


def train(folder, *settings, check=True, **options):
    return run(train_command(folder, *settings, **options), check)


def records(folder, name="metrics"):
    """Of a run that may be writing its last line."""
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().split("\n")[:-1]]


def without_times(rows):
    return [{key: value for key, value in row.items() if not key.startswith("seconds")} for row in rows]


def stored_tensors(checkpoint):
    """Read a Megatron checkpoint with PyTorch alone."""
    entries = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items() if hasattr(e, "size")}
    load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return tensors


def final_weights(folder):
    return stored_tensors(max((folder / "checkpoints").glob("step_????????")) / "weights")
