"""A program that says whether two LaTeX expressions are equal, using math-verify.

Each line of input is a JSON pair of label and value, and each line of output is `true` or `false`. The
program ends with its input, so it does not outlive its parent. It imports nothing from this package.

After `CONDITION_PREFIX`, label and value are sets of real numbers, each a condition in JSON: a comparison and
its bound, such as `["<", "3"]`, or a connective and its parts. The connectives are `not`, `union`, `intersection`,
and the wordings `or`, `and` and `,`.
"""

import json
import logging
import operator
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import math_verify
import sympy
from math_verify import grader
from sympy.core.evalf import PrecisionExhausted
from sympy.parsing import sympy_parser

MEMORY_LIMIT_BYTES = 2 * 2**30
RELATIVE_TOLERANCE = 5e-6  # The most that rounding to six significant digits changes a number.
CONDITION_PREFIX = "condition\n"
COMPARISONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">": operator.gt}
MAX_UNKNOWN_BOUNDS = 6

# math-verify's unit stripping is off because it reads 2h and 2ab as 2.
LATEX_ONLY = [
    math_verify.LatexExtractionConfig(
        normalization_config=math_verify.LatexNormalizationConfig(
            units=False, malformed_operators=True, nits=True, boxed="none"
        )
    )
]


def parse(latex: str) -> list[Any]:
    forms = math_verify.parse(f"$${latex}$$", LATEX_ONLY, extraction_mode="first_match", parsing_timeout=None)
    return [with_exact_decimals(form) for form in forms]


def with_exact_decimals(form: Any) -> Any:
    """Make 2.5 * 10^6 equal 2500000. A lone decimal stays a float, which math-verify rounds to compare."""
    if not isinstance(form, sympy.Expr) or form.is_Atom:
        return form
    with sympy.evaluate(False):
        return form.xreplace({number: sympy.Rational(str(number)) for number in form.atoms(sympy.Float)})


def are_equal(label: str, value: str) -> bool:
    if label.startswith(CONDITION_PREFIX):
        return are_same_set(*(json.loads(text.removeprefix(CONDITION_PREFIX)) for text in (label, value)))
    return verify(parse(label), parse(value))


def verify(label: list[Any], value: list[Any]) -> bool:
    return math_verify.verify(label, value, allow_set_relation_comp=True, timeout_seconds=None)


def are_same_set(label: list[Any], value: list[Any]) -> bool:
    """Test both conditions at every bound and between the bounds. SymPy's own sets take 0.333333 for another number."""
    places = places_among(list(dict.fromkeys([*bounds_of(label), *bounds_of(value)])))
    expected = members(label, places)
    # An empty set is a slip, such as "and" for "or", and two slips do not agree.
    if not expected or members(value, places) != expected:
        return False
    # "x > 1 or x > 2" offers two answers, though it comes to the first.
    parts = [members(part, places) for part in value[1:]] if value[0] in ("or", "and", ",") else []
    is_hedged = expected in parts and any(part != expected and len(part) < len(places) for part in parts)
    return not is_hedged or label[0] in ("or", "and", ",", "union")


def bounds_of(condition: list[Any]) -> Iterator[str]:
    kind, *parts = condition
    for part in parts:
        yield from [part] if kind in COMPARISONS else bounds_of(part)


def places_among(bounds: list[str]) -> list[dict[str, int]]:
    """Return every place where a number can lie, as whether it is below (-1), at (0) or above (1) each bound."""
    numbers: list[tuple[Any, str, list[Any]]] = []
    unknowns: list[list[str]] = []
    infinite = {}
    for bound in bounds:
        forms = parse(bound)
        size = size_of(forms)
        if size is None:  # Such as 2a, which may lie anywhere.
            if same := next((group for group in unknowns if verify(parse(group[0]), forms)), None):
                same.append(bound)
            else:
                unknowns.append([bound])
        elif size.is_finite:
            numbers.append((size, bound, forms))
        else:
            infinite[bound] = -1 if size > 0 else 1
    if len(unknowns) > MAX_UNKNOWN_BOUNDS:
        return []
    ranks, rank = {}, -1
    previous: list[Any] = []
    for _, bound, forms in sorted(numbers, key=operator.itemgetter(0)):
        if not (previous and verify(previous, forms)):
            rank, previous = rank + 2, forms
        ranks[bound] = rank
    return [
        infinite
        | {bound: (place > at) - (place < at) for bound, at in ranks.items()}
        | {bound: side for group, side in zip(unknowns, sides, strict=True) for bound in group}
        for place, *sides in product(range(rank + 2), *[(-1, 0, 1)] * len(unknowns))
    ]


def size_of(forms: list[Any]) -> Any:
    """Return a parsed bound's value, or None if it is not a real number."""
    with suppress(Exception):  # SymPy fails on malformed formulas in many ways.
        size = forms[0].doit().evalf(50)
        if size.is_Number and size is not sympy.nan:
            return size
    return None


def members(condition: list[Any], places: list[dict[str, int]]) -> set[int]:
    kind, *parts = condition
    if kind in COMPARISONS:
        return {index for index, place in enumerate(places) if COMPARISONS[kind](place[parts[0]], 0)}
    sets = [members(part, places) for part in parts]
    if kind == "not":
        return set(range(len(places))) - sets[0]
    union = set.union(*sets)
    # A comma means "and" in "x > 0, x < 3", and "or" in "x < 0, x > 3".
    are_apart = len(union) == sum(map(len, sets))
    return union if kind in ("or", "union") or (kind == "," and are_apart) else set.intersection(*sets)


def agree_at_their_own_scale(a: Any, b: Any) -> bool:
    """Compare two values relative to their size. A decimal may be rounded, and exact forms may not differ at all."""
    if grader.get_pct_val(a, a) == grader.get_pct_val(b, b):
        return True
    gap = a.doit() - b.doit()
    if gap == 0 or gap.free_symbols:
        return bool(gap == 0)
    if a.has(sympy.Float) or b.has(sympy.Float):
        return bool(abs(gap) <= RELATIVE_TOLERANCE * abs(a.doit()))
    try:
        return bool(gap.evalf(maxn=1000, strict=True) == 0)
    except PrecisionExhausted:  # Every digit cancels.
        return True


def make_tolerance_relative() -> None:
    """Patch math-verify's absolute tolerance, under which all tiny numbers are equal. No setting does that."""
    agree_absolutely = grader.sympy_numeric_eq

    def agree(a: Any, b: Any, *precision: int) -> bool:
        if not agree_absolutely(a, b, *precision):
            return False
        # The entries of matrices have come through here one by one.
        return a.is_Matrix or agree_at_their_own_scale(a, b)

    grader.sympy_numeric_eq = agree


def forbid_evaluating_text() -> None:
    """Let only numerals reach SymPy's parser, which runs any string through `eval`."""
    parse_expr = sympy_parser.parse_expr

    def parse_numeral(text: str, *args: Any, **kwargs: Any) -> Any:
        if not re.fullmatch(r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+|/[0-9]+)?", text):
            raise ValueError(f"{text!r} is not a numeral")
        return parse_expr(text, *args, **kwargs)

    sympy_parser.parse_expr = parse_numeral


def limit_resources() -> None:
    _, inherited = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > MEMORY_LIMIT_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, inherited))
    # With no handler, the kernel ends the process when the timer fires, even inside big-integer code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPROF})


def serve(cpu_seconds: float) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    sys.stdout = sys.stderr  # A library's stray print must not pass for a reply.
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    make_tolerance_relative()
    # A first comparison proves the installation and does the slow lazy imports off the clock. It precedes
    # the ban on evaluating text because one of those imports, sympy.physics.units, does just that.
    is_working = are_equal("(x+1)^2", "x^2+2x+1")
    forbid_evaluating_text()
    limit_resources()
    print(json.dumps(is_working), file=replies)
    for request in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        verdict = are_equal(*json.loads(request))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies)


if __name__ == "__main__":
    serve(cpu_seconds=float(sys.argv[1]))
