"""Running the product as real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.distributed.checkpoint import FileSystemReader, load

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
TINY = str(Path(__file__).parent / "tiny.yaml")


def python_command(*arguments, ranks=1):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(torchrun if ranks > 1 else []), *map(str, arguments)]


def run(command, check=True, **options):
    options = {"env": ENVIRONMENT, "timeout": 280} | options
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0 or not check, result.stdout[-6000:]
    return result


def train_command(folder, *settings, recipe=TINY, ranks=1):
    return python_command("-m", "nvfp4_rl", "train", recipe, f"output_dir={folder}", *settings, ranks=ranks)


def train(folder, *settings, check=True, **options):
    return run(train_command(folder, *settings, **options), check)


def records(folder, name="metrics"):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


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
