"""From a kernel's source and constants to machine code. NVRTC comes with PyTorch, so no CUDA toolkit is needed."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from triton.runtime.cache import get_cache_manager

SOURCES = Path(__file__).parent

# Without fused multiply-adds of the compiler's own choosing, every variant of a kernel rounds alike.
_OPTIONS = ["--gpu-architecture=sm_90a", "--std=c++20", "--fmad=false", "--device-as-default-execution-space"]

type Constants = tuple[tuple[str, int | str], ...]  # a text names a type


def source(name: str, constants: Constants) -> str:
    lines = [
        f"#define {key} {value}" if isinstance(value, str) else f"constexpr int {key} = {value:d};"
        for key, value in constants
    ]
    return "\n".join([*lines, f'#include "{name}.cu"'])


def machine_code(name: str, constants: Constants) -> bytes:
    """It is kept in Triton's cache, which ranks can share."""
    from cuda.bindings import nvrtc

    text = source(name, constants)
    files = [path.read_text() for path in (SOURCES / f"{name}.cu", *sorted(SOURCES.glob("*.cuh")))]
    cache = get_cache_manager(sha256(repr([text, files, _OPTIONS, nvrtc.nvrtcVersion()]).encode()).hexdigest())
    if path := cache.get_file(f"{name}.cubin"):
        return Path(path).read_bytes()
    code, _ = compile_text(text)
    cache.put(code, f"{name}.cubin")
    return code


def compile_text(text: str) -> tuple[bytes, str]:
    """Return the code, and the compiler's report on registers, spills and lost overlap."""
    from cuda.bindings import nvrtc

    options = [each.encode() for each in (*_OPTIONS, f"--include-path={SOURCES}", "--ptxas-options=--verbose")]
    program = checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    try:
        (error,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if error:
            raise RuntimeError(f"NVRTC could not compile\n{text}\n{log.decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def checked(result: tuple[Any, ...]) -> Any:
    """Return what a call of CUDA's bindings gave, or raise its error."""
    error, *values = result
    if error:
        raise RuntimeError(error.name)
    return values[0] if values else None
