"""Copies of a run's metrics for TensorBoard and for Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from nvfp4_rl.config.recipe import Logging
from nvfp4_rl.text import well_formed

Track = Callable[[str, int, dict[str, Any]], None]  # section, step, metrics
_Send = Callable[[int, dict[str, float]], None]


@contextmanager
def tracking(
    folder: Path, settings: Logging, config: dict[str, Any], stage: str, done: int, writer: bool
) -> Iterator[Track]:
    """Steps after `done` may have been sent before a crash, and are sent again. `config` describes the run."""
    with ExitStack() as stack:
        senders = []
        if writer and settings.tensorboard:
            senders.append(stack.enter_context(_tensorboard(folder / "tensorboard" / stage, done)))
        if writer and settings.wandb_project:
            senders.append(stack.enter_context(_wandb(folder, settings.wandb_project, config, stage)))

        def track(section: str, step: int, metrics: dict[str, Any]) -> None:
            numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            for send in senders:
                send(step, {well_formed(f"{section}/{name}"): float(value) for name, value in numbers.items()})

        yield track


@contextmanager
def _tensorboard(folder: Path, done: int) -> Iterator[_Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(str(folder), purge_step=done + 1 if done else 0, flush_secs=10) as writer:
        yield send


@contextmanager
def _wandb(folder: Path, project: str, config: dict[str, Any], stage: str) -> Iterator[_Send]:
    import wandb

    if not (id_file := folder / "wandb_id").exists():
        id_file.write_text(uuid4().hex)
    with wandb.init(
        project=project,
        group=folder.name,
        name=f"{folder.name} {stage}",
        id=f"{id_file.read_text()}-{stage}",
        resume="allow",
        dir=folder,
        config=config,
    ) as run:
        run.define_metric("*", step_metric="step")  # its own counter would drop the steps that are sent again
        yield lambda step, scalars: run.log({"step": step} | scalars)
