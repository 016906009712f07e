"""The tensors of a folder of safetensors files, read on demand. Block-FP8 and MXFP4 matrices are decoded to BF16."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.json_files import read_object
from nvfp4_rl.families.weight_files import weight_files
from nvfp4_rl.quant.minifloat import unpack_e2m1

_PLAIN_TYPES = ("BF16", "F16", "F32", "F64")
_EXPONENT_TYPES = ("F8_E8M0", "U8")  # UE8M0 scales, under their own type or as bytes
_SCALES = "_scale_inv"  # the ending of a block-FP8 matrix's factors, which decode it


def open_undecoded(folder: Path, files: ExitStack) -> dict[str, Any]:
    """Each has `get_shape`, and is read by slicing it."""
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except SafetensorError as error:
            raise UserError(f"{path} is damaged or incomplete: {error}.") from None
        names = file.keys()
        if repeated := tensors.keys() & names:
            raise UserError(f"{path} and another file both have {min(repeated)}. Remove the stale one.")
        tensors |= {name: file.get_slice(name) for name in names}
    return tensors


def open_tensors(folder: Path, files: ExitStack) -> dict[str, Any]:
    """The same, with only floating-point values."""
    return decoded(folder, open_undecoded(folder, files))


def decoded(folder: Path, undecoded: dict[str, Any]) -> dict[str, Any]:
    tensors = dict(undecoded)
    for name in undecoded:
        if (stem := name.removesuffix("_blocks")) != name and f"{stem}_scales" in undecoded:
            tensors[stem] = _MXFP4(stem, tensors.pop(name), tensors.pop(f"{stem}_scales"))
    encoded = [
        name
        for name, tensor in tensors.items()
        if tensor.get_dtype() not in _PLAIN_TYPES and not name.endswith(_SCALES)
    ]
    block = _block_size(folder) if encoded else None
    for name in encoded:
        codes = tensors[name]
        if codes.get_dtype() != "F8_E4M3" or not block or name + _SCALES not in tensors:
            raise UserError(
                f"{name} in {folder} is {codes.get_dtype()}. Of quantized weights only gpt-oss's MXFP4 can be read, "
                f"and block FP8 with its {_SCALES} tensors and a weight_block_size in config.json."
            )
        tensors[name] = _BlockFP8(name, codes, tensors.pop(name + _SCALES), block)
    return tensors


class _BlockFP8:
    def __init__(self, name: str, codes: Any, scales: Any, block: list[int]) -> None:
        if scales.get_dtype() not in (*_PLAIN_TYPES, *_EXPONENT_TYPES):
            raise UserError(f"{name}{_SCALES} is {scales.get_dtype()}. Block scales must be floats or UE8M0 bytes.")
        if len(codes.get_shape()) < 2:
            raise UserError(f"{name} is FP8, and only matrices can be.")
        *stack, rows, columns = codes.get_shape()
        needed = [*stack, -(-rows // block[0]), -(-columns // block[1])]
        if scales.get_shape() != needed:
            raise UserError(f"{name}{_SCALES} is {scales.get_shape()}, and blocks of {block} need {needed}.")
        self._codes = codes
        self._scales = scales
        self._block = block

    def get_shape(self) -> list[int]:
        return self._codes.get_shape()

    def __getitem__(self, matrices: slice) -> Tensor:
        """`matrices` is all of a lone matrix, or some of a stack."""
        codes = self._codes[matrices]
        rows, columns = codes.shape[-2:]
        scales = self._scales[matrices]
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        height, width = map(min, self._block, (rows, columns))
        scales = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
        return (codes.float() * scales[..., :rows, :columns]).to(torch.bfloat16)


class _MXFP4:
    """gpt-oss's experts: 32 codes of 4 bits in 16 bytes, and one power of 2 for them. Every value is exact in BF16."""

    def __init__(self, name: str, blocks: Any, scales: Any) -> None:
        shape = scales.get_shape()
        has_its_types = blocks.get_dtype() == "U8" and scales.get_dtype() in _EXPONENT_TYPES
        if not has_its_types or len(shape) != 3 or blocks.get_shape() != [*shape, 16]:
            found = f"{blocks.get_dtype()} {blocks.get_shape()} and {scales.get_dtype()} {shape}"
            raise UserError(f"{name}_blocks and its scales are {found}. MXFP4 has 16 bytes for each scale's one.")
        self._blocks = blocks
        self._scales = scales

    def get_dtype(self) -> str:
        return "BF16"

    def get_shape(self) -> list[int]:
        """As the family's BF16 files have them, with the outputs last."""
        experts, outputs, blocks = self._scales.get_shape()
        return [experts, 32 * blocks, outputs]

    def __getitem__(self, experts: slice) -> Tensor:
        matrices = [
            (unpack_e2m1(blocks) * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1).to(torch.bfloat16)
            for blocks, scales in zip(self._blocks[experts], self._scales[experts], strict=True)
        ]
        return torch.stack(matrices).mT


def _block_size(folder: Path) -> list[int] | None:
    file = folder / "config.json"
    quantization = read_object(file).get("quantization_config")
    match quantization.get("weight_block_size") if isinstance(quantization, dict) else None:
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return [rows, columns]
    raise UserError(f"weight_block_size in {file} must be two positive numbers, such as [128, 128].")
