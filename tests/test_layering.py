"""Rules for the project as a whole."""

import ast
import sys

import pytest

from nvfp4_rl.config.reference import with_current_table
from tests.processes import ROOT, run

# A package may import only from those before it.
ORDER = [
    "__version__",
    "errors",
    "text",
    "background",
    "progress",
    "patches",
    "config",
    "quant",
    "algorithms",
    "families",
    "envs",
    "data",
    "precision",
    "backends",
    "quantizers",
    "distributed",
    "model",
    "drafters",
    "integrations",
    "engine",
    "endpoint",
    "checkpoint",
    "report",
    "rollout",
    "train",
    "jobs",
    "launch",
    "commands",
    "api",
    "te",
]
WITHOUT_MEGATRON = set(ORDER[: ORDER.index("distributed")]) - {"data"}  # which reads Megatron's corpus format
READ_THE_WHOLE_RECIPE = ("config", "jobs", "launch", "commands", "api")


def imports_of(package):
    for path in (ROOT / "nvfp4_rl" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("package", sorted(path.parent.name for path in ROOT.glob("nvfp4_rl/*/__init__.py")))
def test_imports_run_one_way(package):
    allowed = [] if package == "recipes" else ORDER[: ORDER.index(package) + 1]
    for top, *rest in imports_of(package):
        assert top != "nvfp4_rl" or rest[0] in allowed
        assert top != "megatron" or package not in WITHOUT_MEGATRON
        assert rest[-1:] != ["Recipe"] or top != "nvfp4_rl" or package in READ_THE_WHOLE_RECIPE


def test_the_public_interface_loads_neither_megatron_nor_nemo_run():
    program = "import sys; from nvfp4_rl import *; print(sorted({'megatron', 'nemo_run'} & set(sys.modules)))"
    assert run([sys.executable, "-c", program]).stdout.splitlines()[-1] == "[]"


def test_the_recipe_reference_is_current():
    page = (ROOT / "docs/recipes.md").read_text()
    assert page == with_current_table(page)
