"""The pip environment alone compiles the GPU kernels."""

import json
import re

from tests.processes import ENVIRONMENT, ROOT, python_command, run


def launched_triton_kernels():
    for path in (ROOT / "nvfp4_rl/backends/triton").glob("*.py"):
        for name in re.findall(r"(\w+_kernel)\[", path.read_text()):
            yield f"nvfp4_rl.backends.triton.{path.stem}.{name}"


def test_every_kernel_compiles_for_hopper_without_a_cuda_toolkit(tmp_path):
    caches = {name: str(tmp_path / name) for name in ("TRITON_CACHE_DIR", "HUMMING_CACHE_DIR", "HUMMING_TMP_DIR")}
    no_programs = {"PATH": "", "PYTHONPATH": ENVIRONMENT["PYTHONPATH"], "HOME": str(tmp_path)}
    run(python_command("-m", "tests.backends.compile_worker", tmp_path / "out.json"), env=no_programs | caches)
    compiled = json.loads((tmp_path / "out.json").read_text())
    assert set(compiled["triton"]) == set(launched_triton_kernels())
    assert all(compiled["triton"].values())
    assert compiled["humming"] == {"HummingKernel": 8, "RepackWeightKernel": 2}
