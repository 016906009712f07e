"""The pip environment alone compiles the GPU kernels, within each chip's shared memory."""

import json
import re

import pytest

from tests.processes import ENVIRONMENT, ROOT, python_command, run

NATIVE = "block_scaled._matmul_kernel"
ONLY_IN = {NATIVE: "blackwell", "combine._pieces_kernel": "hopper", "delta_rule._walk_kernel": "portable"}
GEMM_MODULES = {"attention", "block_scaled", "grouped", "latent_attention", "linear"}


def launched_triton_kernels():
    for path in (ROOT / "nvfp4_rl/backends/triton").glob("*.py"):
        for name in re.findall(r"(\w+_kernel)\[", path.read_text()):
            yield f"{path.stem}.{name}"


def compiled_for(chip, backends, folder):
    caches = {name: str(folder / name) for name in ("TRITON_CACHE_DIR", "HUMMING_CACHE_DIR", "HUMMING_TMP_DIR")}
    no_programs = {"PATH": "", "PYTHONPATH": ENVIRONMENT["PYTHONPATH"], "HOME": str(folder)}
    command = python_command("-m", "tests.backends.compile_worker", folder / "out.json", chip, *backends)
    run(command, env=no_programs | caches)
    compiled = json.loads((folder / "out.json").read_text())
    unused = {kernel for kernel, backend in ONLY_IN.items() if backend not in backends}
    assert set(compiled["triton"]) == set(launched_triton_kernels()) - unused
    gemm_and_repacking = ["HummingKernel", "RepackWeightKernel"]
    assert compiled["humming"] == {"NVFP4Scheme": gemm_and_repacking, "FP8Scheme": gemm_and_repacking}
    return compiled


def products(compiled):
    """Return the tensor-core instructions of each kernel that has some, which every GEMM must."""
    found = {name: instructions for name, instructions in compiled.items() if instructions}
    assert set(found) == {name for name in compiled if name.split(".")[0] in GEMM_MODULES} - {"attention._fold_kernel"}
    return found


@pytest.mark.long
def test_hopper(tmp_path):
    compiled = compiled_for(90, ["hopper"], tmp_path)
    assert any(each.startswith("wgmma.") for each in products(compiled["triton"])["linear._matmul_kernel"])
    assert {name for name, _ in compiled["cuda"]} == {path.stem for path in ROOT.glob("nvfp4_rl/backends/cuda/*.cu")}
    for _, report in compiled[
        "cuda"
    ]:  # a small edit can cost a kernel its registers or its overlap, and half its speed
        assert " 0 bytes stack frame" in report and "Performance Loss" not in report, report


@pytest.mark.long
@pytest.mark.parametrize(("chip", "family"), [(80, "mma"), (89, "mma"), (100, "tcgen05"), (120, "mma")])
def test_other_chips_have_one_instruction_for_all_tiles_and_blackwell_has_its_fp4_one(tmp_path, chip, family):
    compiled = compiled_for(chip, ["portable", "blackwell"] if chip >= 100 else ["portable"], tmp_path)
    for name, (instruction, *others) in products(compiled["triton"]).items():
        assert not others, name
        assert instruction.startswith(f"{family}."), name
        assert ("kind::mxf4nvf4.block_scale" in instruction) == (name == NATIVE)
