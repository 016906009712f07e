"""The recipe's `data` section, loaded: what to train on, in which order, and what to hold out."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random

from nvfp4_rl.config.data import Data, Source, named_sets
from nvfp4_rl.config.recipe import Eval
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.generated import GENERATORS
from nvfp4_rl.data.leaks import leaked
from nvfp4_rl.data.order import Interleaving, shuffled_place
from nvfp4_rl.data.problems import digest
from nvfp4_rl.data.sets import (
    Origin,
    habits_of,
    read_source,
    reading_for,
    scoring_of,
    that_fit,
    with_instruction,
)
from nvfp4_rl.envs.problem import Problem, as_messages
from nvfp4_rl.errors import SettingError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Beginning:
    """What a run decided at its first step, and keeps to.

    Attributes:
        holds_out: a part of each training set is held out, even if `data.eval_path` is set later.
        as_version_1: it reads its data as format version 1 did, so that its place in their order means the same.
    """

    holds_out: bool
    as_version_1: bool = False


@dataclass(frozen=True)
class TrainingSet:
    origin: Origin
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
    origin: Origin
    problems: list[Problem]
    samples: int


@dataclass(frozen=True)
class Task:
    training: list[TrainingSet]
    held_out: list[HeldOutSet] = field(default_factory=list)
    beginning: Beginning = Beginning(holds_out=False)

    def draw(self, number: int, seed: int) -> tuple[Origin, Problem] | None:
        """Return the `number`-th problem of the run, or None if that one is withheld."""
        index, count = self._interleaving.draw(number)
        chosen = self.training[index]
        place = shuffled_place(count, len(chosen.problems), seed + index)
        return None if place in chosen.withheld else (chosen.origin, chosen.problems[place])

    @property
    def summary(self) -> str:
        training = sum(len(each.usable) for each in self.training)
        summary = f"{training:,} problems, {sum(len(each.problems) for each in self.held_out):,} held out"
        if len(self.training) == 1:
            return summary
        total = sum(each.weight for each in self.training)
        shares = ", ".join(f"{each.weight / total:.0%} {each.origin.name}" for each in self.training)
        return f"{summary}, drawn as {shares}"

    @property
    def fingerprint(self) -> str:
        if self.beginning.as_version_1:
            return _as_version_1_hashed(self.training[0].problems)
        return digest([[_content(problem, each.whole_rows) for problem in each.problems] for each in self.training])

    @property
    def held_out_fingerprints(self) -> dict[str, str]:
        prints = {each.origin.name: digest([_content(p, False) for p in each.problems]) for each in self.held_out}
        if self.beginning.as_version_1 and "" in prints:
            prints[""] = _as_version_1_hashed(self.held_out[0].problems)
        return prints

    @cached_property
    def _interleaving(self) -> Interleaving:
        return Interleaving([each.weight for each in self.training])


def load_task(data: Data, evaluation: Eval, chat: Chat, beginning: Beginning | None = None) -> Task:
    """A new run has no `beginning` yet."""
    beginning = beginning or Beginning(holds_out=data.eval_path is None)
    loader = _Loader(data, evaluation, chat, beginning)
    held_out = [loader.held_out_set(name, source) for name, source in data.evaluation_sets().items()]
    if beginning.holds_out and isinstance(data.eval_path, str):  # it has company, and needs figures of its own
        held_out = [_renamed(held_out[0], *named_sets([data.eval_path]))]
    if not held_out and not beginning.holds_out:
        raise SettingError("data.eval_path", "the run began with one and trains on all of data.path. Set it again.")
    sources = data.training_sets()
    training = []
    for name, source in sources.items():
        each = loader.training_set(name, source)
        if beginning.holds_out:
            each, own = loader.split(each, source)
            held_out.append(_renamed(own, f"{name}_holdout".lstrip("_")) if data.eval_path else own)
        elif beginning.as_version_1 and source.path not in GENERATORS:
            each = _without_equal_prompts(each, held_out[0])
        training.append(each)
    has_weights = any(source.weight for source in sources.values())
    mixed = []
    for each, source in zip(training, sources.values(), strict=True):
        weight = (source.weight or 1.0) if has_weights else len(each.problems)
        mixed.append(replace(each, weight=weight, withheld=loader.withheld(each, source, held_out)))
    return Task(mixed, [_at_most(each, evaluation.prompts) for each in held_out], beginning)


@dataclass(frozen=True)
class _Loader:
    data: Data
    evaluation: Eval
    chat: Chat
    beginning: Beginning

    def training_set(self, name: str, source: Source) -> TrainingSet:
        origin = Origin(name, scoring_of(source, {}), source.system_prompt)
        problems, whole_rows = self._problems(source, origin, evaluating=False)
        return TrainingSet(origin, problems, whole_rows=whole_rows)

    def held_out_set(self, name: str, source: Source) -> HeldOutSet:
        origin = self._origin_in_evaluation(name, source)
        problems, _ = self._problems(source, origin, evaluating=True)
        return HeldOutSet(origin, problems, source.samples or self.evaluation.samples)

    def split(self, whole: TrainingSet, source: Source) -> tuple[TrainingSet, HeldOutSet]:
        name = whole.origin.name
        if source.path in GENERATORS:
            return whole, self.held_out_set(name, source)
        problems = list(whole.problems)
        Random(0).shuffle(problems)  # the same for every seed, so that runs can be compared
        count = max(round(len(problems) * self.data.holdout), 1)
        held_out = HeldOutSet(self._origin_in_evaluation(name, source), problems[:count], self.evaluation.samples)
        return replace(whole, problems=problems[count:]), held_out

    def withheld(self, training: TrainingSet, source: Source, held_out: list[HeldOutSet]) -> frozenset[int]:
        if source.path in GENERATORS:
            return frozenset()
        sources = [*self.data.training_sets().values(), *self.data.evaluation_sets().values()]
        evaluated = [problem for each in held_out for problem in each.problems]
        places = leaked(training.problems, evaluated, [each.instruction or "" for each in sources])
        if len(places) == len(training.problems):
            raise SettingError(source.key("path"), "no problem is left once the held-out ones are set aside.")
        if places:
            logger.warning(f"{source.path}: left {len(places):,} prompts out of training, which are held out too.")
        return places

    def _origin_in_evaluation(self, name: str, source: Source) -> Origin:
        return Origin(name, scoring_of(source, self.evaluation.environment_kwargs), source.system_prompt)

    def _problems(self, source: Source, origin: Origin, evaluating: bool) -> tuple[list[Problem], bool]:
        """Return them, and whether their reward reads whole rows."""
        data = self.data
        habits = habits_of(data, self.evaluation.environment_kwargs)[origin.scoring]
        as_version_1 = self.beginning.as_version_1 and not (origin.name and source.key("reward")[1] == "eval_path")
        reading = reading_for(origin.scoring, habits, data.raw_answers, as_version_1)
        problems = read_source(source, reading, evaluating)
        problems = [with_instruction(problem, source.instruction, on_messages=not as_version_1) for problem in problems]
        return that_fit(problems, source, self.chat, data.max_prompt_tokens), reading.whole_rows


def _content(problem: Problem, with_row: bool) -> list[object]:
    messages = [message.as_dict() for message in as_messages(problem.prompt)]
    return [messages, problem.answer, problem.tools, problem.row if with_row else None]


def _as_version_1_hashed(problems: list[Problem]) -> str:
    return hashlib.sha256(repr(problems).encode()).hexdigest()


def _renamed(held_out: HeldOutSet, name: str) -> HeldOutSet:
    return replace(held_out, origin=replace(held_out.origin, name=name))


def _at_most(held_out: HeldOutSet, count: int | None) -> HeldOutSet:
    if count is None or count >= len(held_out.problems):
        return held_out
    return replace(held_out, problems=Random(0).sample(held_out.problems, count))


def _without_equal_prompts(training: TrainingSet, held_out: HeldOutSet) -> TrainingSet:
    prompts = {problem.prompt for problem in held_out.problems}
    return replace(training, problems=[problem for problem in training.problems if problem.prompt not in prompts])
