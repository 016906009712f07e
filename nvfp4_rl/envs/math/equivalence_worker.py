"""A program that says whether two LaTeX expressions are equal, using math-verify.

Each line of input is a JSON pair of label and value, and each line of output is `true` or `false`. The
program ends with its input, so it does not outlive its parent. It imports nothing from this package.
"""

import json
import logging
import os
import re
import resource
import signal
import sys
from typing import Any

import math_verify
import sympy
from math_verify import grader
from sympy.core.evalf import PrecisionExhausted
from sympy.parsing import sympy_parser

MEMORY_LIMIT_BYTES = 2 * 2**30
RELATIVE_TOLERANCE = 5e-6  # The most that rounding to six significant digits changes a number.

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
    return math_verify.verify(parse(label), parse(value), allow_set_relation_comp=True, timeout_seconds=None)


def agree_at_their_own_scale(a: Any, b: Any) -> bool:
    """A decimal may be rounded, and exact forms may not differ at all."""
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
    """math-verify's tolerance is absolute, so all tiny numbers are equal to it. No setting changes that."""
    agree_absolutely = grader.sympy_numeric_eq

    def agree(a: Any, b: Any, *precision: int) -> bool:
        if not agree_absolutely(a, b, *precision):
            return False
        # The entries of matrices have come through here one by one.
        return a.is_Matrix or agree_at_their_own_scale(a, b)

    grader.sympy_numeric_eq = agree


def forbid_evaluating_text() -> None:
    """SymPy runs any string that it is handed through `eval`. Let only numerals get that far."""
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
