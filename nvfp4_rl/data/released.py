"""How format versions 1 and 2 read data. A run that one of them began goes on with the same list of problems, so that
its place in that list keeps its meaning.

They gave some rewards a label's result in place of the label. That still decides which rows count, and then the reward
gets the label as written.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nvfp4_rl.config.data import Source
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.columns import is_blank
from nvfp4_rl.data.documents import documents, documents_in
from nvfp4_rl.data.generated import GENERATORS
from nvfp4_rl.data.labels import as_written, check_stated, is_scalar, is_worked_text, math_label
from nvfp4_rl.data.rows import LabelPolicy, RowReader, as_prompt, tool_schemas
from nvfp4_rl.data.sets import SetSpec, that_fit
from nvfp4_rl.data.task import DataState, Fingerprints, HeldOutSet, Task, TaskLoader, TrainingSet
from nvfp4_rl.envs.math.labels import final_answer
from nvfp4_rl.envs.problem import Message, Problem, Prompt, Tools


def loader_for(state: DataState) -> type[TaskLoader]:
    """Return the loader of the format version that a run began with."""
    return {1: _Version1Loader, 2: _Version2Loader}.get(state.version, TaskLoader)


def document_reader(stored_state: Mapping[str, Any]) -> Callable[[Path], Iterator[str]]:
    """Return the corpus reader of the format version that pretraining began with. A new stage has stored none."""
    return _version_1_documents if stored_state.get("version") == 1 else documents


class _Reduced(str):
    written: Any


class _Version2Reader(RowReader):
    def is_total(self, row: Mapping[str, Any]) -> bool:
        return False

    def _as_prompt(self, value: Any) -> Prompt:
        return super()._as_prompt(value.strip() if isinstance(value, str) else value)

    def _as_label(self, value: Any) -> Any:
        if self._label_policy.answers == "math":
            return math_label(value)
        return self._plain_label(value)

    def _tools(self, row: Mapping[str, Any]) -> Tools:
        cell = tool_schemas(row.get("tools"))
        is_known = all(isinstance(tool, dict) and tool.keys() & {"function", "parameters"} for tool in cell)
        return tuple(t if "function" in t else {"type": "function", "function": t} for t in cell) if is_known else ()

    def _template_kwargs(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return {}


class _ReducingReader(_Version2Reader):
    def _as_label(self, value: Any) -> Any:
        single = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not is_scalar(single) or is_worked_text(str(single)) or is_blank(single):
            return as_written(value)
        check_stated(single, [str(single)])
        label = _Reduced(final_answer(str(single)))
        label.written = as_written(value)
        return label


class _Version1Reader(_ReducingReader):
    def _as_prompt(self, value: Any) -> Prompt:
        return as_prompt(value.strip() if isinstance(value, str) else value)

    def _tools(self, row: Mapping[str, Any]) -> Tools:
        return ()


class _UnescapedChat(Chat):
    """Counts a control token that is typed in a prompt as one token."""

    def _escaped(self, message: Message) -> Message:
        return message


class _Version2Loader(TaskLoader):
    def load(self, trains: bool = True) -> Task:
        task = super().load(trains)
        training = [replace(each, problems=_with_written_labels(each.problems)) for each in task.training]
        held_out = [replace(each, problems=_with_written_labels(each.problems)) for each in task.held_out]
        sets: Any = zip([*task.training, *task.held_out], [*training, *held_out], strict=True)
        changed = sum(old != new for then, now in sets for old, new in zip(then.problems, now.problems, strict=True))
        return replace(task, training=training, held_out=held_out, relabelled=changed)

    def _fingerprints(self, training: list[TrainingSet], held_out: list[HeldOutSet]) -> Fingerprints:
        return super()._fingerprints(training, [replace(self._measured(each), whole_rows=False) for each in held_out])

    def _label_policy(self, source: Source, origin: SetSpec) -> LabelPolicy:
        today = super()._label_policy(source, origin)
        scoring = origin.scoring
        signature = self.signatures[scoring]
        required = signature.required
        is_short_verl = required[:1] == ("solution_str",) and not {"data_source", "extra_info"} & set(required)
        takes_only_a_label = signature.needs_answer and bool(
            scoring.environment or not signature.reads_row or is_short_verl
        )
        if takes_only_a_label and len(scoring.functions) == 1 and not (self.state.raw_answers or scoring.is_shipped):
            return replace(today, reader=_ReducingReader, merges_spellings=True, verbatim=False)
        return replace(today, reader=_Version2Reader, verbatim=False)

    def _that_fit(self, problems: list[Problem], source: Source) -> list[Problem]:
        chat = _UnescapedChat(**{field.name: getattr(self.chat, field.name) for field in fields(Chat)})
        return that_fit(problems, source, chat, self.data.max_prompt_tokens)


class _Version1Loader(_Version2Loader):
    def _training_set(self, name: str, source: Source, held_out: list[HeldOutSet]) -> TrainingSet:
        training = super()._training_set(name, source, held_out)
        if self.state.holds_out or source.path in GENERATORS:
            return training
        prompts = {problem.prompt for problem in held_out[0].problems}
        return replace(training, problems=[problem for problem in training.problems if problem.prompt not in prompts])

    def _fingerprints(self, training: list[TrainingSet], held_out: list[HeldOutSet]) -> Fingerprints:
        by_set = super()._fingerprints([], held_out).held_out
        if "" in by_set:
            by_set[""] = _version_1_fingerprint(self._measured(held_out[0]).problems)
        return Fingerprints(_version_1_fingerprint(training[0].problems), by_set)

    def _label_policy(self, source: Source, origin: SetSpec) -> LabelPolicy:
        if _was_added_later(source, origin):
            return super()._label_policy(source, origin)
        return LabelPolicy("written", reader=_Version1Reader, reads_cards=False, merges_spellings=True)

    def _instructed(self, problem: Problem, source: Source, origin: SetSpec) -> Problem:
        if isinstance(problem.prompt, str) or _was_added_later(source, origin):
            return super()._instructed(problem, source, origin)
        return problem


def _was_added_later(source: Source, origin: SetSpec) -> bool:
    """Whether it is a named evaluation set, which version 1 did not have."""
    return bool(origin.name) and source.key("reward")[1] == "eval_path"


def _with_written_labels(problems: list[Problem]) -> list[Problem]:
    return [replace(each, answer=each.answer.written) if type(each.answer) is _Reduced else each for each in problems]


def _version_1_fingerprint(problems: list[Problem]) -> str:
    return hashlib.sha256(repr(problems).encode()).hexdigest()


def _version_1_documents(source: Path) -> Iterator[str]:
    for file in [source] if source.is_file() else sorted(path for path in source.rglob("[!.]*") if path.is_file()):
        yield from documents_in(file, is_table=file.suffix in (".jsonl", ".json"))
