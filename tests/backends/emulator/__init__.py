"""Runs the CUDA kernels on a CPU, compiled by `g++`. That checks their logic: only a GPU has their bits and timing."""

import ctypes
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from nvfp4_rl.backends.cuda import compiling, launching

PROCESSORS = 2  # so few that each block has several tasks

_ENTRY = """
extern "C" bool launch(u32 x, u32 y, u32 threads, void** arguments) {{
  return emulator::run({name}, {{x, y}}, threads, arguments);
}}
"""
_OPTIONS = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]


def emulate(monkeypatch):
    monkeypatch.setattr(launching.Kernel, "launch", _launch)
    monkeypatch.setattr(launching, "processors", lambda: PROCESSORS)


def _launch(kernel, blocks, *arguments):
    values = [_packed(each) if isinstance(each, launching.TensorMap) else launching.in_c(each) for each in arguments]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    assert _library(kernel).launch(*blocks, kernel.threads, addresses), "the kernel's threads wait for ever"


def _packed(tensor_map):
    address, item_size, shape, strides, box, is_swizzled = tensor_map
    assert address % 16 == 0 and strides[2] == 1 and max(box) <= 256
    assert all(size * item_size % 16 == 0 for size in (*strides[:2], box[2]))
    return (ctypes.c_long * 12)(address, item_size, *shape, *strides, *box, is_swizzled)


@cache
def _library(kernel):
    with TemporaryDirectory() as folder:
        for path in [*compiling.SOURCES.glob("*.cu*"), *Path(__file__).parent.glob("*h")]:  # ours replace theirs
            shutil.copy(path, folder)
        text = compiling.source(kernel.name, kernel.constants) + _ENTRY.format(name=kernel.name)
        command = ["g++", *_OPTIONS, "-shared", "-fPIC", "-x", "c++", "-", "-o", "kernel.so"]
        subprocess.run(command, input=text, text=True, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    library.launch.restype = ctypes.c_bool
    return library
