"""Where and how sampling is timed, for us and for vLLM alike. vLLM's environment has none of our dependencies."""

import json
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

# (sequences, context). The flagship gives a GPU 16 sequences, and fewer remain as they grow.
TAIL = [(16, 512), (14, 1536), (11, 2560), (8, 3584), (6, 4608), (4, 5632), (3, 6656), (2, 7680), (1, 8192)]
ROLLOUTS = [16, 32]  # responses: a flagship rank's, and the one-GPU recipe's

_MODELS = Path(__file__).parent.parent / "recipes/models"
CONFIG = json.loads((_MODELS / "Qwen/Qwen3-30B-A3B.json").read_text())
ACCEPTANCES = (0.72, 0.62)  # of each draft
# Five layers and seven drafts, as the published DFlash for this model has, and the whole vocabulary.
DRAFTER: dict[str, Any] = {
    "speculators_model_type": "dflash",
    "transformer_layer_config": {
        "num_hidden_layers": 5,
        "intermediate_size": 6144,
        **{key: CONFIG[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")},
    },
    "aux_hidden_state_layer_ids": [2, 13, 24, 35, 46],
    "mask_token_id": 0,
    "draft_vocab_size": CONFIG["vocab_size"],
}

PEER_FORMATS = ("bf16", "fp8", "nvfp4", "nvfp4-fp8-cache")
PEER_RESULTS = Path("runs/vllm")

_FEW_TOKENS = 8
_MANY_TOKENS = 72

Generate = Callable[[list[list[int]], list[int]], object]  # samples so many tokens after each prompt


class Work(NamedTuple):
    """What both engines are timed on."""

    config: dict[str, Any]
    points: list[tuple[int, int]]
    prefills: list[int]
    cache_tokens: int
    peer_cache_gib: int  # in BF16, for about as many tokens

    @property
    def max_batch(self) -> int:
        return max(count for count, _ in self.points)

    @property
    def max_length(self) -> int:
        return max(context for _, context in self.points) + 256

    def milliseconds(self, generate: Generate) -> dict[str, float]:
        steps = {f"{count} x {length:,}": step_milliseconds(generate, count, length) for count, length in self.points}
        return steps | {f"prefill of {length:,}": prefill_milliseconds(generate, length) for length in self.prefills}


WORKS = {
    "flagship": Work(
        CONFIG,
        [*TAIL, (16, 4096), (16, 8192), (64, 1024), (256, 512), (1, 32000), (3, 32000)],
        prefills=[8000, 32000],
        cache_tokens=160_000,
        peer_cache_gib=14,
    ),
    "long": Work(
        CONFIG | {"max_position_embeddings": 1 << 17},
        [(16, 8192), (16, 32000), (4, 128000)],
        prefills=[],
        cache_tokens=520_000,
        peer_cache_gib=48,
    ),
    "qwen3.5": Work(
        json.loads((_MODELS / "Qwen/Qwen3.5-35B-A3B.json").read_text()),
        TAIL,
        prefills=[8000],
        cache_tokens=100_000,
        peer_cache_gib=4,
    ),
}


def peer_name(format: str, acceptance: float | None = None, work: str = "flagship") -> str:
    return f"{work}-{format}" + ("" if acceptance is None else f"-drafts-{acceptance}")


def prefill_milliseconds(generate: Generate, length: int) -> float:
    """Each repeat has a new prompt, so that no cache helps."""
    return min(_seconds(generate, _prompts(1, length, seed=repeat), 1) for repeat in range(3)) * 1e3


def step_milliseconds(generate: Generate, sequences: int, context: int) -> float:
    """Return what one more token for every sequence adds to a call whose prompts are in the prefix cache."""
    prompts = _prompts(sequences, context - (_FEW_TOKENS + _MANY_TOKENS) // 2)
    _seconds(generate, prompts, _FEW_TOKENS)
    few = min(_seconds(generate, prompts, _FEW_TOKENS) for _ in range(3))
    many = min(_seconds(generate, prompts, _MANY_TOKENS) for _ in range(2))
    return (many - few) / (_MANY_TOKENS - _FEW_TOKENS) * 1e3


def rollout_seconds(generate: Generate, responses: int, shortened: int = 1) -> float:
    """Time responses to four prompts of 512 tokens. A `shortened` rollout meets the same batches, for warming up."""
    lengths = [-(-length // shortened) for length in response_lengths(responses)]
    prompts = [prompt for prompt in _prompts(4, 512, seed=shortened) for _ in range(responses // 4)]
    return _seconds(generate, prompts, lengths)


def response_lengths(responses: int) -> list[int]:
    """Log-normal with a mean of about 4,000, alike within each of four prompts, and cut at 8,192."""

    def quantiles(count: int) -> list[float]:
        return [NormalDist().inv_cdf((place + 0.5) / count) for place in range(count)]

    logs = [0.55 * prompt + 0.3 * sample for prompt in quantiles(4) for sample in quantiles(responses // 4)]
    return [min(round(3550 * math.exp(each)), 8192) for each in logs]


def _prompts(count: int, length: int, seed: int = 0) -> list[list[int]]:
    rng = random.Random(f"{count} x {length}, {seed}")
    return [rng.choices(range(150_000), k=length) for _ in range(count)]


def _seconds(generate: Generate, prompts: list[list[int]], tokens: int | list[int]) -> float:
    start = time.perf_counter()
    generate(prompts, tokens if isinstance(tokens, list) else [tokens] * len(prompts))
    return time.perf_counter() - start
