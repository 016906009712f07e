"""Our exact sampler beside the times that `vllm_peer` has left for this card."""

import json
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.models import FLAGSHIP, free_memory, full_sampler
from benchmarks.points import PEER_FORMATS, PEER_RESULTS, TAIL, WORKS, peer_name
from benchmarks.tables import Row
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.requests import Completion, Request, SamplingParams
from nvfp4_rl.engine.sampler import Sampler


def against_vllm(world: World) -> Iterator[Row]:
    """Milliseconds for a step or a prefill, the host's work included."""
    return _compared(world, "flagship", {"ours": FLAGSHIP})


def long_against_vllm(world: World) -> Iterator[Row]:
    """The same at up to 128k tokens. The speed-up is that of the FP8 cache alone."""
    with_the_cache = FLAGSHIP.model_copy(update={"cache": "fp8"})
    others = {"with a BF16 cache": FLAGSHIP, "nvfp4_long": load_precision("nvfp4_long", {})}
    return _compared(world, "long", {"ours": with_the_cache, **others})


def qwen3_5_against_vllm(world: World) -> Iterator[Row]:
    """The same for Qwen3.5-35B-A3B."""
    return _compared(world, "qwen3.5", {"ours": FLAGSHIP})


def _compared(world: World, name: str, precisions: dict[str, Precision]) -> Iterator[Row]:
    work = WORKS[name]
    found = {format: peer_times(peer_name(format, work=name), "milliseconds") for format in PEER_FORMATS}
    if not (peers := {f"vLLM {format}": times for format, times in found.items() if times}):
        yield {"ours": f"not measured: `python -m benchmarks.vllm_peer --work {name}` has not run on this card"}
        return
    own, sizes = {}, {}
    for label, precision in precisions.items():
        sampler = full_sampler(
            world, precision, Limits(work.max_batch, work.max_length, work.cache_tokens), work.config
        )
        own[label], sizes[label] = work.milliseconds(partial(generate, sampler)), sampler.nbytes / GIB
        del sampler
        free_memory()
    rows: dict[str, dict[str, float]] = {}
    for point in own["ours"]:
        rows[point] = {label: times[point] for label, times in (own | peers).items()}
        rows[point]["best vLLM"] = min(times[point] for times in peers.values())
        if len(rows) == len(TAIL) and work.points[: len(TAIL)] == TAIL:
            rows["the tail"] = {key: sum(row[key] for row in rows.values()) for key in rows[point]}
    for point, row in rows.items():
        yield {"work": point, **row, "speed-up": row["best vLLM"] / row["ours"]}
    yield {"work": "weights and cache, GiB", **dict.fromkeys([*row, "speed-up"], ""), **sizes}


def generate(
    sampler: Sampler, prompts: list[list[int]], lengths: list[int], temperature: float = 1.0
) -> list[Completion]:
    sampling = SamplingParams(temperature)
    requests = (
        Request(prompt, [seed], lengths[seed], sampling, group=prompt[0]) for seed, prompt in enumerate(prompts)
    )
    return [completion for [completion] in sampler.generate(requests)]


def peer_times(name: str, kind: str) -> dict[str, float]:
    """Return what `vllm_peer` has measured on this card."""
    path = PEER_RESULTS / f"{name}.json"
    if not path.exists():
        return {}
    result = json.loads(path.read_text())
    return result[kind] if result["card"] == str(torch.cuda.get_device_properties().uuid) else {}
