"""A reward in verl's form: run the response's program on the row's tests.

THERE IS NO SANDBOX. The model's code runs with your permissions, your files and your network. Run the job in a
container that it may wreck, or replace `_passes` with a call to a sandbox service.

`reward_model.ground_truth` is `{"inputs": [...], "outputs": [...]}`, or the JSON text of that, as in APPS and TACO.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_CODE_BLOCK = re.compile(r"```(?:python|py)?\n(.*?)```", re.DOTALL)


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, seconds: float = 5
) -> dict[str, float]:
    tests = json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth
    cases = list(zip(tests["inputs"], tests["outputs"], strict=True))
    programs = _CODE_BLOCK.findall(solution_str.rpartition("</think>")[2])
    passed = sum(_passes(programs[-1], given, expected, seconds) for given, expected in cases) if programs else 0
    return {"score": float(passed == len(cases)), "passed_share": passed / len(cases), "has_code": bool(programs)}


def _passes(program: str, given: str, expected: str, seconds: float) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_text(program, encoding="utf-8")
        try:
            result = subprocess.run(
                [sys.executable, "-I", "main.py"],
                input=given.encode(),
                capture_output=True,
                cwd=folder,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return False
    return result.returncode == 0 and result.stdout.split() == expected.encode().split()
