"""Writing a run's newest weights as a Hugging Face folder, with one shard in memory at a time."""

import json
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nvfp4_rl.config.architecture import Architecture, parse_architecture
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.config.saved import TENSOR_CHECKSUMS, Saved, latest
from nvfp4_rl.errors import UserError
from nvfp4_rl.export import layouts
from nvfp4_rl.kernels.quantize import quantize_rows
from nvfp4_rl.model.huggingface import unfuse
from nvfp4_rl.model.megatron_checkpoint import read_weight
from nvfp4_rl.model.parallel import Rendezvous, start_world
from nvfp4_rl.precision.policy import Policy, recipe_policy
from nvfp4_rl.precision.schemes import quantization
from nvfp4_rl.quant.nvfp4 import NVFP4Tensor

SHARD_BYTES = 4 << 30
_SCRATCH = ".export.partial"


def export(run: Path, target: Path, layout: str) -> str:
    """Return what to tell the user. `run` is an `output_dir`, or one checkpoint in it."""
    saved = Saved.read(run) if (run / "training").is_dir() else latest(run / "checkpoints")
    if saved is None:
        raise UserError(f"{run} has no checkpoint. Give the output_dir of a run.")
    if target.exists() and (not target.is_dir() or any(entry.name != _SCRATCH for entry in target.iterdir())):
        raise UserError(f"{target} exists already. Give a new or empty folder.")
    source = saved.weights
    saved.verify(saved.files(source))
    model = parse_architecture(json.loads((source / "config.json").read_text()))
    policy = recipe_policy(saved.recipe, model, "rollout")
    if layout != "bf16":
        layouts.check_expressible(policy, model, layout)

    try:
        with _filling(target.resolve()) as folder:
            not_for_serving = shutil.ignore_patterns("*.distcp", "*metadata*", "common.pt", TENSOR_CHECKSUMS)
            shutil.copytree(source, folder, ignore=not_for_serving, dirs_exist_ok=True)
            _write_config(folder, model, None if layout == "bf16" else layouts.quantization_config(layout, policy))
            with start_world(Rendezvous.alone(), Parallel(), "cpu"):
                _write_shards(folder, _tensors(source, model, policy, layout))
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {target}: {error}") from None
    done = f"Wrote step {saved.step} to {target}."
    if layout != "bf16":
        return f"{done}\n{layouts.serving_advice(layout, policy.precision, shlex.quote(str(target)))}"
    return done + " These are the weights before quantization, not quite the policy that was trained." * bool(
        policy.quantized
    )


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """Write inside `target`, since a working folder or a mount point cannot be replaced, and move the files up."""
    is_new, scratch = not target.exists(), target / _SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)  # of an export that was killed
    scratch.mkdir(parents=True)
    try:
        yield scratch
        # Nothing loads a folder without its config, so that comes last.
        for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):
            file.rename(target / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new and not any(target.iterdir()):
            target.rmdir()


def _tensors(source: Path, model: Architecture, policy: Policy, layout: str) -> Iterator[dict[str, Tensor]]:
    for choice in policy.choices.values():
        weight, how = choice.weight, quantization(choice.format, policy.precision)
        values = read_weight(source, weight, model.layers)
        if layout == "bf16" or how is None:
            yield unfuse(weight, values, model, per_expert=not model.family.stacked_experts)
            continue
        # The call that the trainer makes, so these are the bytes that its sampler had.
        q = quantize_rows(values.flatten(0, 1), how.weights, len(values))
        assert isinstance(q, NVFP4Tensor)
        codes, scales = (unfuse(weight, part, model, per_expert=True) for part in (q.codes, q.scales))
        tensors: dict[str, Tensor] = {}
        for name, amax in zip(codes, q.amax.repeat_interleave(len(weight.modules)), strict=True):
            parts = layouts.projection(layout, codes[name], scales[name], amax, how.weights.peak)
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        yield tensors


def _write_shards(folder: Path, parameters: Iterator[dict[str, Tensor]]) -> None:
    index: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_batched(parameters), 1):
        save_file(shard, folder / (file := f"model-{number:05}.safetensors"), metadata={"format": "pt"})
        index |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": index})


def _batched(parameters: Iterator[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for tensors in parameters:
        if shard and sum(tensor.nbytes for tensor in (shard | tensors).values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= tensors
    yield shard


def _write_config(folder: Path, model: Architecture, quantization_config: dict[str, Any] | None) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model.config["model_type"]]]} | model.config
    config |= {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    _write_json(
        folder / "config.json", config | ({"quantization_config": quantization_config} if quantization_config else {})
    )


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
