"""The two programs, `nvfp4-rl` and `nemo-run`. Each command imports what it needs, so that errors come quickly."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvfp4_rl import __version__
from nvfp4_rl.commands.starting import (
    entered,
    explained,
    import_megatron_quietly,
    log_to_terminal,
    on_this_rank,
    train_here,
)
from nvfp4_rl.errors import EXIT_MISTAKE, EXIT_OUTAGE, EXIT_STOPPED, EXPLAINED, Outage, PassingError, UserError
from nvfp4_rl.patches import cpu_without_fused

if TYPE_CHECKING:
    from nvfp4_rl.config.recipe import Recipe
    from nvfp4_rl.config.uses import Use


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
    summary = "measure held-out accuracy of the run's newest weights, or the model's"
    _recipe_command(commands, "eval", _eval, summary, takes_runs=True)
    summary = "rank the experts' projections by the harm of quantizing them, and write overrides for the worst"
    sensitivity = _recipe_command(commands, "sensitivity", _sensitivity, summary, takes_runs=True)
    sensitivity.add_argument("--budget", type=_share, default=0.15, help="expert parameters to keep in BF16 (15%%)")
    sensitivity.add_argument("--prompts", type=_count, default=16, help="prompts to rank on, and to check on (16)")
    sensitivity.add_argument("--tokens", type=_count, default=64, help="the longest response (64)")
    sensitivity.add_argument("--whole-layers", action="store_true", help="as NVFP4 export needs")
    sensitivity.add_argument("--each-layer", action="store_true", help="check the estimate, with a pass for each layer")
    sensitivity.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a file for `extends`")
    summary = "answer OpenAI's and Anthropic's clients with the exact policy of a run's newest weights, or a model's"
    serve = _recipe_command(commands, "serve", _serve, summary, takes_runs=True)
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one (8000)")
    summary = "start a new run from a checkpoint, with its optimizer, and with other data, rewards or settings"
    branch = commands.add_parser("branch", help=summary, description=summary)
    branch.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="or a run, for its newest")
    branch.add_argument("folder", type=Path, metavar="NEW_DIR")
    branch.add_argument("settings", metavar="key=value", nargs="*", help="on top of the checkpoint's recipe")
    branch.add_argument("--no-start", action="store_true", help="only make the folder, with its recipe.yaml")
    branch.set_defaults(command=_branch)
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
    report.add_argument("--follow", action="store_true", help="keep the page current, until Ctrl-C")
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
    log_to_terminal()
    status = _status_of(arguments)
    if status == EXIT_MISTAKE and getattr(arguments, "mistake_file", None):
        arguments.mistake_file.write_text("the error above would come again.\n")
    return status


def _status_of(arguments: argparse.Namespace) -> int:
    try:
        return arguments.command(arguments)
    except KeyboardInterrupt:
        return EXIT_STOPPED
    except Exception as raised:
        error = explained(raised, getattr(arguments, "loaded", None))
        if not isinstance(error, EXPLAINED):
            raise
        print(f"error: {error}", file=sys.stderr)
        may_be_requeued = isinstance(error, PassingError) and getattr(arguments, "mistake_file", None)
        return EXIT_OUTAGE if isinstance(error, Outage) or may_be_requeued else EXIT_MISTAKE


def _load(arguments: argparse.Namespace, use: "Use" = "train") -> "Recipe":
    from nvfp4_rl.config.load import load_recipe

    arguments.loaded = load_recipe(arguments.recipe, arguments.settings, use)
    return entered(arguments.loaded)


def _load_run_or_recipe(arguments: argparse.Namespace, use: "Use") -> "Recipe":
    from nvfp4_rl.checkpoint.run_folder import RECIPE, recorded_recipe

    if (run := Path(arguments.recipe)).is_dir():
        arguments.recipe = recorded_recipe(run)
        if not arguments.recipe.exists():
            raise UserError(f"{run} has no {RECIPE}. Give the output_dir of a run, or a recipe.")
        own = ["launch.slurm.ssh=null", f"output_dir={json.dumps(str(run), ensure_ascii=False)}"]
        arguments.settings = [*own, *arguments.settings]
    return _load(arguments, use)


def _train(arguments: argparse.Namespace) -> int:
    return 0 if train_here(_load(arguments)) else EXIT_STOPPED


def _branch(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.commands.branch import branch

    arguments.loaded = branch(arguments.checkpoint, arguments.folder, arguments.settings, not arguments.no_start)
    if arguments.no_start:
        return 0
    recipe = entered(arguments.loaded)
    if recipe.launch.executor == "local" and recipe.launch.world_size == 1:
        return 0 if train_here(recipe) else EXIT_STOPPED
    return _launched(recipe, dry_run=False)


def _rehearse(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.commands.rehearse import rehearse

    rehearse(_load(arguments), arguments.steps, arguments.json)
    return 0


def _eval(arguments: argparse.Namespace) -> int:
    recipe, spec, device_type = on_this_rank(_load_run_or_recipe(arguments, "eval"), "eval")
    from nvfp4_rl.jobs.evaluate import evaluate

    metrics = evaluate(recipe, spec, device_type)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(metrics))
    return 0


def _serve(arguments: argparse.Namespace) -> int:
    arguments.settings = ["launch.slurm.ssh=null", f"endpoint.port={arguments.port}", *arguments.settings]
    recipe = _load_run_or_recipe(arguments, "serve")
    from nvfp4_rl.jobs.planning import as_one_sampler

    recipe, spec, device_type = on_this_rank(as_one_sampler(recipe), "serve")
    from nvfp4_rl.jobs.serve import serve

    serve(recipe, spec, device_type)
    return 0


def _sensitivity(arguments: argparse.Namespace) -> int:
    _check_writable(arguments.output, own_start=b"# From `nvfp4-rl sensitivity`")
    recipe, spec, device_type = on_this_rank(_load_run_or_recipe(arguments, "sensitivity"), "sensitivity")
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
    import_megatron_quietly()
    from nvfp4_rl.jobs.export import export

    print(export(arguments.run, arguments.output, arguments.format, arguments.base))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from nvfp4_rl.report.following import follow
    from nvfp4_rl.report.page import render

    _check_writable(arguments.output, own_start=b"<!doctype html")
    if arguments.follow:
        follow(arguments.runs, arguments.output)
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
    return _launched(_load(arguments), arguments.dry_run)


def _launched(recipe: "Recipe", dry_run: bool) -> int:
    from nvfp4_rl.commands.launch import launch
    from nvfp4_rl.jobs.checks import check_without_a_model

    if recipe.launch.slurm.ssh is None:
        check_without_a_model(recipe, training=True)
    return launch(recipe, dry_run)
