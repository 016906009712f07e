"""A recipe's `launch` section as a NeMo-Run executor."""

from dataclasses import dataclass
from typing import Any

import nemo_run
from nemo_run.core.execution.slurm import SlurmJobDetails

from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.launch.scripts import quote, quote_path, slurm_setup


@dataclass(kw_only=True, repr=False)
class _OutputThroughSrun(SlurmJobDetails):
    """The ranks' output joins the batch script's, which `batch.sh` sends to `output_dir`."""

    @property
    def srun_stdout(self) -> str:
        return "all"


def executor(recipe: Recipe) -> Any:
    launch = recipe.launch
    slurm = recipe.launch.slurm
    if launch.executor == "local":
        return nemo_run.LocalExecutor(env_vars={"PYTHONUNBUFFERED": "1"})
    defaults = {
        "partition": slurm.partition,
        "qos": slurm.qos,
        "constraint": slurm.constraint,
        "mem": slurm.memory,  # an exclusive job gets all of a node's CPUs, but only the memory that it asks for
        "gpus-per-node": None if launch.device == "cpu" else launch.processes,
        "exclusive": True,
    }
    if slurm.sbatch.keys() & {"mem-per-cpu", "mem-per-gpu"}:  # sbatch takes only one way to ask
        del defaults["mem"]
    # NeMo-Run quotes the options of sbatch, and none of srun.
    return nemo_run.SlurmExecutor(
        account=slurm.account or "ACCOUNT",  # only a dry run gets here without one
        time=slurm.time,
        nodes=launch.nodes,
        ntasks_per_node=1,
        signal=f"URG@{slurm.save_seconds}",  # torchrun ignores it. TERM would also end srun and the rewards
        additional_parameters={
            name.replace("-", "_"): value for name, value in _given(defaults | slurm.sbatch).items()
        },
        srun_args=[quote(_option(name, value)) for name, value in _given(slurm.srun).items()],
        container_image=quote_path(slurm.container) if slurm.container else None,
        container_mounts=[quote(mount) for mount in slurm.mounts],
        setup_lines=slurm_setup(recipe),
        job_name_prefix="nvfp4-rl.",
        job_details=_OutputThroughSrun(),
        packager=nemo_run.Packager(),  # the package is installed where the job runs, so no code is shipped
        tunnel=nemo_run.SSHTunnel(**slurm.ssh.model_dump()) if slurm.ssh else nemo_run.LocalTunnel(job_dir=""),
        poll_estimated_start_time=False,
    )


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _option(name: str, value: str | bool) -> str:
    return f"--{name}" if value is True else f"--{name}={value}"
