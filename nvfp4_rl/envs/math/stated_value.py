"""Reduces an answer such as "She makes **$1,800** in 3 days." to the value that it states, "1,800"."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from nvfp4_rl.envs.math.conclusions import REFUSAL

_SUPERSCRIPTS = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_SUBSCRIPTS = re.compile("[\u2080-\u2089]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
NUMBER_WORDS = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty",
)
_ORDINAL_WORDS = re.findall(
    r"\w+",
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth",
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_SPACE = (
    r"(?:(?<!\\)\\[,;:>! ]|~|\\(?:(?:neg)?(?:thin|med|thick)|en|nobreak)?space\b(?:\{\})?"
    r"|\\(?:[hm]space\*?|h?phantom)\{[^{}]*\}|\\m?kern ?-?[\d.]+[a-z]{2})"
)
_SPACED_COMMA = re.compile(rf"(?<=\d), ?{_SPACE} ?(?=\d{{3}}(?!\d))")
_FONT_SWITCH = re.compile(r"\{ ?\\(?:rm|bf|it|sf|tt|em)\b")
_FONT = re.compile(
    r"""
    \\ (?: text (?:bf|it|rm|sf|tt|sl|sc|up|md|normal)? | math (?:bf|it|rm|sf|tt|normal)
         | [mhf]box | boxed | emph | underline | bm | boldsymbol )
    \ ? \{ ( (?: [^{}] | \{ (?: [^{}] | \{ [^{}]* \} )* \} )* ) \} (\^?)
    """,
    re.VERBOSE,
)

_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[\u2212\u2013]", "-"),
        (r"\u00d7", r" \\times "),
        (r"\u00f7", "/"),
        (r"\u03c0", r"\\pi "),
        (r"\u221a(\d+|\w)", r"\\sqrt{\1}"),
        (r"\u221a", "sqrt"),
        (r"\u2248", r"\\approx "),
        (r"\u221e|\binfinity\b", r"\\infty "),
        (r"\u3002", "."),
        (r"\\(?:text)?color\{\w+\}|\\(?:rm|bf|it|sf|tt|(?:display|text)style|[lL]arge|textdollar)\b", ""),
        (r"\\(?:text)?degree\b(?:\{\})?", "\u00b0"),
        (r"(?:\{,\}|, ?\\!) ?", ","),
        (_SPACE, " "),
        (r"(?<=\d) +(?=\d{3}(?!\d))", ","),  # 1 000
        (r"(?<!\\)\\[][()]|\\q?quad", " "),
        (r"\\?[$\u20ac\u00a3\u00a5\u20b9`]", ""),  # Currency.
        (r"(?:\^ ?\{?\\circ\}?|\u00b0)(?: *[CF]\b)?", ""),  # Degrees.
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"(?<=\d) *(?:\{\})?(?:\^|\\textsuperscript) *(\{)? *(st|nd|rd|th)\b(?(1) *\})", r" \2"),  # 9^{th}
        (r"(?<=\d) *(?:\{:\}|:|\\colon) *(?=\d\d(?!\d))", ":"),
        (r"(?<=\d) *(?i:a\.? ?m\b(?<!a m))\.?", "am"),  # Joined to the time, where it is not dropped as a word.
        (r"(?<=\d)(?<!\d{3}) *(?i:p\.? ?m\b(?<!p m))\.?", "pm"),
        (r"(?<=\d) +(\()?(?:in )?base[ -](\d+)(?(1)\))", r"_{\2}"),
        (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln|exp)\b", r"\\\1"),
        (r"(?<![\\a-zA-Z])sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r" ?(?:\\?%|\bper ?cent\b)", r"\\%"),
        (r"(?i)\bnegative (?=\d)", "-"),
        (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 2 1/2
        (r"(?<=\d)(?=(?:[ckm]m|[km]g|ml|mph|ft|lbs?|oz|min|hrs?|st|nd|rd|th)\b)", " "),  # 5km
        (r"(?<=\d)-(?=[a-z]{3})", " "),  # 12-hour
        (r" +", " "),
    ]
]

# A run of letters that is not a command or a coefficient's variables, or a one-letter word or unit.
_WORD = re.compile(
    r"""
    (?: (?<![\\\w{]) [^\W\d_]{2,} (?:['\u2019/-][^\W\d_]+)*
      | (?<=\d\ ) [mgshlL] (?:/[a-z]+)? (?= [.,*]* (?: $ | \ [a-z]{2} | \^\{?[23]\}?$ ) )
      | (?<![^ ]) [aAI] (?=\ (?:[a-z]{2}|\d))
    ) (?:\^\{?[23]\}?)?
    """,
    re.VERBOSE,
)
_DOUBT = re.compile(
    r"""
    \b(?: maybe | perhaps | possibly | unsure | not\ sure | (?:could|might)\ (?:also\ )?be )\b | \?
    | (?: \b(?:can)?not | n['\u2019]t | \bbetween | \b(?:more|less|fewer|greater)\ than | ^at\ (?:least|most) )
      (?:\ be | \ equal(?:\ to)?)? \ \**-?\d
    | \d\ (?: to\ \d | or\ (?:more|less|fewer|so)\b )
    | \d\ (?: squared | cubed | factorial | and\ a\ half | (?:and\ )?(?:plus|minus)\ \d )
    | \b(?:root|half)\ of\ \d
    """,
    re.IGNORECASE | re.VERBOSE,
)
_OR = re.compile(r",? \(?or ", re.IGNORECASE)
_TRAILING_UNIT = re.compile(rf"(?: (?<=[\d}})]) | (?<=\\pi) ) (?: \  {_WORD.pattern} )+ \.? $", re.VERBOSE)
_COPULA = re.compile("is|are|was|were|be|equals")
_OUTCOME = re.compile(
    f"{_COPULA.pattern}|(?:give|get|yield|obtain|find|leave|make|produce|return)s?|got|ha(?:ve|s)|us|at|again|answer"
)
_PREPOSITION = re.compile("after|at|by|each|every|for|from|in|on|over|per|the|with")


class _Quantity(NamedTuple):
    word_before: str
    text: str


# How to tell the result from the other numbers in a sentence, strongest sign first.
_SIGNS_OF_THE_RESULT: list[Callable[[_Quantity], bool]] = [
    lambda quantity: "=" in quantity.text,
    lambda quantity: quantity.text.lstrip(" :").startswith("**"),
    lambda quantity: bool(_COPULA.fullmatch(quantity.word_before)),
    lambda quantity: not _PREPOSITION.fullmatch(quantity.word_before),
]


def respell(text: str) -> str:
    """Rewrite Unicode and plain-text mathematics as LaTeX, without delimiters, currency or spacing."""
    text = _SUPERSCRIPTS.sub(lambda power: f"^{{{power[0]}}}", " ".join(text.split()))
    text = _SUBSCRIPTS.sub(lambda index: f"_{{{index[0]}}}", text)
    text = _VULGAR_FRACTION.sub(lambda fraction: f" {fraction[0]}", text)
    text = unicodedata.normalize("NFKC", text).replace("\u2044", "/")
    text = _without_fonts(_FONT_SWITCH.sub(r"\\text{", text))
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    for word, exponent in _SCALES.items():
        text = re.sub(rf"(?<=\d) {word}\b", rf" \\times 10^{{{exponent}}}", text)
    return text.strip()


def readings(text: str) -> list[str]:
    r"""Return the respelled text. There are two readings of "1,\,200", which may be a list or a number."""
    return list(dict.fromkeys([respell(text), respell(_SPACED_COMMA.sub(",", text))]))


def expected_value(label: str) -> str:
    """Return a respelled label without its unit, and with commas between the items of a list."""
    return _trim(_TRAILING_UNIT.sub("", re.sub(r",? (?:and|or) ", ", ", label)))


def offered_values(answer: str, expected: str) -> list[str]:
    """Return the distinct alternatives in a respelled answer, or none if it is doubtful or unclear.

    `expected` only tells whether runs of letters are mathematics, as in "x^2 + xy", or words.
    """
    if _DOUBT.search(answer) or REFUSAL.search(answer):
        return []
    read = _trim if _WORD.search(expected) else _value_in_prose
    values = list(dict.fromkeys(map(read, _OR.split(answer))))
    return [] if "" in values else [value for value in values if value is not None]


def last_value(working: str) -> str:
    """Return the last value in a respelled passage if it is stated as a result, or else nothing."""
    for word_before, text in _quantities(working)[-1:]:
        if "=" in text or _OUTCOME.fullmatch(word_before):
            return _trim(text.rpartition("=")[2])
    return ""


def is_hedged(text: str) -> bool:
    return bool(_DOUBT.search(text) or _OR.search(f" {text}"))


def _without_fonts(text: str) -> str:
    return _FONT.sub(lambda styled: f" {_without_fonts(styled[1])}{styled[2] or ' '}", text)


def _quantities(prose: str) -> list[_Quantity]:
    words = ["", *(word.lower() for word in _WORD.findall(prose))]
    pieces = map(_Quantity, words, _WORD.split(prose))
    return [piece for piece in pieces if any(map(str.isdigit, piece.text))]


def _value_in_prose(answer: str) -> str | None:
    """Return the result: empty if it could be any of several numbers, and None if there are only words."""
    for words in (NUMBER_WORDS, _ORDINAL_WORDS):
        if (word := _trim(answer).lower()) in words:
            return str(words.index(word))
    quantities = _quantities(answer)
    if not quantities:
        return None if _WORD.search(answer) else _trim(answer)
    if all(quantity.word_before == "and" for quantity in quantities[1:]):
        return ", ".join(_trim(quantity.text) for quantity in quantities)
    for is_result in _SIGNS_OF_THE_RESULT:
        quantities = list(filter(is_result, quantities)) or quantities
    values = {_trim(quantity.text) for quantity in quantities}
    return values.pop() if len(values) == 1 else ""


def _trim(value: str) -> str:
    """Drop the punctuation that the sentence left around a value."""
    value = re.sub(r"^(?:[ ,:;*)]|\. |- (?=\*))+", "", value.replace("**", " ")).rstrip(" .,:;*(/")
    if value.endswith(")") and not {"(", "["} & set(value):
        value = value.rstrip(") ")
    return value
