"""The recipe's `data` section, loaded: what to train on, in which order, and what to hold out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random

from nvfp4_rl.config.data import Data, Source, named_sets
from nvfp4_rl.config.migrations import FORMAT_VERSION
from nvfp4_rl.config.recipe import Eval
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.generated import GENERATORS
from nvfp4_rl.data.leaks import leaked
from nvfp4_rl.data.order import Interleaving, shuffled_place
from nvfp4_rl.data.problems import digest
from nvfp4_rl.data.questions import Questions, held_out_questions
from nvfp4_rl.data.rows import LabelPolicy
from nvfp4_rl.data.sets import (
    SetSpec,
    Signatures,
    label_policy_for,
    read_source,
    scoring_of,
    that_fit,
    with_instruction,
)
from nvfp4_rl.envs.problem import Problem, as_messages
from nvfp4_rl.errors import SettingError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataState:
    """What a run decided at its first step, and keeps to. A checkpoint stores it as `beginning`.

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
    is_generated: bool = False  # such a task makes its own splits

    @property
    def usable(self) -> list[Problem]:
        return [problem for place, problem in enumerate(self.problems) if place not in self.withheld]

    def places_of(self, held_out: Sequence["HeldOutSet"], instructions: Sequence[str]) -> frozenset[int]:
        evaluated = [problem for each in held_out for problem in each.problems + each.unmeasured]
        return frozenset() if self.is_generated else leaked(self.problems, evaluated, instructions)


@dataclass(frozen=True)
class HeldOutSet:
    origin: SetSpec
    problems: list[Problem]
    samples: int
    whole_rows: bool = False
    unmeasured: list[Problem] = field(default_factory=list)  # those beyond `eval.prompts`


@dataclass(frozen=True)
class Fingerprints:
    training: str = ""
    held_out: dict[str, str] = field(default_factory=dict)  # by set
    own_rows: str | None = None  # those that are held out of the training files, whatever reward or prompt they get


@dataclass(frozen=True)
class Task:
    training: list[TrainingSet]
    held_out: list[HeldOutSet] = field(default_factory=list)
    data_state: DataState = DataState(holds_out=False)
    fingerprints: Fingerprints = Fingerprints()
    instructions: tuple[str, ...] = ()
    relabelled: int = 0  # labels that the release which began the run gave to its reward in another spelling

    def draw(self, number: int, seed: int) -> tuple[SetSpec, Problem] | None:
        """Return the `number`-th problem of the run, or None if that one is withheld."""
        chosen, place = self._place(number, seed)
        return None if place in chosen.withheld else (chosen.origin, chosen.problems[place])

    def among_the_first(self, draws: int, seed: int, held_out: HeldOutSet) -> frozenset[int]:
        """Return the places of a set's problems that these draws came upon, if they were not withheld at the time."""
        drawn = [chosen.problems[place] for chosen, place in (self._place(number, seed) for number in range(draws))]
        return leaked(held_out.problems, drawn, self.instructions)

    @cached_property
    def questions(self) -> list[list[Questions]]:
        """What the problems of each held-out set ask, with the unmeasured ones last."""
        sets = [each.problems + each.unmeasured for each in self.held_out]
        training = []
        for each in self.training:
            repeated = each.places_of(self.held_out, self.instructions)
            training += [problem for place, problem in enumerate(each.problems) if place not in repeated]
        return held_out_questions(sets, training, self.instructions)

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


@dataclass(frozen=True)
class TaskLoader:
    """Reads a recipe's sets and holds out what is to be measured. A reward's signature decides how its set is read."""

    data: Data
    evaluation: Eval
    chat: Chat
    signatures: Signatures
    state: DataState

    def load(self, trains: bool = True) -> Task:
        """Return the task. A job that `trains` nothing measures only `data.eval_path`, if that is set."""
        data = self.data
        holds_out = self.state.holds_out
        held_out = [self._held_out_set(name, source) for name, source in data.evaluation_sets().items()]
        if holds_out and isinstance(data.eval_path, str) and trains:  # it has company, and needs a name
            held_out = [_renamed(held_out[0], *named_sets([data.eval_path]))]
        if not held_out and not holds_out:
            raise SettingError("data.eval_path", "the run began with one and trains on all of data.path. Set it again.")
        sources = data.training_sets()
        training = []
        own_rows = []
        for name, source in sources.items():
            each = self._training_set(name, source, held_out)
            if holds_out:
                each, own = self._split(each, source)
                own_rows += [problem.row for problem in own.problems if not each.is_generated]
                if trains or not data.eval_path:
                    held_out.append(_renamed(own, f"{name}_holdout".lstrip("_")) if data.eval_path else own)
            training.append(each)
        has_weights = any(source.weight for source in sources.values())
        mixed = []
        for each, source in zip(training, sources.values(), strict=True):
            weight = (source.weight or 1.0) if has_weights else len(each.problems)
            withheld = self._withheld(each, source, held_out) if trains else frozenset()
            mixed.append(replace(each, weight=weight, withheld=withheld))
        fingerprints = replace(self._fingerprints(mixed, held_out), own_rows=digest(own_rows) if own_rows else None)
        return Task(mixed, list(map(self._measured, held_out)), self.state, fingerprints, self._instructions)

    @property
    def _instructions(self) -> tuple[str, ...]:
        sources = [*self.data.training_sets().values(), *self.data.evaluation_sets().values()]
        return tuple(source.instruction or "" for source in sources)

    def _training_set(self, name: str, source: Source, held_out: list[HeldOutSet]) -> TrainingSet:
        """Return all of its problems: those that are `held_out` too are withheld later."""
        origin = SetSpec(name, scoring_of(source, {}), source.system_prompt)
        problems, whole_rows = self._problems(source, origin, evaluating=False)
        return TrainingSet(origin, problems, whole_rows=whole_rows, is_generated=source.path in GENERATORS)

    def _held_out_set(self, name: str, source: Source) -> HeldOutSet:
        origin = self._origin_in_evaluation(name, source)
        problems, whole_rows = self._problems(source, origin, evaluating=True)
        return HeldOutSet(origin, problems, self._samples(source), whole_rows)

    def _split(self, whole: TrainingSet, source: Source) -> tuple[TrainingSet, HeldOutSet]:
        name = whole.origin.name
        if whole.is_generated:
            return whole, self._held_out_set(name, source)
        problems = list(whole.problems)
        Random(0).shuffle(problems)  # the same for every seed, so that runs can be compared
        count = max(round(len(problems) * self.data.holdout), 1)
        origin = self._origin_in_evaluation(name, source)
        held_out = HeldOutSet(origin, problems[:count], self._samples(source), whole.whole_rows)
        return replace(whole, problems=problems[count:]), held_out

    def _withheld(self, training: TrainingSet, source: Source, held_out: list[HeldOutSet]) -> frozenset[int]:
        places = training.places_of(held_out, self._instructions)
        if len(places) == len(training.problems):
            raise SettingError(source.key("path"), "no problem is left once the held-out ones are set aside.")
        if places:
            logger.warning(f"{source.path}: left {len(places):,} prompts out of training, which are held out too.")
        return places

    def _fingerprints(self, training: list[TrainingSet], held_out: list[HeldOutSet]) -> Fingerprints:
        by_set = {each.origin.name: digest(_content(each)) for each in held_out}
        return Fingerprints(digest(list(map(_content, training))), by_set)

    def _measured(self, held_out: HeldOutSet) -> HeldOutSet:
        """Return the set with at most `eval.prompts` problems."""
        count = self.evaluation.prompts
        if count is None or count >= len(held_out.problems):
            return held_out
        measured = Random(0).sample(held_out.problems, count)
        chosen = set(map(id, measured))
        return replace(held_out, problems=measured, unmeasured=[p for p in held_out.problems if id(p) not in chosen])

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
        label_policy = self._label_policy(source, origin)
        problems = [self._instructed(each, source, origin) for each in read_source(source, label_policy, evaluating)]
        return self._that_fit(problems, source), label_policy.whole_rows

    def _label_policy(self, source: Source, origin: SetSpec) -> LabelPolicy:
        return label_policy_for(origin.scoring, self.signatures[origin.scoring], self.data.chat_template)

    def _instructed(self, problem: Problem, source: Source, origin: SetSpec) -> Problem:
        return with_instruction(problem, source.instruction)

    def _that_fit(self, problems: list[Problem], source: Source) -> list[Problem]:
        return that_fit(problems, source, self.chat, self.data.max_prompt_tokens)


def _content(of: TrainingSet | HeldOutSet) -> list[list[object]]:
    content = []
    for problem in of.problems:
        messages = [message.as_dict() for message in as_messages(problem.prompt)]
        variables = [problem.template_kwargs] if problem.template_kwargs else []
        content.append([messages, problem.answer, problem.tools, problem.row if of.whole_rows else None, *variables])
    return content


def _renamed(held_out: HeldOutSet, name: str) -> HeldOutSet:
    return replace(held_out, origin=replace(held_out.origin, name=name))
