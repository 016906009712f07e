"""The `launch` section: where the job runs."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from nvfp4_rl.config.fields import Count, Positive, Section
from nvfp4_rl.config.yaml_text import Unquoted

# NeMo-Run writes these into the batch script unquoted.
Word = Annotated[str, Field(pattern=r"^[\w@%+=:,./#-]+$")]

Kernels = Literal["auto", "hopper", "portable", "blackwell"]

# Options that the job depends on, and what to set instead.
_SBATCH_KEYS = {
    "nodes": "launch.nodes",
    "ntasks": "launch.processes",
    "ntasks-per-node": "launch.processes",
    "signal": "launch.slurm.save_seconds",
    "no-requeue": "launch.slurm.requeues",
    "time": "launch.slurm.time",
    "mem": "launch.slurm.memory",
    "output": "output_dir",
    "error": "output_dir",
}


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"expected one line of printable text, not {text!r}")
    return text


def _flag_or_text(value: Any) -> Any:
    """Turn `true` and `false` into flags. `no` and `off` stay text, as values of some Slurm options."""
    if isinstance(value, Unquoted) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return value


def _option_names(options: dict[str, Any]) -> dict[str, Any]:
    named = {name.removeprefix("--").replace("_", "-"): value for name, value in options.items()}
    for name, value in named.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"expected an option's long name, such as cpus-per-task, not '{name}'")
        if name in _SBATCH_KEYS:
            raise ValueError(f"'{name}' follows from {_SBATCH_KEYS[name]}: set that")
        if isinstance(value, str):
            _one_line(value)
    return named


def _variable_names(variables: dict[str, str]) -> dict[str, str]:
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"'{name}' is not the name of an environment variable")
    return variables


Line = Annotated[str, AfterValidator(_one_line)]
Options = Annotated[
    dict[str, Annotated[bool | str | None, BeforeValidator(_flag_or_text)]], AfterValidator(_option_names)
]


class Tunnel(Section):
    host: Word
    """The login node, to submit from another machine. The recipe's paths are then the cluster's."""
    user: Word
    """Your user name on the login node."""
    job_dir: Word
    """A folder on the cluster for NeMo-Run's scripts."""
    identity: str | None = None
    """The file with your private SSH key."""


class Slurm(Section):
    account: Word | None = None
    """The account that the job is charged to. Only a dry run works without one."""
    partition: Word | None = None
    """The partition to submit to. The default is the cluster's."""
    qos: Line | None = None
    """The quality of service. The default is the cluster's."""
    constraint: Line | None = None
    """Features that the nodes must have, such as `h100&ib`."""
    memory: Line | None = "0"
    """Host memory per node, as `--mem` takes it. 0 is all of it, and `null` leaves the option out."""
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] = "4:00:00"
    """The time limit, as `sbatch` takes it."""
    container: str | None = None
    """An image for Pyxis that has this package installed."""
    mounts: list[str] = []
    """`HOST:CONTAINER` folders. They must cover `output_dir`, any local input and the hub's cache."""
    sbatch: Options = {}
    """Further options by their long names, such as `{gres: "gpu:8"}`. `true` is a flag, and `null` drops a default."""
    srun: Options = {}
    """Further options of `srun`, written like those of `sbatch`."""
    setup: list[str] = []
    """Shell lines to run before the job, outside the container, such as `module load gcc`. All must succeed."""
    requeues: Count | None = None
    """How often the job may be queued again. By default, until the run is done."""
    retries: Count = 2
    """How often in a row a job that crashed or ran out of time without a new checkpoint is queued again."""
    save_seconds: Positive = 300
    """How long before the time limit the job is told to save and exit."""
    ssh: Tunnel | None = None

    @property
    def time_limit(self) -> timedelta:
        """`time` as a duration. Slurm reads `M`, `M:S` and `H:M:S`, and after days `H`, `H:M` and `H:M:S`."""
        days, _, clock = self.time.rpartition("-")
        numbers = [int(number) for number in clock.split(":")]
        units = ("hours", "minutes", "seconds") if days or len(numbers) == 3 else ("minutes", "seconds")
        return timedelta(days=int(days or 0), **dict(zip(units, numbers, strict=False)))


class Launch(Section):
    executor: Literal["local", "slurm"] = "local"
    """Where NeMo-Run starts the job."""
    nodes: Positive = 1
    """How many machines the job runs on."""
    processes: Positive = 1
    """Processes per node, one for each GPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the GPUs if the machine has any."""
    kernels: Kernels = "auto"
    """`auto` takes the GPU's own, or else the portable ones. Those run on any GPU from Ampere on."""
    gpu_memory: Annotated[float, Field(gt=0)] | None = None
    """Each GPU's GiB, for `plan` and `rehearse`. The default is this machine's for a local job, and else 79."""
    env: Annotated[dict[str, str], AfterValidator(_variable_names)] = {}
    """Environment variables for every rank. Their values count as [secrets](recipes.md#secrets)."""
    timeout_minutes: Positive | None = None
    """How long a rank waits for the others. The default is 120, or 30 where the launcher has done the downloads."""
    slurm: Slurm = Slurm()

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes

    @property
    def timeout(self) -> timedelta:
        fetched = self.executor == "slurm" and self.slurm.ssh is None
        return timedelta(minutes=self.timeout_minutes or (30 if fetched else 120))
