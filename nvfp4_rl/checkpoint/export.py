"""Writing a run's newest weights as a Hugging Face folder, with one shard in memory at a time."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from nvfp4_rl.backends.selection import select_backend
from nvfp4_rl.checkpoint import export_formats
from nvfp4_rl.checkpoint.carried import Carried, open_carried
from nvfp4_rl.checkpoint.huggingface import Naming
from nvfp4_rl.checkpoint.input_profiles import PROFILES, stored_input_profiles, write_input_profiles
from nvfp4_rl.checkpoint.policy import Reader
from nvfp4_rl.checkpoint.run_folder import CARRIED
from nvfp4_rl.checkpoint.saved import TENSOR_CHECKSUMS, Saved, checksums
from nvfp4_rl.checkpoint.shards import write_json, write_shards
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mtp import layer_counts
from nvfp4_rl.families.reading import without_withdrawn
from nvfp4_rl.families.spec import TEXT_CONFIG, ModelSpec
from nvfp4_rl.families.weight_files import ADAPTER_CONFIG, CHOSEN_FILE
from nvfp4_rl.precision.plan import PrecisionPlan
from nvfp4_rl.precision.schemes import quantization
from nvfp4_rl.quant import fp8
from nvfp4_rl.quant.nvfp4 import NVFP4Tensor

_SCRATCH = ".export.partial"
# transformers would load packed experts without their global scales, thousands of times too large. Engines pass over
# the key that names its weights' file, and transformers stops at one that names none, and shows it.
_NOT_FOR_TRANSFORMERS = {CHOSEN_FILE: "none: transformers misreads these NVFP4 files. Export with --format bf16."}


@contextmanager
def exporting(saved: Saved, target: Path) -> Iterator[Path]:
    """Check both ends, and give the folder to write to. Megatron's checkpoints can be read meanwhile."""
    if target.exists() and (not target.is_dir() or any(entry.name != _SCRATCH for entry in target.iterdir())):
        raise UserError(f"{target} exists already. Give a new or empty folder.")
    saved.verify(saved.files(saved.weights))
    try:
        with _filling(target.resolve()) as folder, start_world(Rendezvous.alone(), Parallel(), "cpu"):
            yield folder
            tensors = sorted(file.name for file in folder.iterdir() if file.name.endswith((".safetensors", PROFILES)))
            write_json(folder / TENSOR_CHECKSUMS, checksums(folder, tensors))
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {target}: {error}") from None


def write_model(
    saved: Saved,
    folder: Path,
    read: Reader,
    spec: ModelSpec,
    plan: PrecisionPlan,
    layout: str,
    base: Path | None = None,
) -> None:
    """The tokenizer and the profiles of any scale search come from `saved`. Carried tensors may lie with a `base`."""
    not_for_serving = shutil.ignore_patterns("*.distcp", "*metadata*", "common.pt", "state.json", PROFILES, CARRIED)
    shutil.copytree(saved.weights, folder, ignore=not_for_serving, dirs_exist_ok=True)
    profiles = stored_input_profiles(saved.weights)
    with open_carried(base or saved.weights, spec) as carried:
        _write_config(
            folder, spec, carried.head_layers, {} if layout == "bf16" else _nvfp4_keys(layout, plan, spec, carried)
        )
        write_shards(folder, chain(_tensors(read, profiles, spec, plan, layout), carried.tensors()))
    if layout == "bf16":  # whatever quantizes these weights needs them
        write_input_profiles(profiles, folder)


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """Write inside `target`, since a working folder or a mount point cannot be replaced, and move the files up."""
    is_new = not target.exists()
    scratch = target / _SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)  # of an export that was killed
    scratch.mkdir(parents=True)
    try:
        yield scratch
        # Nothing loads a folder without its config, so that comes last.
        for file in sorted(scratch.iterdir(), key=lambda file: file.name in ("config.json", ADAPTER_CONFIG)):
            file.rename(target / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new and not any(target.iterdir()):
            target.rmdir()


def _tensors(
    read: Reader, input_profiles: Mapping[str, Tensor], spec: ModelSpec, plan: PrecisionPlan, layout: str
) -> Iterator[dict[str, Tensor]]:
    naming = Naming(spec.spelling if layout == "bf16" else spec.spelling.in_nvfp4)
    searched = set(plan.searched)
    for choice in plan.choices.values():
        weight = choice.weight
        how = quantization(choice.stored_format, plan.precision)
        values = read(weight)
        if layout != "bf16" and choice.format != choice.stored_format:
            values = fp8.by_powers_of_two(values).dequantize(values.dtype)
        if layout == "bf16" or how is None:
            yield naming.split(weight, values)
            continue
        # The call that the trainer makes, so these are the bytes that its sampler had.
        if weight in searched and weight.name not in input_profiles:
            raise UserError(f"the checkpoint lacks the scale search's profile of {weight.name}. Use --format bf16.")
        profile = input_profiles[weight.name].to(values.device) if weight in searched else None
        q = select_backend(values.device).quantize(values.flatten(0, 1), how.weights, len(values), profile)
        assert isinstance(q, NVFP4Tensor)
        codes, scales = (naming.split(weight, part) for part in (q.codes, q.scales))
        tensors: dict[str, Tensor] = {}
        for name, amax in zip(codes, q.amax.repeat_interleave(len(weight.modules)), strict=True):
            parts = export_formats.projection(layout, codes[name], scales[name], amax, how.weights.peak)
            parts |= export_formats.placeholders(export_formats.LAYOUTS[layout], weight)
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        yield tensors


def _nvfp4_keys(layout: str, plan: PrecisionPlan, spec: ModelSpec, carried: Carried) -> dict[str, Any]:
    described = export_formats.quantization_config(layout, plan, spec, carried.head_layers, carried.vision_modules)
    keys: dict[str, Any] = {"quantization_config": described}
    if not spec.moe:
        keys[export_formats.ACTIVATIONS] = plan.precision.activations
    return keys if export_formats.transformers_reads(layout, spec) else keys | _NOT_FOR_TRANSFORMERS


def _write_config(folder: Path, spec: ModelSpec, head_layers: int, further_keys: dict[str, Any]) -> None:
    from transformers.models.auto import modeling_auto as auto

    is_multimodal = spec.spelling.is_multimodal
    classes = (
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if is_multimodal else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    config: dict[str, Any] = {"architectures": [classes[spec.family]]} | without_withdrawn(spec.config)
    config.pop("auto_map", None)  # it names code, which is not copied
    config.pop(CHOSEN_FILE, None)  # it names a file of the base
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), "bfloat16")
    config |= {"model_type": spec.family} | dict(spec.spelling.implied_keys) | dtypes
    (config[TEXT_CONFIG] if is_multimodal else config).update(dtypes | dict.fromkeys(layer_counts(spec), head_layers))
    write_json(folder / "config.json", config | further_keys)
