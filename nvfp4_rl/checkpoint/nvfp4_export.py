"""Reading an NVFP4 export into a sampler. Its bytes are used as they are, and nothing is quantized again."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4_rl.checkpoint.export_formats import LAYOUTS, Layout, placeholders, was_weight_only
from nvfp4_rl.checkpoint.huggingface import Naming, read_into
from nvfp4_rl.checkpoint.stored_tensors import open_undecoded
from nvfp4_rl.checkpoint.tensor_check import check_tensors, only_the_policys
from nvfp4_rl.errors import SettingError, UserError
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import PackedProjection
from nvfp4_rl.quant.nvfp4 import BLOCK


def read_nvfp4_export(folder: Path, sampler: LanguageModel) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield each of this rank's parameters as a trainer would send it."""
    blueprint = sampler.blueprint
    layout = LAYOUTS[str(blueprint.spec.quantized_as)]
    naming = Naming(blueprint.spec.spelling.in_nvfp4)
    with ExitStack() as files:
        stored = only_the_policys(folder, open_undecoded(folder, files), blueprint.spec)
        _check(folder, stored, blueprint, naming, layout)
        for weight, module in sampler.named_weights():
            experts = sampler.local_experts() if weight.is_routed else range(1)
            if isinstance(module, PackedProjection):
                peak = module.quantization.weights.peak
                matrices = [_packed(stored, _modules(naming, weight, expert), layout, peak) for expert in experts]
                yield weight.name, [torch.cat(parts).to(blueprint.device) for parts in zip(*matrices, strict=True)]
            else:
                shape = (len(experts), *weight.shape[1:]) if weight.is_routed else weight.shape
                values = torch.empty(shape, dtype=blueprint.dtype_of(weight), device=blueprint.device)
                read_into(values, weight, experts, stored, naming)
                yield weight.name, [values]


def _modules(naming: Naming, weight: Weight, expert: int) -> list[str]:
    return [name.removesuffix(".weight") for name in naming.parts(weight, expert)]


def _packed(stored: dict[str, Any], modules: list[str], layout: Layout, peak: float) -> list[Tensor]:
    """Return the codes, the block scales and the `amax` of one expert's matrix."""
    codes = torch.cat([stored[f"{module}.{layout.codes}"][:] for module in modules])
    scales = torch.cat([stored[f"{module}.weight_scale"][:].view(torch.uint8) for module in modules])
    factor, *others = (stored[f"{module}.{layout.factor}"][...].reshape(1) for module in modules)
    if any(other != factor for other in others):
        raise UserError(f"{' and '.join(modules)} differ in {layout.factor}, and are multiplied as one matrix.")
    amax = peak / factor if layout.factor_encodes else peak * factor
    # The largest of BF16 weights is a BF16 value. Returning to it undoes the rounding of the stored factor.
    rounded = amax.bfloat16().float()
    return [codes, scales, rounded.where(rounded.isclose(amax, rtol=1e-6, atol=0), amax)]


def _check(folder: Path, stored: dict[str, Any], blueprint: Blueprint, naming: Naming, layout: Layout) -> None:
    if was_weight_only(blueprint.spec.config) and blueprint.plan.precision.activations != "bf16":
        problem = f"quantizes activations, and {folder} is marked as weight-only, so no engine would."
        raise SettingError("precision", f"{problem} Use the precision of the run that was exported.")
    expected: dict[str, tuple[int, ...]] = {}
    for choice in blueprint.plan.choices.values():
        for name, shape in naming.shapes(choice.weight).items():
            module = name.removesuffix(".weight")
            found = "nvfp4" if f"{module}.weight_scale" in stored else "bf16"
            if found != choice.stored_format and (name in stored or found == "nvfp4"):
                problem = f"gives {module} the format {choice.stored_format}, and {folder} has it in {found}."
                raise SettingError("precision", f"{problem} Use the precision of the run that was exported.")
            if choice.stored_format == "bf16":
                expected[name] = shape
                continue
            rows, columns = shape
            expected[f"{module}.{layout.codes}"] = (rows, columns // 2)
            expected[f"{module}.weight_scale"] = (rows, columns // BLOCK)
            expected[f"{module}.{layout.factor}"] = layout.factor_shape
            expected |= {f"{module}.{name}": layout.factor_shape for name in placeholders(layout, choice.weight)}
    check_tensors(folder, {name: tuple(tensor.get_shape()) for name, tensor in stored.items()}, expected)
