"""The reward for a math problem: find the final answer, read its value, compare that with the label."""

import re

from nvfp4_rl.envs.math.choices import split_choice
from nvfp4_rl.envs.math.clock_times import same_time
from nvfp4_rl.envs.math.equivalence import are_equal
from nvfp4_rl.envs.math.final_answer import committed_answer
from nvfp4_rl.envs.math.labels import accepted_results
from nvfp4_rl.envs.math.numerals import decimal_value, differ_in_base_notation, plain_numeral
from nvfp4_rl.envs.math.real_sets import same_real_set
from nvfp4_rl.envs.math.stated_value import expected_value, offered_values, readings
from nvfp4_rl.envs.math.units import differ_in_units

MAX_ANSWER_CHARACTERS = 1000

_NAME = re.compile(r"[^\W\d_]{3,}[^\d\\+*/^=]*")
_PERCENT = r"\%"


def math_reward(response: str, answer: object) -> float:
    r"""Return 1.0 if the response's final answer equals `answer`, and 0.0 if it is wrong, hedged or absent.

    The final answer is the last `\boxed{X}` or `Answer: X`, or else the number in the closing sentence.
    `answer` is a value, a worked solution with a box or `####`, or a list of accepted spellings.
    Equivalent forms count. Any thread may call this, it is bounded in time, and it executes nothing.
    """
    given = committed_answer(response)
    if not given or len(given) > MAX_ANSWER_CHARACTERS:
        return 0.0
    results = [result for result in accepted_results(answer) if not differ_in_units(given, result)]
    labels = [label for result in results for label in readings(result) if label]
    return float(any(_is_right(reading, label) for reading in readings(given) for label in labels))


def _is_right(given: str, label: str) -> bool:
    """Whether an answer matches a label. Of a choice's letter and value, all that both sides state must agree."""
    chosen, right = split_choice(given), split_choice(label)
    if chosen.letter and right.letter:
        if chosen.letter != right.letter:
            return False
        return not (chosen.value and right.value) or _states(chosen.value, right.value)
    return _states(chosen.value or given, right.value or label)


def _states(given: str, label: str) -> bool:
    if given.casefold().strip(".* ") == label.casefold().strip(".* "):
        return True
    if (verdict := same_real_set(given, label)) is not None:
        return verdict
    if _NAME.fullmatch(label):  # As a product of letters, "east" would equal "seat".
        return False
    expected = expected_value(label)
    offered = offered_values(given, expected)
    # "0.5 or 1/2" says one thing twice, and "2 or 3" is right when the label lists both.
    if len(offered) > 1 and plain_numeral(expected) is None and "," in expected:
        return _same_value(", ".join(offered), expected)
    return len(offered) in (1, 2) and all(_same_value(value, expected) for value in offered)


def _same_value(value: str, expected: str) -> bool:
    # "9 * 2 = 18" states 18, but "x = 1, x = 2" and "x >= 2" do not state 2.
    if "=" not in expected and not re.search(r"=.*[,;].*=|[<>!]=", value):
        value = value.rpartition("=")[2]
    # Of "1/3 \approx 0.33", grade the side that is written like the label.
    sides = value.split(r"\approx")
    value = (sides[-1] if plain_numeral(expected) else sides[0] or sides[-1]).strip()
    if differ_in_base_notation(value, expected):
        return False
    if (verdict := same_time(value, expected)) is not None:
        return verdict

    number, expected_number = (decimal_value(text.removesuffix(_PERCENT)) for text in (value, expected))
    if number is None or expected_number is None:
        value = decimal_value(value) or value
        expected = decimal_value(expected) or expected
        return bool(value) and (value == expected or are_equal(expected, value))
    # Labels give percentages both ways, so 25% matches 25 as well as 0.25. But a bare 0.25 is always a share.
    shift = 2 * (value.endswith(_PERCENT) - expected.endswith(_PERCENT))
    if number == expected_number:
        return not (shift and number.lstrip("-").startswith("0."))
    return number == plain_numeral(f"{expected_number}e{shift}")
