"""How format versions 1 and 2 read data. A run that one of them began goes on with the same list of problems, so that
its place in that list keeps its meaning.

They gave some rewards a label's result in place of the label. That still decides which rows count, and then the reward
gets the label as written.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nvfp4_rl.data.columns import is_blank
from nvfp4_rl.data.labels import as_written, check_stated, is_scalar, is_worked_text, math_label
from nvfp4_rl.data.rows import LabelPolicy, RowReader, as_prompt, tool_schemas
from nvfp4_rl.envs.math.labels import final_answer
from nvfp4_rl.envs.problem import Problem, Prompt, Tools
from nvfp4_rl.envs.scoring import RewardSignature, Scoring


class _Reduced(str):
    written: Any


class Version2Reader(RowReader):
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


class _ReducingReader(Version2Reader):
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


VERSION_1_READING = LabelPolicy("written", reader=_Version1Reader, reads_cards=False, merges_spellings=True)


def version_2_reading(
    today: LabelPolicy, scoring: Scoring, signature: RewardSignature, raw_answers: bool
) -> LabelPolicy:
    required = signature.required
    is_short_verl = required[:1] == ("solution_str",) and not {"data_source", "extra_info"} & set(required)
    takes_only_a_label = signature.needs_answer and bool(
        scoring.environment or not signature.reads_row or is_short_verl
    )
    if takes_only_a_label and len(scoring.functions) == 1 and not (raw_answers or scoring.is_shipped):
        return replace(today, reader=_ReducingReader, merges_spellings=True, verbatim=False)
    return replace(today, reader=Version2Reader, verbatim=False)


def with_written_labels(problems: Sequence[Problem]) -> list[Problem]:
    return [replace(each, answer=each.answer.written) if type(each.answer) is _Reduced else each for each in problems]


def version_1_fingerprint(problems: list[Problem]) -> str:
    return hashlib.sha256(repr(problems).encode()).hexdigest()
