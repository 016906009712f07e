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
from sympy.parsing import sympy_parser

MEMORY_LIMIT_BYTES = 2 * 2**30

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
    # At the default precision of 15 digits, 2^{-99} equals 2^{-100}.
    return math_verify.verify(
        parse(label), parse(value), numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=None
    )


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
