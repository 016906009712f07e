import pytest

from tests.processes import ENVIRONMENT


@pytest.fixture
def place(tmp_path):
    """Where a launcher runs, as options of `subprocess`."""
    return {"cwd": tmp_path, "env": ENVIRONMENT | {"NEMORUN_HOME": str(tmp_path / "nemo")}}
