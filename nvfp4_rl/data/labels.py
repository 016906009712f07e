"""Which cells can serve as a label. Errors continue a sentence about the cell."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from nvfp4_rl.data.text_tables import AmbiguousNumber
from nvfp4_rl.envs.math.labels import final_answer, marked_result, spellings
from nvfp4_rl.errors import UserError

_MAX_LABEL_WORDS = 8
_MISSING_VALUES = {"", "nan", "null", "n/a", "#n/a"}
# Those of Excel in several languages, of Google Sheets and of LibreOffice, and a column that is too narrow.
_SPREADSHEET_ERROR = re.compile(r"#[^\W\d][\w/]*[!?]|#¡[\w/]+!|#(N/?[ADVB]|GETTING_DATA)|Err:\d{3}|#{5,}")
_IN_PARENTHESES = re.compile(r"[$€£]?\s*\(\s*([$€£]\s*[\d,.]+|\d+(\.\d+)?|\d{1,3}(,\d{3})+\.\d+)\s*%?\s*\)")
_TRAILING_MINUS = re.compile(r"[$€£]?\s*\d[\d,.]*\s*[-\u2212]")


def meaning_of(label: Any) -> tuple[str, ...]:
    """Return a key that is equal for labels that state the same result."""
    return tuple(sorted("".join(final_answer(text).split()) for text in spellings(label)))


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | Decimal) and not isinstance(value, bool)


def as_written(value: Any) -> Any:
    return str(value) if is_scalar(value) else value


def exact_label(value: Any) -> str | list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(map(is_scalar, items)):
        raise UserError(f"must be a number, a text or a list of those, not {value!r:.60}.")
    texts = [str(item) for item in items]
    return texts if len(texts) > 1 else texts[0]


def math_label(value: Any) -> str | list[str]:
    label = exact_label(value)
    if isinstance(value, list) and not all(isinstance(item, str) for item in value) and len(value) > 1:
        raise UserError(f"is {value!r:.60}, which may be one tuple or several answers. Write it or them as text.")
    check_stated(value, spellings(label))
    if any(map(is_worked_text, spellings(label))):
        raise UserError(
            f"is worked text with no '#### ' or \\boxed{{}} result: {label!r:.60}. "
            "Name the column of final answers with data.answer_column."
        )
    return label


def check_stated(value: Any, texts: Sequence[str]) -> None:
    if isinstance(value, AmbiguousNumber):
        raise UserError(
            f"is '{value}', and in a file with semicolons that comma may be a decimal point. "
            "Write numbers as 1234.5 and lists as '1, 2'."
        )
    if all(marked_result(text).casefold() in _MISSING_VALUES for text in texts):
        raise UserError("is missing or empty.")


def check_no_spreadsheet_error(value: Any) -> None:
    if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value.strip()):
        raise UserError(f"is a spreadsheet's error, {value.strip()}.")


def check_sign_is_clear(value: Any) -> None:
    if isinstance(value, str) and any(form.fullmatch(value.strip()) for form in (_IN_PARENTHESES, _TRAILING_MINUS)):
        raise UserError(f"is {value.strip()}, which may be an accountant's negative number. Put its sign in front.")


def is_worked_text(label: str) -> bool:
    return len(re.findall(r"(?<![\\{\w])[^\W\d_]{2,}", marked_result(label))) > _MAX_LABEL_WORDS
