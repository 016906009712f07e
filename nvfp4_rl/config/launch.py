"""The `launch` section: where the job runs."""

from typing import Annotated, Literal

from pydantic import Field

from nvfp4_rl.config.fields import Count, Positive, Section

# NeMo-Run writes these into the batch script unquoted.
Word = Annotated[str, Field(pattern=r"^[\w@%+=:,./#-]+$")]


class Tunnel(Section):
    host: Word
    """The login node, to submit from another machine. The recipe's paths are then the cluster's."""
    user: Word
    """Your account there."""
    job_dir: Word
    """A folder there for NeMo-Run's scripts and logs."""
    identity: str | None = None
    """A private key file."""


class Slurm(Section):
    account: Word | None = None
    """Required to submit a job."""
    partition: Word | None = None
    """The default is the cluster's."""
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] = "4:00:00"
    """The time limit, as `sbatch` takes it."""
    container: str | None = None
    """An image for Pyxis that has this package installed."""
    mounts: list[str] = []
    """`HOST:CONTAINER` folders. They must cover `output_dir` and any local input."""
    requeues: Count = 0
    """How often a job that ran out of time, or failed, is queued again. It resumes by itself."""
    save_seconds: Positive = 300
    """How long before the time limit the job is told to save and exit."""
    ssh: Tunnel | None = None


class Launch(Section):
    executor: Literal["local", "slurm"] = "local"
    """Where NeMo-Run starts the job."""
    nodes: Positive = 1
    """Machines."""
    processes: Positive = 1
    """Processes per node, one for each GPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the GPUs if the machine has any."""
    slurm: Slurm = Slurm()

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes
