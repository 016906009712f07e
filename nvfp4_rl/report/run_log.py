"""What a stage shows in the terminal and appends to the run's JSON Lines files."""

import json
import logging
import math
import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.run_folder import GROUPS, RESPONSES, check_still_held
from nvfp4_rl.errors import UserError
from nvfp4_rl.report.files import keep_superseded, write_whole
from nvfp4_rl.report.trackers import Track

Record = dict[str, Any]

_QUIET_SECONDS = 2.0  # between two lines of progress
_UNIFORM_STEPS = 5  # in a row, between two warnings

logger = logging.getLogger(__name__)


def read_records(path: Path) -> list[Record]:
    """A last line without its newline is still being written, or was cut off by a crash."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records.append(json.loads(line))
        except ValueError:
            raise UserError(f"{path}:{number}: this line is not JSON. Mend or delete it.") from None
    return records


def write_records(path: Path, records: Iterable[Record]) -> None:
    check_still_held()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        keep_superseded(path)
    write_whole(path, "".join(map(_line, records)))


def named(record: Record, figure: str) -> dict[str, Any]:
    """Return the values of the keys `figure/NAME`, by name."""
    return {key.removeprefix(f"{figure}/"): value for key, value in record.items() if key.startswith(f"{figure}/")}


def conditions_of(evaluation: Mapping[str, Any]) -> object:
    """Equal for evaluations that compare. Those of format versions 1 and 2 have only their counts to go by."""
    counts = frozenset((key, count) for key, count in evaluation.items() if key.startswith("problems"))
    return evaluation.get("conditions", counts)


def headline(evaluation: Record, name: str = "") -> str:
    """Return the figure to show of an evaluation, or of one of its sets: the accuracy if there is one."""
    return "accuracy" if f"accuracy/{name}".removesuffix("/") in evaluation else "reward"


class Journal:
    """One JSON Lines file. Opening it sets aside the records of steps after `done`, which will be run again."""

    def __init__(self, path: Path, done: int, writer: bool) -> None:
        self._path = path
        self._writer = writer
        records = read_records(path)
        self.earlier = [record for record in records if record["step"] <= done]
        if writer and len(self.earlier) < len(records):
            logger.warning(f"{path.name} has steps that no checkpoint holds. They stay in {keep_superseded(path)}")
        self.rewrite()

    def rewrite(self) -> None:
        """Store `earlier`."""
        if self._writer:
            write_whole(self._path, "".join(map(_line, self.earlier)))

    def add(self, step: int, record: Record) -> None:
        if self._writer:
            check_still_held()
            with self._path.open("a") as file:
                file.write(_line({"step": step} | record))


class Progress:
    """Plain lines, since they reach the terminal through a log file."""

    def __init__(self, stage: str, done: int, steps: int) -> None:
        self._stage = stage
        self._steps = steps
        self._since = done, time.monotonic()
        self._first = done + 1
        self._shown = -math.inf

    def show(self, step: int, figures: dict[str, float | None]) -> None:
        now = time.monotonic()
        pace = (now - self._since[1]) / (step - self._since[0])
        if step == self._first:  # it has compiled the kernels, and followed an evaluation
            self._since = step, now
        if now - self._shown < _QUIET_SECONDS and step < self._steps:
            return
        self._shown = now
        filled = 20 * step // self._steps
        left = timedelta(seconds=round(pace * (self._steps - step)))
        shown = "  ".join(f"{name} {'-' if value is None else f'{value:.3g}':<6}" for name, value in figures.items())
        counter = f"{step:>{len(str(self._steps))}}/{self._steps}"
        logger.info(f"{self._stage} [{'#' * filled:.<20}] {counter}  {shown}  {left} left")


class RunLog:
    """The RL stage's. Every rank has one, and one of them is the `writer`."""

    def __init__(
        self,
        folder: Path,
        done: int,
        steps: int,
        writer: bool,
        track: Track,
        exact: bool,
        conditions: str = "",
        has_rewards: bool = True,
    ) -> None:
        """`conditions` is a fingerprint of the evaluation's problems, rewards and settings."""
        self._conditions = conditions
        self._has_rewards = has_rewards
        self._unchecked_steps = 0
        self._folder = folder
        self._writer = writer
        self._exact = exact
        kept = done if done > 0 else -1  # without a checkpoint even the first evaluation may be of other weights
        self._metrics, self._evaluations, self._episodes = (
            Journal(folder / f"{name}.jsonl", kept, writer) for name in ("metrics", "eval", "episodes")
        )
        self.evaluations = {record["step"]: record for record in self._evaluations.earlier}
        self._progress = Progress("rl", done, steps)
        self._track = track
        self._uniform_steps = 0

    def adopt_evaluations(self) -> None:
        """Give the present conditions to the latest evaluations of an earlier format version, which recorded none."""
        latest = [conditions_of(record) for record in self._evaluations.earlier[-1:]]
        for record in self._evaluations.earlier:
            if conditions_of(record) in latest:
                record.setdefault("conditions", self._conditions)
        self._evaluations.rewrite()

    def step(self, step: int, metrics: Record, episodes: list[Record]) -> None:
        self._metrics.add(step, metrics)
        self._track("rl", step, metrics)
        self._add_episodes(step, episodes)
        names = {"reward": "reward"} if self._has_rewards else {}
        names |= {"teacher KL": "teacher_kl"} if "teacher_kl" in metrics else {}
        names |= {"grad norm": "grad_norm", "gap": "logprob_gap_max"}
        self._progress.show(step, {label: metrics[name] for label, name in names.items()})
        if self._exact and metrics["logprob_gap_tokens"] and metrics["logprob_gap_max"] != 0:
            logger.warning(
                f"WARNING: NOT EXACT. In step {step}, sampler and trainer differ by up to {metrics['logprob_gap_max']} "
                "in a log-probability, and rollout.exact promises 0. Suspect a faulty GPU, or other versions of torch "
                "and Triton than those in constraints.txt. recipes/self_check.yaml shows it in a minute."
            )
        if self._exact and not metrics["logprob_gap_tokens"]:
            self._unchecked_steps += 1
            if self._unchecked_steps.bit_count() == 1:  # ever more seldom
                logger.warning(
                    f"Step {step} has no gap, since older weights had sampled all tokens that it compares. "
                    f"Such steps since this job began: {self._unchecked_steps}."
                )
        self._uniform_steps = self._uniform_steps + 1 if self._has_rewards and metrics["uniform_share"] == 1 else 0
        if self._uniform_steps and (step == 1 or self._uniform_steps == _UNIFORM_STEPS):
            logger.warning(
                f"Within every prompt all rewards are equal (mean {metrics['reward']:.3g}), so nothing tells good "
                f"responses from bad; {metrics['truncated_share']:.0%} were cut off. See episodes.jsonl."
            )

    def evaluation(self, step: int, metrics: Record, episodes: list[Record]) -> None:
        metrics = metrics | {"conditions": self._conditions}
        self._evaluations.add(step, metrics)
        self._track("eval", step, metrics)
        self._add_episodes(step, episodes)
        self.evaluations[step] = metrics
        if "teacher_kl" in metrics:
            logger.info(f"Held-out KL from the teacher at step {step}: {metrics['teacher_kl']:.4g}")
        if not self._has_rewards:
            return
        figure = headline(metrics)
        logger.info(f"Held-out {figure} at step {step}: {metrics[figure]:.3f} on {metrics['problems']} problems")
        for name, problems in named(metrics, "problems").items():
            figure = headline(metrics, name)
            label = "" if figure == "accuracy" else "reward "
            logger.info(f"  {name}: {label}{metrics[f'{figure}/{name}']:.3f} on {problems} problems")
        if len(self.evaluations) == 1 and headline(metrics) == "reward":
            logger.info("There is no accuracy, since nothing says which responses are right. See eval.correct.")

    def conclude(self) -> None:
        """Compare the last evaluation with the first that had the same conditions."""
        last = max(self.evaluations)
        latest = self.evaluations[last]
        first = min(step for step, each in self.evaluations.items() if conditions_of(each) == conditions_of(latest))
        earliest = self.evaluations[first]
        figure, digits = "accuracy" if headline(earliest) == headline(latest) == "accuracy" else "reward", ".3f"
        if not self._has_rewards and "teacher_kl" in earliest.keys() & latest.keys():
            figure, digits = "teacher_kl", ".4g"
        before = f"{earliest[figure]:{digits}} " + (f"at step {first}, " if first else "before RL, ")
        change = f"{before if first < last or not last else ''}{latest[figure]:{digits}} after {last} step"
        change += "" if last == 1 else "s"
        logger.info(f"Held-out {figure}: {change}. See {self._folder}")

    def responses(self, step: int, records: Iterable[Record]) -> None:
        if self._writer:
            write_records(self._folder / RESPONSES / f"step_{step:08}.jsonl", records)

    def groups(self, step: int, records: list[Record]) -> None:
        if self._writer and records:
            write_records(self._folder / GROUPS / f"step_{step:08}.jsonl", records)

    def _add_episodes(self, step: int, episodes: list[Record]) -> None:
        for episode in episodes:
            self._episodes.add(step, episode)


def _line(record: Record) -> str:
    """JSON has no NaN or infinity, nor the dates and bytes that a row may hold."""
    return json.dumps(json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)) + "\n"
