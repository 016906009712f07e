"""The two programs, `nvfp4-rl` and `nemo-run`. Each command imports what it needs, so that errors come quickly."""

import argparse
import errno
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvfp4_rl import __version__
from nvfp4_rl.errors import EXIT_MISTAKE, EXIT_OUTAGE, EXIT_STOPPED, Outage, PassingError, SettingError, UserError
from nvfp4_rl.patches import cpu_without_fused

if TYPE_CHECKING:
    from nvfp4_rl.config.recipe import Recipe
    from nvfp4_rl.families.spec import ModelSpec

_FOR_THE_JOB_ALONE = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")  # a container's would break the launcher's sbatch
_NO_ROOM = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "the disk is full")
_NO_ROOM[errno.EFBIG] = "a file has reached the limit of `ulimit -f` or of the file system"


def nvfp4_rl(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nvfp4-rl", description="Stable 4-bit RL for mixture-of-experts models.")
    parser.add_argument("--version", action="version", version=f"nvfp4-rl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train = _recipe_command(commands, "train", _train, "run a recipe in this process, or as one rank under torchrun")
    # For the batch script: the status that reaches it may be that of another rank, which was killed in response.
    train.add_argument("--mistake-file", type=Path, help=argparse.SUPPRESS)
    plan = _recipe_command(commands, "plan", _plan, "show each module's format, and whether the job's memory fits")
    plan.add_argument("--json", action="store_true", help="print JSON")
    summary = "run one rank's share of the job on one GPU, at full size, and show its memory and time"
    rehearse = _recipe_command(commands, "rehearse", _rehearse, summary)
    rehearse.add_argument("--steps", type=_count, default=2, help="RL steps to take (2)")
    rehearse.add_argument("--json", action="store_true", help="print JSON")
    _recipe_command(commands, "eval", _eval, "measure held-out accuracy of the run's newest weights, or the model's")
    summary = "rank the experts' projections by the harm of quantizing them, and write overrides for the worst"
    sensitivity = _recipe_command(commands, "sensitivity", _sensitivity, summary)
    sensitivity.add_argument("--budget", type=_share, default=0.15, help="expert parameters to keep in BF16 (15%%)")
    sensitivity.add_argument("--prompts", type=_count, default=16, help="prompts to rank on, and to check on (16)")
    sensitivity.add_argument("--tokens", type=_count, default=64, help="the longest response (64)")
    sensitivity.add_argument("--whole-layers", action="store_true", help="as NVFP4 export needs")
    sensitivity.add_argument("--each-layer", action="store_true", help="check the estimate, with a pass for each layer")
    sensitivity.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a file for `extends`")
    summary = "answer OpenAI's and Anthropic's clients with the exact policy of a run's newest weights, or a model's"
    serve = _recipe_command(commands, "serve", _serve, summary, takes_runs=True)
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one (8000)")
    export = commands.add_parser("export", help="write a run's newest weights for serving")
    export.add_argument("run", type=Path, metavar="RUN_DIR")
    export.add_argument("output", type=Path, metavar="OUT_DIR")
    formats = ["bf16", "modelopt", "compressed-tensors", "peft", "speculators"]
    export.add_argument("--format", required=True, choices=formats)
    export.add_argument("--base", type=Path, metavar="DIR", help="where an adapter's base is, if it has moved")
    export.set_defaults(command=_export)
    report = commands.add_parser("report", help="compare runs on one HTML page, finished or not")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR")
    report.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.html")
    report.set_defaults(command=_report)
    return _run(parser, argv)


def nemo_run(argv: Sequence[str] | None = None) -> int:
    """NeMo-Run's own command line, which has no `launch`, with that command added."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in ("experiment", "devspace"):
        from nemo_run.cli.api import create_cli

        return create_cli()(args=argv, prog_name="nemo-run")
    epilog = "NeMo-Run's own commands, experiment and devspace, work here too."
    parser = argparse.ArgumentParser(prog="nemo-run", epilog=epilog)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    launch = _recipe_command(commands, "launch", _launch, "run a recipe as a NeMo-Run experiment")
    launch.add_argument("--dry-run", action="store_true", help="check recipe, data and rewards, and show the job")
    return _run(parser, argv)


def _recipe_command(
    commands: Any, name: str, run: Callable[..., int], summary: str, takes_runs: bool = False
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    name, kinds = ("RUN_OR_RECIPE", "an output_dir, or a YAML file") if takes_runs else ("RECIPE", "a YAML file")
    parser.add_argument("recipe", metavar=name, help=kinds)
    parser.add_argument("settings", metavar="key=value", nargs="*", help="such as optimizer.lr=1e-6")
    parser.set_defaults(command=run)
    return parser


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1.0
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"expected a share such as 15% or 0.15, not '{text}'")
    return share


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not '{text}'")
    return int(text)


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "settings") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse stops collecting settings at the first flag
        arguments.settings += rest
    _log_to_terminal()
    status = _status_of(arguments)
    if status == EXIT_MISTAKE and getattr(arguments, "mistake_file", None):
        arguments.mistake_file.write_text("the error above would come again.\n")
    return status


def _status_of(arguments: argparse.Namespace) -> int:
    try:
        return arguments.command(arguments)
    except (UserError, FloatingPointError, Outage) as error:
        recipe = getattr(arguments, "loaded", None)
        located = recipe.error(error.key, error.problem) if recipe and isinstance(error, SettingError) else error
        print(f"error: {located}", file=sys.stderr)
        may_be_requeued = isinstance(error, PassingError) and getattr(arguments, "mistake_file", None)
        return EXIT_OUTAGE if isinstance(error, Outage) or may_be_requeued else EXIT_MISTAKE
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        print(f"error: {_NO_ROOM[error.errno]}: {error}. Earlier checkpoints are intact.", file=sys.stderr)
        return EXIT_MISTAKE
    except MemoryError:
        print("error: this process has run out of the host's memory.", file=sys.stderr)
        return EXIT_MISTAKE
    except KeyboardInterrupt:
        return EXIT_STOPPED


def _log_to_terminal() -> None:
    """Set up logging. All ranks know the same figures, so only the first one prints them."""
    logger = logging.getLogger("nvfp4_rl")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _load(arguments: argparse.Namespace, with_data: bool = True) -> "Recipe":
    """Load the recipe and set the job's environment variables.

    The libraries read their variables when they are imported, so this comes first.
    """
    from nvfp4_rl.config.load import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.settings, with_data)
    arguments.loaded = recipe  # it knows the file and line of a key that a part finds fault with
    # Memory goes back and forth between sampler and trainer, and fixed segments would strand gigabytes of it.
    if "PYTORCH_ALLOC_CONF" not in os.environ | recipe.launch.env:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if recipe.rollout.expert_parallel > 1:  # NCCL cannot register such segments for the collectives in a graph
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    os.environ.update({name: value for name, value in recipe.launch.env.items() if name not in _FOR_THE_JOB_ALONE})
    sys.path[:0] = filter(None, recipe.launch.env.get("PYTHONPATH", "").split(os.pathsep))
    if recipe.launch.slurm.ssh:  # its files are on the cluster
        return recipe
    from nvfp4_rl.jobs.planning import with_earlier_runs

    return with_earlier_runs(recipe)


def _recipe_on_this_rank(
    recipe: "Recipe", training: bool = False, takes_exports: bool = False
) -> tuple["Recipe", "ModelSpec", str]:
    """Return the checked recipe, its model and the device type. The ranks that really run replace those in `launch`."""
    from nvfp4_rl.commands.machine import check_disk, check_machine, device_type
    from nvfp4_rl.config.paths import hub_inputs
    from nvfp4_rl.jobs.checks import check_recipe, check_without_a_model
    from nvfp4_rl.jobs.planning import with_settled_date, with_settled_layout

    size = int(os.environ.get("WORLD_SIZE", 1))
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if size == 1 and recipe.launch.world_size > 1:
        problem = (
            f"asks for {recipe.launch.world_size} ranks, and this is a single process. Use nemo-run launch or torchrun."
        )
        raise recipe.error("launch.processes", problem)
    recipe = recipe.replaced({"launch.nodes": size // processes, "launch.processes": processes})
    check_without_a_model(recipe, training)
    if (device := device_type(recipe)) == "cpu":
        cpu_without_fused.apply()
    if hub_inputs(recipe):
        from nvfp4_rl.jobs.inputs import with_commits

        recipe = with_commits(recipe)
    spec = check_recipe(recipe, takes_exports)
    recipe = with_settled_date(with_settled_layout(recipe, spec))
    check_machine(recipe, spec, training)
    if training:
        check_disk(recipe, spec)
    _import_megatron_quietly()
    return recipe, spec, device


def _import_megatron_quietly() -> None:
    """Import Megatron without its warnings, before a job's modules import it with them."""
    import nvfp4_rl.distributed  # noqa: F401


def _train(arguments: argparse.Namespace) -> int:
    recipe, spec, device_type = _recipe_on_this_rank(_load(arguments), training=True)
    from nvfp4_rl.jobs.rl import reinforce
    from nvfp4_rl.jobs.session import train

    return 0 if train(recipe, spec, device_type, reinforce) else EXIT_STOPPED


def _rehearse(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.commands.rehearse import rehearse

    rehearse(_load(arguments), arguments.steps, arguments.json)
    return 0


def _eval(arguments: argparse.Namespace) -> int:
    recipe, spec, device_type = _recipe_on_this_rank(_load(arguments), takes_exports=True)
    from nvfp4_rl.jobs.evaluate import evaluate

    metrics = evaluate(recipe, spec, device_type)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(metrics))
    return 0


def _serve(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.checkpoint.run_folder import RECIPE

    own = ["launch.slurm.ssh=null", f"endpoint.port={arguments.port}"]
    if (run := Path(arguments.recipe)).is_dir():
        if not (run / RECIPE).exists():
            raise UserError(f"{run} has no {RECIPE}. Give the output_dir of a run, or a recipe.")
        arguments.recipe = run / RECIPE
        own.append(f"output_dir={json.dumps(str(run), ensure_ascii=False)}")
    arguments.settings = [*own, *arguments.settings]
    recipe = _load(arguments, with_data=False)
    from nvfp4_rl.jobs.planning import as_one_sampler

    recipe, spec, device_type = _recipe_on_this_rank(as_one_sampler(recipe), takes_exports=True)
    from nvfp4_rl.jobs.serve import serve

    serve(recipe, spec, device_type)
    return 0


def _sensitivity(arguments: argparse.Namespace) -> int:
    _check_writable(arguments.output, own_start=b"# From `nvfp4-rl sensitivity`")
    recipe, spec, device_type = _recipe_on_this_rank(_load(arguments))
    from nvfp4_rl.commands.sensitivity import show_and_write
    from nvfp4_rl.jobs.sensitivity import Question, measure_sensitivity

    question = Question(
        arguments.prompts, arguments.tokens, arguments.budget, arguments.whole_layers, arguments.each_layer
    )
    findings = measure_sensitivity(recipe, spec, device_type, question)
    if os.environ.get("RANK", "0") == "0":
        show_and_write(findings, arguments.whole_layers, arguments.output)
    return 0


def _export(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.checkpoint.saved import latest_of_any_stage

    if not (arguments.run / "state.json").exists() and not latest_of_any_stage(arguments.run):
        raise UserError(f"{arguments.run} has no checkpoint. Give the output_dir of a run.")
    cpu_without_fused.apply()
    _import_megatron_quietly()
    from nvfp4_rl.jobs.export import export

    print(export(arguments.run, arguments.output, arguments.format, arguments.base))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.report.page import render

    _check_writable(arguments.output, own_start=b"<!doctype html")
    arguments.output.write_text(render(arguments.runs), encoding="utf-8", errors="replace")
    print(f"Wrote {arguments.output}")
    return 0


def _check_writable(file: Path, own_start: bytes) -> None:
    """A command replaces only a file of the kind that it writes, which begins with `own_start`."""
    if not file.parent.is_dir() or file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise UserError(f"cannot write {file}: it must be a writable file in a folder that exists.")
    if file.is_file():
        with file.open("rb") as old:
            if old.read(len(own_start)).lower() not in (b"", own_start.lower()):
                raise UserError(f"{file} exists, and this command did not write it. Name another file.")


def _plan(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.commands.plan import plan, show
    from nvfp4_rl.jobs.checks import checked_spec

    recipe = _load(arguments)
    summary = plan(recipe, checked_spec(recipe))
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        show(summary)
    return 0


def _launch(arguments: argparse.Namespace) -> int:
    recipe = _load(arguments)
    from nvfp4_rl.commands.launch import launch
    from nvfp4_rl.jobs.checks import check_without_a_model

    if recipe.launch.slurm.ssh is None:
        check_without_a_model(recipe, training=True)
    return launch(recipe, arguments.dry_run)
