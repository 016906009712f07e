"""Our exact sampler beside the times that `vllm_peer` has left for this card."""

import json
from collections.abc import Iterator

import torch

from benchmarks.models import FLAGSHIP, full_sampler
from benchmarks.points import MAX_BATCH, MAX_LENGTH, PEER_FORMATS, PEER_RESULTS, TAIL, all_milliseconds
from benchmarks.tables import Row
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.requests import Request


def against_vllm(world: World) -> Iterator[Row]:
    """Milliseconds for a step or a prefill, the host's work included."""
    peers = {format: _peer_milliseconds(format) for format in PEER_FORMATS}
    if missing := [format for format, times in peers.items() if not times]:
        yield {"ours": f"not measured: `python -m benchmarks.vllm_peer {missing[0]}` has not run on this card"}
        return
    sampler = full_sampler(world, FLAGSHIP, Limits(MAX_BATCH, MAX_LENGTH, cache_tokens=160_000))

    def generate(prompts: list[list[int]], tokens: int) -> None:
        sampler.generate(Request(prompt, [seed], tokens) for seed, prompt in enumerate(prompts))

    rows: dict[str, dict[str, float]] = {}
    for work, ours in all_milliseconds(generate).items():
        theirs = {f"vLLM {format}": times[work] for format, times in peers.items()}
        rows[work] = {"ours": ours, **theirs, "best vLLM": min(theirs.values())}
        if len(rows) == len(TAIL):
            rows["the tail"] = {key: sum(row[key] for row in rows.values()) for key in rows[work]}
    for name, row in rows.items():
        yield {"work": name, **row, "speed-up": row["best vLLM"] / row["ours"]}


def _peer_milliseconds(format: str) -> dict[str, float]:
    path = PEER_RESULTS / f"{format}.json"
    if not path.exists():
        return {}
    result = json.loads(path.read_text())
    return result["milliseconds"] if result["card"] == str(torch.cuda.get_device_properties().uuid) else {}
