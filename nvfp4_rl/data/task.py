"""The recipe's `data` section, loaded: what to train on, in which order, and what to hold out."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any

from nvfp4_rl.config.data import Data, Source, named_sets
from nvfp4_rl.config.migrations import FORMAT_VERSION
from nvfp4_rl.config.recipe import Eval
from nvfp4_rl.data import released
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.generated import GENERATORS
from nvfp4_rl.data.leaks import leaked
from nvfp4_rl.data.order import Interleaving, shuffled_place
from nvfp4_rl.data.problems import digest
from nvfp4_rl.data.sets import (
    SetSpec,
    label_policy_for,
    read_source,
    scoring_of,
    signatures_of,
    that_fit,
    with_instruction,
)
from nvfp4_rl.envs.problem import Problem, as_messages
from nvfp4_rl.errors import SettingError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataState:
    """What a run decided at its first step, and keeps to.

    Attributes:
        holds_out: a part of each training set is held out, even if `data.eval_path` is set later.
        version: it reads its data as this format version did, so that its place in their order means the same.
        raw_answers: a recipe key of version 2, which decided what counts as a repeated row.
    """

    holds_out: bool
    version: int = FORMAT_VERSION
    raw_answers: bool = False


@dataclass(frozen=True)
class TrainingSet:
    origin: SetSpec
    problems: list[Problem]
    weight: float = 1.0
    whole_rows: bool = False  # whether its reward reads them
    # Those that an evaluation set has too are passed over and not removed, so that a new set changes no order.
    withheld: frozenset[int] = frozenset()

    @property
    def usable(self) -> list[Problem]:
        return [problem for place, problem in enumerate(self.problems) if place not in self.withheld]


@dataclass(frozen=True)
class HeldOutSet:
    origin: SetSpec
    problems: list[Problem]
    samples: int
    whole_rows: bool = False


@dataclass(frozen=True)
class Fingerprints:
    training: str = ""
    held_out: dict[str, str] = field(default_factory=dict)  # by set
    own_rows: str | None = None  # those that are held out of the training files, whatever reward or prompt they get


@dataclass(frozen=True)
class Task:
    training: list[TrainingSet]
    held_out: list[HeldOutSet] = field(default_factory=list)
    beginning: DataState = DataState(holds_out=False)
    fingerprints: Fingerprints = Fingerprints()
    instructions: tuple[str, ...] = ()
    relabelled: int = 0  # labels that the release which began the run gave to its reward in another spelling

    def draw(self, number: int, seed: int) -> tuple[SetSpec, Problem] | None:
        """Return the `number`-th problem of the run, or None if that one is withheld."""
        chosen, place = self._place(number, seed)
        return None if place in chosen.withheld else (chosen.origin, chosen.problems[place])

    def among_the_first(self, draws: int, seed: int, held_out: HeldOutSet) -> int:
        """Count the problems of a set that these draws came upon, if they were not withheld at the time."""
        drawn = [chosen.problems[place] for chosen, place in (self._place(number, seed) for number in range(draws))]
        return len(leaked(held_out.problems, drawn, self.instructions))

    @property
    def summary(self) -> str:
        training = sum(len(each.usable) for each in self.training)
        summary = f"{training:,} problems, {sum(len(each.problems) for each in self.held_out):,} held out"
        if len(self.training) == 1:
            return summary
        total = sum(each.weight for each in self.training)
        shares = ", ".join(f"{each.weight / total:.0%} {each.origin.name}" for each in self.training)
        return f"{summary}, drawn as {shares}"

    def _place(self, number: int, seed: int) -> tuple[TrainingSet, int]:
        index, count = self._interleaving.draw(number)
        chosen = self.training[index]
        return chosen, shuffled_place(count, len(chosen.problems), seed + index)

    @cached_property
    def _interleaving(self) -> Interleaving:
        return Interleaving([each.weight for each in self.training])


def load_task(
    data: Data, evaluation: Eval, chat: Chat, beginning: DataState | None = None, trains: bool = True
) -> Task:
    """A new run has no `beginning` yet. A job that `trains` nothing measures only `data.eval_path`, if that is set."""
    beginning = beginning or DataState(holds_out=data.eval_path is None)
    loader = _Loader(data, evaluation, chat, beginning)
    held_out = [loader.held_out_set(name, source) for name, source in data.evaluation_sets().items()]
    if beginning.holds_out and isinstance(data.eval_path, str) and trains:  # it has company, and needs a name
        held_out = [_renamed(held_out[0], *named_sets([data.eval_path]))]
    if not held_out and not beginning.holds_out:
        raise SettingError("data.eval_path", "the run began with one and trains on all of data.path. Set it again.")
    sources = data.training_sets()
    training = []
    own_rows = []
    for name, source in sources.items():
        each = loader.training_set(name, source)
        if beginning.holds_out:
            each, own = loader.split(each, source)
            own_rows += [problem.row for problem in own.problems if source.path not in GENERATORS]
            if trains or not data.eval_path:
                held_out.append(_renamed(own, f"{name}_holdout".lstrip("_")) if data.eval_path else own)
        elif beginning.version == 1 and source.path not in GENERATORS:
            each = _without_equal_prompts(each, held_out[0])
        training.append(each)
    has_weights = any(source.weight for source in sources.values())
    mixed = []
    for each, source in zip(training, sources.values(), strict=True):
        weight = (source.weight or 1.0) if has_weights else len(each.problems)
        withheld = loader.withheld(each, source, held_out) if trains else frozenset()
        mixed.append(replace(each, weight=weight, withheld=withheld))
    fingerprints = replace(loader.fingerprints(mixed, held_out), own_rows=digest(own_rows) if own_rows else None)
    measured = [_at_most(each, evaluation.prompts) for each in held_out]
    return _with_written_labels(Task(mixed, measured, beginning, fingerprints, loader.instructions))


@dataclass(frozen=True)
class _Loader:
    data: Data
    evaluation: Eval
    chat: Chat
    beginning: DataState

    @property
    def instructions(self) -> tuple[str, ...]:
        sources = [*self.data.training_sets().values(), *self.data.evaluation_sets().values()]
        return tuple(source.instruction or "" for source in sources)

    def training_set(self, name: str, source: Source) -> TrainingSet:
        origin = SetSpec(name, scoring_of(source, {}), source.system_prompt)
        problems, whole_rows = self._problems(source, origin, evaluating=False)
        return TrainingSet(origin, problems, whole_rows=whole_rows)

    def held_out_set(self, name: str, source: Source) -> HeldOutSet:
        origin = self._origin_in_evaluation(name, source)
        problems, whole_rows = self._problems(source, origin, evaluating=True)
        return HeldOutSet(origin, problems, self._samples(source), whole_rows)

    def split(self, whole: TrainingSet, source: Source) -> tuple[TrainingSet, HeldOutSet]:
        name = whole.origin.name
        if source.path in GENERATORS:
            return whole, self.held_out_set(name, source)
        problems = list(whole.problems)
        Random(0).shuffle(problems)  # the same for every seed, so that runs can be compared
        count = max(round(len(problems) * self.data.holdout), 1)
        origin = self._origin_in_evaluation(name, source)
        held_out = HeldOutSet(origin, problems[:count], self._samples(source), whole.whole_rows)
        return replace(whole, problems=problems[count:]), held_out

    def withheld(self, training: TrainingSet, source: Source, held_out: list[HeldOutSet]) -> frozenset[int]:
        if source.path in GENERATORS:
            return frozenset()
        evaluated = [problem for each in held_out for problem in each.problems]
        places = leaked(training.problems, evaluated, self.instructions)
        if len(places) == len(training.problems):
            raise SettingError(source.key("path"), "no problem is left once the held-out ones are set aside.")
        if places:
            logger.warning(f"{source.path}: left {len(places):,} prompts out of training, which are held out too.")
        return places

    def fingerprints(self, training: list[TrainingSet], held_out: list[HeldOutSet]) -> Fingerprints:
        version = self.beginning.version
        if version <= 2:
            held_out = [replace(_at_most(each, self.evaluation.prompts), whole_rows=False) for each in held_out]
        by_set = {each.origin.name: digest(_content(each)) for each in held_out}
        if version > 1:
            return Fingerprints(digest(list(map(_content, training))), by_set)
        if "" in by_set:
            by_set[""] = released.version_1_fingerprint(held_out[0].problems)
        return Fingerprints(released.version_1_fingerprint(training[0].problems), by_set)

    def _samples(self, source: Source) -> int:
        samples = source.samples or self.evaluation.samples
        if samples > 1 and self.evaluation.temperature == 0 and not source.environment:
            logger.warning(
                f"{source.path}: with eval.temperature=0, {samples} samples would all be the same, so it takes one. "
                "Set another temperature for pass@k."
            )
            return 1
        return samples

    def _origin_in_evaluation(self, name: str, source: Source) -> SetSpec:
        return SetSpec(name, scoring_of(source, self.evaluation.environment_kwargs), source.system_prompt)

    def _problems(self, source: Source, origin: SetSpec, evaluating: bool) -> tuple[list[Problem], bool]:
        """Return them, and whether their reward reads whole rows."""
        data = self.data
        beginning = self.beginning
        signature = signatures_of(data, self.evaluation.environment_kwargs)[origin.scoring]
        label_policy = label_policy_for(origin.scoring, signature, data.chat_template)
        as_version_1 = beginning.version == 1 and not (origin.name and source.key("reward")[1] == "eval_path")
        if as_version_1:
            label_policy = released.VERSION_1_READING
        elif beginning.version <= 2:
            label_policy = released.version_2_reading(label_policy, origin.scoring, signature, beginning.raw_answers)
        chat = replace(self.chat, keeps_typed_tokens=True) if beginning.version <= 2 else self.chat
        problems = read_source(source, label_policy, evaluating)
        problems = [with_instruction(problem, source.instruction, on_messages=not as_version_1) for problem in problems]
        return that_fit(problems, source, chat, data.max_prompt_tokens), label_policy.whole_rows


def _content(of: TrainingSet | HeldOutSet) -> list[list[object]]:
    content = []
    for problem in of.problems:
        messages = [message.as_dict() for message in as_messages(problem.prompt)]
        variables = [problem.template_kwargs] if problem.template_kwargs else []
        content.append([messages, problem.answer, problem.tools, problem.row if of.whole_rows else None, *variables])
    return content


def _with_written_labels(task: Task) -> Task:
    if task.beginning.version > 2:
        return task
    training = [replace(each, problems=released.with_written_labels(each.problems)) for each in task.training]
    held_out = [replace(each, problems=released.with_written_labels(each.problems)) for each in task.held_out]
    sets: Any = zip([*task.training, *task.held_out], [*training, *held_out], strict=True)
    changed = sum(old != new for then, now in sets for old, new in zip(then.problems, now.problems, strict=True))
    return replace(task, training=training, held_out=held_out, relabelled=changed)


def _renamed(held_out: HeldOutSet, name: str) -> HeldOutSet:
    return replace(held_out, origin=replace(held_out.origin, name=name))


def _at_most(held_out: HeldOutSet, count: int | None) -> HeldOutSet:
    if count is None or count >= len(held_out.problems):
        return held_out
    return replace(held_out, problems=Random(0).sample(held_out.problems, count))


def _without_equal_prompts(training: TrainingSet, held_out: HeldOutSet) -> TrainingSet:
    prompts = {problem.prompt for problem in held_out.problems}
    return replace(training, problems=[problem for problem in training.problems if problem.prompt not in prompts])
