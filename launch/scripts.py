"""The shell text of a job.

The job gets the resolved recipe inside its script, as one quoted word. So it needs none of the files that the
recipe extends, later edits to those do not reach a requeued job, and nothing in it is read by a shell.
"""

import re
import shlex
import sys
from pathlib import Path

from nvfp4_rl.checkpoint.run_folder import LOGS
from nvfp4_rl.config import yaml_text
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.secrets import masked
from nvfp4_rl.launch.mounts import host_output_dir

# A home folder may be read-only in a container, and Humming's file locks do not hold between nodes.
_NODE_LOCAL_CACHES = """\
caches="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/nvfp4-rl-$UID-$HOSTNAME"
mkdir -p -m 700 "$caches"
[ -O "$caches" ] || { echo "$caches belongs to another user" >&2; exit 1; }
export TRITON_CACHE_DIR="$caches/triton" HUMMING_CACHE_DIR="$caches/humming" HUMMING_TMP_DIR="$caches/humming-tmp"\
"""


def quote(text: str) -> str:
    """NeMo-Run rewrites "/nemo_run" wherever a script has it, so an empty string breaks that up."""
    return shlex.quote(text).replace("/nemo_run", "/''nemo_run")


def quote_path(path: Path | str) -> str:
    """Leave a leading `~` to the shell, since the home folder may be on another machine."""
    if home := re.match(r"~[\w.-]*/", str(path)):
        return home[0] + quote(str(path)[home.end() :])
    return quote(str(path))


def _whole_text(recipe: Recipe) -> str:
    # The job is at the other end of any tunnel, and checks its paths there.
    return yaml_text.dump(recipe.replaced({"launch.slurm.ssh": None}).model_dump(mode="json"))


def text_to_show(recipe: Recipe) -> str:
    values = masked(recipe.model_dump(mode="json", exclude_defaults=True))
    return f"# Shown without defaults, and with secrets masked. The job gets every key.\n{yaml_text.dump(values)}"


def local_job(recipe: Recipe, log: Path, text: str | None = None) -> str:
    ranks = recipe.launch.processes
    torchrun = f"-m nvfp4_rl.launch.torchrun --standalone --nproc-per-node {ranks} " if ranks > 1 else ""
    command = f'exec {quote(sys.executable)} {torchrun}-m nvfp4_rl train "$recipe"'
    return _lines(
        "set -eu", f"exec >>{quote(str(log))} 2>&1", *_variables(recipe), *_recipe_file(recipe, text), command
    )


def slurm_node(recipe: Recipe, text: str | None = None) -> str:
    """What `srun` starts on each node, inside any container."""
    launch = recipe.launch
    python = "python3" if launch.slurm.container or launch.slurm.ssh else quote(sys.executable)
    # The static rendezvous, since c10d's unpickles what anyone may have written to its store.
    meeting = '--rdzv-endpoint "$RENDEZVOUS_HOST:29500" --rdzv-id "$SLURM_JOB_ID" --node-rank "$SLURM_NODEID"'
    torchrun = [
        f"{python} -m nvfp4_rl.launch.torchrun",
        meeting if launch.nodes > 1 else "--standalone",
        f"--nnodes {launch.nodes} --nproc-per-node {launch.processes}",
    ]
    final = f'{quote_path(Path(recipe.output_dir, LOGS))}/"job-$SLURM_JOB_ID.final"'
    return _lines(
        "set -eu",
        _NODE_LOCAL_CACHES,
        "export HF_HUB_DISABLE_PROGRESS_BARS=1 HF_HUB_DISABLE_TELEMETRY=1  # an offline node would wait for the hub",
        *_variables(recipe),
        *_recipe_file(recipe, text),
        f'exec {" ".join(torchrun)} -m nvfp4_rl train --mistake-file {final} "$recipe"',
    )


def slurm_setup(recipe: Recipe) -> str:
    """What the batch script runs before its `srun`."""
    slurm = recipe.launch.slurm
    # A reward may start this environment's programs.
    own_tools = [] if slurm.container or slurm.ssh else [f'export PATH={quote(sys.prefix + "/bin")}:"$PATH"']
    return _lines(
        "set +vx",
        f"nvfp4_run_dir={quote_path(host_output_dir(recipe))}",
        f"nvfp4_requeues={'' if slurm.requeues is None else slurm.requeues}",
        f"nvfp4_retries={slurm.retries}",
        Path(__file__).with_name("batch.sh").read_text(),
        "begin_attempt",
        *(f"{{\n{line}\n}} || setup_failed {number}" for number, line in enumerate(slurm.setup, 1)),
        *own_tools,
        "take_over_srun",
    )


def _variables(recipe: Recipe) -> list[str]:
    return [f"export {name}={quote(value)}" for name, value in recipe.launch.env.items()]


def _recipe_file(recipe: Recipe, text: str | None) -> list[str]:
    """The file loses its name before it is written, so it goes with the job however that ends."""
    return [
        'recipe=$(mktemp); exec 9<>"$recipe"; rm "$recipe"; recipe=/proc/$$/fd/9',
        f"printf %s {quote(text or _whole_text(recipe))} >&9",  # a builtin, so no command line shows it
    ]


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"
