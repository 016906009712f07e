"""The result that a data set's label states."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from nvfp4_rl.envs.math.final_answer import boxed_answer, find_boxes
from nvfp4_rl.envs.math.numerals import plain_numeral

_LIST_OF_STRINGS = re.compile(r"""\s*\[\s*["']""")


def marked_result(label: str) -> str:
    r"""Return a worked solution's last `\boxed{}` or what follows its `####`. Other text stays whole."""
    if boxes := find_boxes(label):
        return boxes[-1].content
    return label.rpartition("####")[2].strip()


def final_answer(label: str) -> str:
    r"""Return a worked solution's last `\boxed{}` or what follows its `####`, with one spelling for equal numbers.

    Both "So it is 7. #### 7" and "007" give "7". Other text only loses the white space around it.
    """
    result = marked_result(label)
    return plain_numeral(result) or result


def spellings(label: Any) -> list[str]:
    """Return the accepted answers: the items of a list, also as JSON or pandas writes one, or else the label.

    The text `[1, 2]` is an interval, so only strings make it a list.
    """
    if isinstance(label, str) and _LIST_OF_STRINGS.match(label):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                items = parse(label.strip())
                if isinstance(items, list) and all(isinstance(item, str) for item in items):
                    return items
    if isinstance(label, list | tuple):
        return [str(item) for item in label if item is not None]
    return [] if label is None else [str(label)]


def accepted_results(label: Any) -> list[str]:
    """Return every result that answers a label as its data set wrote it."""
    texts = spellings(label)
    if isinstance(label, str):
        texts.append(label)  # The right answer may be the JSON list itself.
    results = [final_answer(text) for text in texts]
    # A solution may box each of several roots.
    results += [boxed_answer(text, boxes) for text in texts if len(boxes := find_boxes(text)) > 1]
    return list(dict.fromkeys(results))
