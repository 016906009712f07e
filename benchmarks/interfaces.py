"""What a user waits for beside a step: the public quantizers, top-p, other GPUs' kernels, checkpoints and a start."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from benchmarks.jobs import train
from benchmarks.models import FLAGSHIP, QWEN3, blueprint, free_memory, full_sampler, random_tokens, spread_routing
from benchmarks.tables import Row
from benchmarks.timing import bandwidth, kernel_seconds, wall_seconds
from nvfp4_rl import fake_quantize, quantize
from nvfp4_rl.checkpoint.loading import load_or_initialize
from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.config.launch import Kernels
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.requests import Request, SamplingParams
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.jobs.export import export
from nvfp4_rl.jobs.planning import model_spec
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.quant import formats
from nvfp4_rl.rollout.weight_updates import update_sampler
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.policy import Policy
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.trainer import Trainer

_MATRICES = [(16, 2048), (65536, 2048)]
_METHODS: dict[str, dict[str, Any]] = {
    "plain": {},
    "four-over-six": {"four_over_six": "mse", "bound": 256},
    "four-over-six, one scale": {"four_over_six": "mse", "bound": 256, "scale": "tensor"},
}
_SAMPLINGS = {
    "plain": SamplingParams(),
    "training's top-p": SamplingParams(top_p=0.95, records_sets=True),
    "evaluation's top-p": SamplingParams(top_p=0.95),
}
_TEMPERATURES = (0.15, 1.0)  # random weights keep a few tokens at the first, as trained ones do, and most at the second
_SHORT_CONTEXT = 16
_TWO_LAYERS = QWEN3 | {"num_hidden_layers": 2, "vocab_size": 6336}  # the head keeps its share of the work
_TO_SAVE = ["model.config.num_hidden_layers=1", "model.config.num_experts=16"]  # 2 GB with Adam's state
_RECIPE = Path(__file__).with_name("rl_step.yaml")
_BATCHES = (16, 256)
_CONTEXT = 512
_TOKENS = 8192
_CALLS = 8  # in each timing


def public_quantizers(world: World) -> Iterator[Row]:
    """BF16 matrices. A call's time has the host's work in it, and its kernels' time has not."""
    for shape, (method, options) in product(_MATRICES, _METHODS.items()):
        x = torch.randn(shape, dtype=torch.bfloat16, device=world.device)
        packed = sum(part.nbytes for part in formats.to_parts(quantize(x, **options)))
        for function, written in ((quantize, packed), (fake_quantize, x.nbytes)):
            call = partial(function, x, **options)
            seconds = _seconds_of_each(call)
            yield {
                "function": function.__name__,
                "matrix": f"{shape[0]:,} x {shape[1]:,}",
                "method": method,
                "us": seconds * 1e6,
                "its kernels, us": kernel_seconds(call) * 1e6,
                "x floor": seconds * bandwidth() / (x.nbytes + written),
            }


def top_p(world: World) -> Iterator[Row]:
    """Whole sampler steps, in the flagship's precision."""
    return top_p_steps(full_sampler(world, FLAGSHIP, Limits(128, 8256, 65_536)))


def top_p_steps(sampler: Sampler, batches: Sequence[int] = (16, 128)) -> Iterator[Row]:
    """Time a sampler that has no drafter, at top-p 0.95."""
    for temperature in _TEMPERATURES:
        samplings = {name: replace(each, temperature=temperature) for name, each in _SAMPLINGS.items()}
        [[recorded]] = sampler.generate([Request([0], [0], _SHORT_CONTEXT, samplings["training's top-p"])])
        for batch in batches:
            seconds = {name: _step_seconds(sampler, batch, each, _SHORT_CONTEXT) for name, each in samplings.items()}
            row = {"temperature": temperature, "mean set in training": float(np.mean(recorded.kept.sizes))}
            yield {**row, "batch": batch, **{f"{name}, ms": each * 1e3 for name, each in seconds.items()}}


def portable(world: World) -> Iterator[Row]:
    """Two NVFP4 layers: sampler steps, and a training step on one sequence."""
    ours, theirs = (_steps_with(world, kernels) for kernels in ("hopper", "portable"))
    for step, seconds in ours.items():
        yield {"": step, "hopper ms": seconds * 1e3, "portable ms": theirs[step] * 1e3, "ratio": theirs[step] / seconds}


def checkpoints(world: World) -> Iterator[Row]:
    """One layer with 16 of its experts, under `TMPDIR`. What is read is still in the page cache."""
    recipe = load_recipe(_RECIPE, _TO_SAVE)
    policy = Policy(_trainer(world, _model(world, model_spec(recipe).config)), Chat(byte_tokenizer(), frozenset()))
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "step_00000001")

        def load() -> None:
            load_or_initialize(policy.model, folder / "weights", recipe.seed, world)
            policy.restore(Saved.read(folder))

        saving = _seconds_once(partial(policy.save, folder, {"step": 1, "recipe": recipe.masked(), "inputs": {}}))
        yield _rate("save, with Adam's state", saving, folder)
        yield _rate("load, with Adam's state", _seconds_once(load), folder)
        # An export starts a world of its own. Its imports are not timed.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for layout in ("bf16", "modelopt"):
                seconds = process.submit(_export_seconds, folder, Path(scratch, layout), layout).result()
                yield _rate(f"export as {layout}, by the weights read", seconds, folder / "weights")


def start_up(world: World) -> Iterator[Row]:
    """From `nvfp4-rl train` to the end of the quickstart's first step of RL. The second run has compiled kernels."""
    settings = ["pretrain.steps=0", "steps=1", "eval.prompts=16", f"launch.device={world.device.type}"]
    for run in ("first", "second"):
        with TemporaryDirectory() as scratch:
            start = time.time()
            train("quickstart.yaml", Path(scratch), settings)
            yield {"run": run, "s": Path(scratch, "metrics.jsonl").stat().st_mtime - start}


def _model(world: World, config: dict[str, Any], kernels: Kernels = "auto") -> LanguageModel:
    model = LanguageModel(replace(blueprint(world, config, Precision()), kernels=kernels), world.pg_collection)
    model.initialize(seed=0)
    spread_routing(model.embedding.word_embeddings.weight)
    model.refresh()
    return model


def _sampler(world: World, model: LanguageModel) -> Sampler:
    batch = max(_BATCHES)
    sampler = Sampler(model.blueprint, world.alone, Limits(batch, 2 * _CONTEXT, batch * 2 * _CONTEXT))
    update_sampler(sampler, model, 0)
    return sampler


def _trainer(world: World, model: LanguageModel) -> Trainer:
    return Trainer(model, MicroBatchRunner(world, _TOKENS), Optimizer())


def _steps_with(world: World, kernels: Kernels) -> dict[str, float]:
    free_memory()
    model = _model(world, _TWO_LAYERS, kernels)
    sampler = _sampler(world, model)
    seconds = {f"decode, batch {batch}": _step_seconds(sampler, batch, SamplingParams()) for batch in _BATCHES}
    sample = Sample(np.array(random_tokens(_TOKENS + 1, _TWO_LAYERS)), np.arange(1, _TOKENS + 1))
    step = partial(_trainer(world, model).step, [sample], lambda scores, _: (-scores["logprobs"].mean(), {}))
    return seconds | {f"training, {_TOKENS:,} tokens": wall_seconds(step)}


def _step_seconds(sampler: Sampler, batch: int, sampling: SamplingParams, context: int = _CONTEXT) -> float:
    prompts = [random_tokens(context + 1, sampler.model.blueprint.spec.config) for _ in range(batch)]
    sampler.scheduler.cache.forget()
    sampler.generate(Request(prompt, [0], 1) for prompt in prompts)  # into the cache, so that all begin together
    for seed, prompt in enumerate(prompts):
        sampler.submit(Request(prompt, [seed], 4 * _CALLS + 1, sampling))
    sampler.step()
    seconds = _seconds_of_each(sampler.step)
    assert not sampler.busy
    return seconds


def _seconds_of_each(work: Callable[[], object]) -> float:
    def calls() -> None:
        for _ in range(_CALLS):
            work()

    return wall_seconds(calls) / _CALLS


def _seconds_once(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _export_seconds(checkpoint: Path, target: Path, layout: str) -> float:
    start = time.perf_counter()
    export(checkpoint, target, layout)
    return time.perf_counter() - start


def _rate(name: str, seconds: float, folder: Path) -> Row:
    gigabytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e9
    return {"": name, "GB": gigabytes, "s": seconds, "GB/s": gigabytes / seconds}
