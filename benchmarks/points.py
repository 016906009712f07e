"""Where and how decoding is timed, for us and for vLLM alike. vLLM's environment has none of our dependencies."""

import random
import time
from collections.abc import Callable
from pathlib import Path

# (sequences, context). The flagship gives a GPU 16 sequences, and fewer remain as they grow.
TAIL = [(16, 512), (14, 1536), (11, 2560), (8, 3584), (6, 4608), (4, 5632), (3, 6656), (2, 7680), (1, 8192)]
POINTS = [*TAIL, (16, 4096), (16, 8192), (64, 1024), (256, 512)]
MAX_LENGTH = 8448
MAX_BATCH = 256

PEER_FORMATS = ("bf16", "fp8", "nvfp4")
PEER_RESULTS = Path("runs/vllm")

_FEW_TOKENS = 8
_MANY_TOKENS = 72

Generate = Callable[[list[list[int]], int], object]  # samples so many tokens after each prompt


def step_milliseconds(generate: Generate, sequences: int, context: int) -> float:
    """Return what one more token for every sequence adds to a call whose prompts are in the prefix cache."""
    rng = random.Random(f"{sequences} x {context}")
    length = context - (_FEW_TOKENS + _MANY_TOKENS) // 2
    prompts = [rng.choices(range(150_000), k=length) for _ in range(sequences)]

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        generate(prompts, tokens)
        return time.perf_counter() - start

    seconds(_FEW_TOKENS)
    few = min(seconds(_FEW_TOKENS) for _ in range(3))
    many = min(seconds(_MANY_TOKENS) for _ in range(2))
    return (many - few) / (_MANY_TOKENS - _FEW_TOKENS) * 1e3
