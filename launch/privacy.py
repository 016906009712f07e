"""NeMo-Run's scripts and configs hold the whole recipe, secrets included, and it would let everyone read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

_OWNER = 0o700


@contextmanager
def kept_private(experiment: Any) -> Iterator[None]:
    """Start the experiment inside. A umask would not do: NeMo-Run overrides it, and the job would inherit it."""
    (job,) = experiment.jobs
    folder = Path(job.executor.experiment_dir)
    folder.mkdir(_OWNER, parents=True)  # its copy on a cluster gets the same mode
    try:
        # `run` would refuse a folder that exists. `tests/test_private_apis.py` lists this private method.
        with patch.object(experiment, "_prepare", partial(experiment._prepare, exist_ok=True)):
            yield
    finally:
        for path in folder.rglob("*"):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & _OWNER)
