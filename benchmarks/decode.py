"""Whole sampler steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from benchmarks.models import (
    DEEPSEEK_LAYERS,
    FLAGSHIP,
    QWEN3,
    QWEN3_8B,
    blueprint,
    free_memory,
    full_sampler,
    random_model,
    random_tokens,
    spread_routing,
)
from benchmarks.tables import Row
from benchmarks.timing import bandwidth, wall_seconds
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.load import load_precision
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.mixers import Paged
from nvfp4_rl.families.weight import EMBEDDING
from nvfp4_rl.precision.plan import cached_states
from nvfp4_rl.quant.input_profile import random_profile

CASES = [(64, 1024), (8, 1024), (256, 512), (16, 8192)]  # BF16 has no room for a larger cache in 80 GB
_OTHER_CASES = [(1, 8192), (16, 8192), (64, 1024)]
_STEPS = 8


def decode(world: World) -> Iterator[Row]:
    """Whole sampler steps, the host's work included."""
    seconds = {}
    floors = {}
    for name, precision in (("BF16", BF16), ("NVFP4", FLAGSHIP)):
        sampler = full_sampler(world, precision, Limits(256, 8256, 150_000))
        for case in CASES:
            seconds[name, case], floors[name, case] = _seconds_and_floor(sampler, *case)
        del sampler
        free_memory()
    for case in CASES:
        yield {
            "batch": case[0],
            "context": case[1],
            **{f"{name} tokens/s": case[0] / seconds[name, case] for name in ("BF16", "NVFP4")},
            "speed-up": seconds["BF16", case] / seconds["NVFP4", case],
            **{f"{name} x floor": seconds[name, case] / floors[name, case] for name in ("BF16", "NVFP4")},
        }


def decode_families(world: World) -> Iterator[Row]:
    """Latent attention, and a dense model."""
    models = [
        ("DeepSeek-V3, 4 layers", DEEPSEEK_LAYERS, Precision()),
        ("Qwen3-8B", QWEN3_8B, FLAGSHIP),
        ("Qwen3-8B in BF16", QWEN3_8B, BF16),
    ]
    for name, config, precision in models:
        sampler = full_sampler(world, precision, Limits(64, 8256, 150_000), config)
        for batch, context in _OTHER_CASES:
            seconds, floor = _seconds_and_floor(sampler, batch, context)
            yield {"model": name, "batch": batch, "context": context, "ms": seconds * 1e3, "x floor": seconds / floor}
        del sampler
        free_memory()


def decode_batches(world: World) -> Iterator[Row]:
    """Where a kernel's tile is wrong for a batch, that costs as much as a larger one."""
    sampler = full_sampler(world, FLAGSHIP, Limits(256, 8256, 65_536))
    for batch in (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256):
        yield {"batch": batch, "ms": _step_seconds(sampler, batch, context=128) * 1e3}


def decode_presets(world: World) -> Iterator[Row]:
    """What the scale search, BF16 activations and FP8 cost or save."""
    for preset in ("nvfp4_rl", "nvfp4_search", "nvfp4_weight_only", "nvfp4_long"):
        sampler = full_sampler(world, load_precision(preset, {}), Limits(64, 8256, 150_000))
        times = {
            f"{size} x {context:,}, ms": _step_seconds(sampler, size, context) * 1e3 for size, context in _OTHER_CASES
        }
        yield {"preset": preset, **times}
        del sampler
        free_memory()


def weights(world: World) -> Iterator[Row]:
    """The trainer's quantization and the sampler's load, for 48 layers that are all NVFP4."""
    before = torch.cuda.memory_allocated()
    flagship = Sampler(blueprint(world, QWEN3, FLAGSHIP), world.alone, Limits(1, 64, 64))
    size = torch.cuda.memory_allocated() - before
    del flagship
    free_memory()
    sampler = Sampler(blueprint(world, QWEN3, Precision()), world.alone, Limits(1, 64, 64))
    source = random_model(world, QWEN3 | {"num_hidden_layers": 1}, Precision()).decoder.layers[0].mlp.experts

    def update() -> None:
        for layer in sampler.model.decoder.layers:
            for trained, sampling in zip(source.children(), layer.mlp.experts.children(), strict=True):
                trained.refresh()
                sampling.packed.load(trained.quantized)

    yield {"quantize and load, s": wall_seconds(update), "sampler's weights, flagship policy, GiB": size / GIB}


def weight_search(world: World) -> Iterator[Row]:
    """The trainer's quantization alone, for 48 layers that are all NVFP4."""
    for search in ("none", "weights"):
        model = random_model(world, QWEN3 | {"num_hidden_layers": 1}, Precision(scale_search=search))
        model.use_input_profiles(
            {each.name: random_profile(*each.shape[::2]) for each in model.blueprint.plan.searched}
        )
        yield {"scale_search": search, "s": QWEN3["num_hidden_layers"] * wall_seconds(model.refresh)}


def transformers_generate(world: World) -> Iterator[Row]:
    import transformers

    with world.device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**QWEN3), dtype=torch.bfloat16
        )
    spread_routing(model.model.embed_tokens.weight)
    batch, context = CASES[0]
    prompts = torch.randint(QWEN3["vocab_size"], (batch, context - _STEPS), device=world.device)
    stamps: list[torch.cuda.Event] = []

    def stamp(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        stamps.append(torch.cuda.Event(enable_timing=True))
        stamps[-1].record()
        return scores

    options = {"do_sample": True, "top_k": 0, "min_new_tokens": 3 * _STEPS, "max_new_tokens": 3 * _STEPS}
    model.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[stamp], **options)
    torch.cuda.synchronize()
    seconds = stamps[_STEPS - 1].elapsed_time(stamps[-1]) / 1e3 / (2 * _STEPS)
    yield {
        "transformers": transformers.__version__,
        "batch": batch,
        "context": context,
        "BF16 tokens/s": batch / seconds,
    }


def _seconds_and_floor(sampler: Sampler, batch: int, context: int) -> tuple[float, float]:
    with _watching_routes(sampler) as offsets:
        seconds = _step_seconds(sampler, batch, context)
    return seconds, _floor_seconds(sampler, offsets, batch, context)


def _step_seconds(sampler: Sampler, batch: int, context: int) -> float:
    prompts = [random_tokens(context - 2 * _STEPS, sampler.model.blueprint.spec.config) for _ in range(batch)]
    sampler.scheduler.cache.forget()
    sampler.generate(Request(prompt, [0], 1) for prompt in prompts)  # into the cache, so that all begin together
    for seed, prompt in enumerate(prompts):
        sampler.submit(Request(prompt, [seed], 4 * _STEPS + 1))
    sampler.step()
    assert all(completion.response for completion in sampler.scheduler.running) and not sampler.scheduler.waiting
    seconds = wall_seconds(lambda: [sampler.step() for _ in range(_STEPS)]) / _STEPS
    assert not sampler.busy
    return seconds


@contextmanager
def _watching_routes(sampler: Sampler) -> Iterator[dict[int, torch.Tensor]]:
    """Keep each layer's last expert offsets. Those of a captured graph are written again by every replay."""
    offsets: dict[int, torch.Tensor] = {}

    def keep(layer: int, _: object, arguments: tuple[Any, ...]) -> None:
        offsets[layer] = arguments[-1].layout.offsets

    with ExitStack() as hooks:
        for number in sampler.model.blueprint.spec.routed_layers:
            experts = sampler.model.decoder.layers[number].mlp.experts
            hooks.enter_context(experts.register_forward_pre_hook(partial(keep, number)))
        yield offsets


def _floor_seconds(sampler: Sampler, offsets: dict[int, torch.Tensor], batch: int, context: int) -> float:
    """The time to read the cache, the dense weights, and the experts that the last step chose."""
    spec = sampler.model.blueprint.spec
    states = cached_states(sampler.model.blueprint.plan.precision, spec)
    total = batch * context * sum(state.token_bytes for state in states if isinstance(state, Paged))
    for weight, module in sampler.model.named_weights():
        size = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
        if weight.is_routed and weight.layer is not None:
            size *= int(offsets[weight.layer].diff().count_nonzero()) / spec.ffn.experts
        total += 0 if weight.name == EMBEDDING else size
    return total / bandwidth()
