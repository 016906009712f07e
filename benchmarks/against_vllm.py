"""Our exact sampler beside the times that `vllm_peer` has left for this card."""

import json
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.models import FLAGSHIP, full_sampler
from benchmarks.points import MAX_BATCH, MAX_LENGTH, PEER_FORMATS, PEER_RESULTS, TAIL, all_milliseconds
from benchmarks.tables import Row
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.requests import Completion, Request, SamplingParams
from nvfp4_rl.engine.sampler import Sampler


def against_vllm(world: World) -> Iterator[Row]:
    """Milliseconds for a step or a prefill, the host's work included."""
    peers = {format: times for format in PEER_FORMATS if (times := peer_times(format, "milliseconds"))}
    if not peers:
        yield {"ours": "not measured: `python -m benchmarks.vllm_peer` has not run on this card"}
        return
    sampler = full_sampler(world, FLAGSHIP, Limits(MAX_BATCH, MAX_LENGTH, cache_tokens=160_000))
    rows: dict[str, dict[str, float]] = {}
    for work, ours in all_milliseconds(partial(generate, sampler)).items():
        theirs = {f"vLLM {format}": times[work] for format, times in peers.items()}
        rows[work] = {"ours": ours, **theirs, "best vLLM": min(theirs.values())}
        if len(rows) == len(TAIL):
            rows["the tail"] = {key: sum(row[key] for row in rows.values()) for key in rows[work]}
    for name, row in rows.items():
        yield {"work": name, **row, "speed-up": row["best vLLM"] / row["ours"]}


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
