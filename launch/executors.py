"""A recipe as a NeMo-Run task and executor.

The job gets the resolved recipe inside its script, as one quoted word. So it needs none of the files that the
recipe extends, later edits to those do not reach a requeued job, and nothing in it is read by a shell.
"""

import json
import shlex
import sys
from typing import Any

import nemo_run

from nvfp4_rl.config.recipe import Recipe


def script(recipe: Recipe) -> str:
    launch = recipe.launch
    same_files = launch.executor == "local" or not (launch.slurm.container or launch.slurm.ssh)
    python = shlex.quote(sys.executable) if same_files else "python3"
    values = recipe.model_dump(mode="json")
    values["launch"]["slurm"]["ssh"] = None  # the job is at the tunnel's other end, and checks its paths there
    # NeMo-Run rewrites "/nemo_run" wherever a script has it, so the slash is spelt as an escape.
    text = json.dumps(values, ensure_ascii=False).replace("/nemo_run", r"\/nemo_run")
    ranks = ""
    if launch.executor == "local" and launch.processes > 1:
        ranks = f"-m nvfp4_rl.launch.torchrun --standalone --nproc-per-node {launch.processes} "
    return (
        'set -eu\nrecipe="$(mktemp -d)/recipe.yaml"\n'
        f'printf %s {shlex.quote(text)} > "$recipe"\n'
        f'exec {python} {ranks}-m nvfp4_rl train "$recipe"\n'
    )


def executor(recipe: Recipe) -> Any:
    launch, slurm = recipe.launch, recipe.launch.slurm
    if launch.executor == "local":
        return nemo_run.LocalExecutor(env_vars={"PYTHONUNBUFFERED": "1"})
    tunnel = nemo_run.SSHTunnel(**slurm.ssh.model_dump()) if slurm.ssh else nemo_run.LocalTunnel(job_dir="")
    own_tools = "" if slurm.container or slurm.ssh else f'export PATH={shlex.quote(sys.prefix + "/bin")}:"$PATH"'
    return nemo_run.SlurmExecutor(
        account=slurm.account or "ACCOUNT",  # only a dry run gets here without one
        partition=slurm.partition,
        time=slurm.time,
        nodes=launch.nodes,
        ntasks_per_node=1,
        torchrun_nproc_per_node=launch.processes,
        gpus_per_node=None if launch.device == "cpu" else launch.processes,
        exclusive=True,
        signal=f"URG@{slurm.save_seconds}",  # torchrun ignores it. On TERM it would leave the ranks only 30 seconds
        retries=slurm.requeues,
        container_image=slurm.container,
        container_mounts=list(slurm.mounts),
        setup_lines=own_tools,
        job_name_prefix="nvfp4-rl.",
        launcher="torchrun",
        packager=nemo_run.Packager(),  # the package is installed where the job runs, so no code is shipped
        tunnel=tunnel,
        poll_estimated_start_time=False,
    )
