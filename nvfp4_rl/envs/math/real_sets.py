"""Reads a set of real numbers, written with intervals, inequalities or a set-builder, as a condition on a number."""

import json
import re
from itertools import accumulate, pairwise
from typing import Any

from nvfp4_rl.envs.math.equivalence import CONDITION_PREFIX, are_equal

# A comparison and its bound, such as ["<", "3"], or a connective and its parts. `sympy_grader.py` lists them.
Condition = list[Any]

MAX_DEPTH = 8

_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:left|right|middle|[bB]igg?[lrm]?)(?![a-z])|\*\*", ""),
        (r"\\le(?:q(?:slant|q)?)?(?![a-z])|<=|[\u2266\u2a7d]", "\u2264"),
        (r"\\ge(?:q(?:slant|q)?)?(?![a-z])|>=|[\u2267\u2a7e]", "\u2265"),
        (r"\\neq?(?![a-z])|\\not ?=|!=", "\u2260"),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\not ?\\?in(?![a-z])", "\u2209"),
        (r"\\in(?![a-z])|(?<=\b[a-z] )(?:is )?in\b", "\u2208"),
        (r"\\(?:big)?cup(?![a-z])|(?<=[])}]) ?(?:[Uu]|union) ?(?=[(\[\\{])", "\u222a"),
        (r"\\(?:big)?cap(?![a-z])", "\u2229"),
        (r"\\(?:lor|vee)(?![a-z])|[\u2228\u6216]|,? \b(?:or|OR)\b", " or "),
        (r"\\(?:land|wedge)(?![a-z])|[\u2227\u4e14]|,? \b(?:and|AND|but)\b", " and "),
        (r"\\(?:mid|[lr]?vert|colon)(?![a-z])|\u2223|\bsuch that\b", "|"),
        (r"\\\{|\\lbrace", "{"),
        (r"\\\}|\\rbrace", "}"),
        (r"(?<![\\a-z])(?:inf|oo)\b|\\infty", r"\\infty"),
        (r"\\(?:mathbb|Bbb) ?(?:\{ ?R ?\}|R)|(?i:\b(?:all |any )?real numbers?\b|\ball reals\b)", "R"),
        (r"\\(?:(?:small)?setminus|backslash)|\u2216|\bexcept(?: for)?\b|(?<=[R)\]]) ?-? ?(?=\{)", "\u2216"),
        (r"(^|[\u222a\u2208] ?)\]", r"\1("),  # ]1, 2[
        (r"\[(?= ?(?:\u222a|$))", ")"),
        (r" +", " "),
    ]
]
_COMPARISON = "[<>\u2264\u2265\u2260]"
_INEQUALITY = re.compile(_COMPARISON)
_RELATION = re.compile(f"{_COMPARISON}|[=\u2208\u2209]")
# Without one of these, (1, 2) may be a point and "x = 1 or x = 2" a list of roots.
_SIGN_OF_A_SET = re.compile(rf"{_COMPARISON}|[\u2208\u2209\u222a\u2229\u2216]|\\infty|\bR\b|\{{ ?[a-z] ?[|:]|^\]|\[$")
_LEAD_IN = re.compile(
    r"(?:(?:[a-z]+,? )*(?:is|are|so|thus|hence|therefore|that|get|have|when|for|if)[,:]? )?"
    r"(?:either |the (?:interval|set) )?",
    re.IGNORECASE,
)
_REVERSAL = re.compile(r"\b(?:not?|never|none|maybe|perhaps|possibly|false|fails?|complement|outside)\b", re.IGNORECASE)
_VARIABLE = re.compile(r"(?:[a-zA-QS-Z]|\\(?!pi\b|infty\b)[a-z]+|[\u03b1-\u03c9])(?:_\w|_\{\w+\})?|[a-z]\([a-z]\)")
_ABSOLUTE_VALUE = re.compile(rf"\| ?({_VARIABLE.pattern}) ?\|")
_BUILDER = re.compile(rf"\{{ ?({_VARIABLE.pattern}) ?(?:\u2208([^|:]+))?[|:](.+)\}}")
_COMMA = re.compile(r"[,;](?!(?<=\d,)\d{3}(?!\d))")
_NOT_A_BOUND = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|\d [a-zA-Z]$|[,;:?\u2208\u2209\u222a\u2229\u2216]|^$")
_MIRRORED = str.maketrans("<>\u2264\u2265", "><\u2265\u2264")
_REALS: Condition = ["<", r"\infty"]
_NAMED_SETS: dict[str, Condition] = {"R": _REALS, "R^+": [">", "0"], "R^-": ["<", "0"]}


class _NotASet(Exception):
    pass


def same_real_set(given: str, label: str) -> bool | None:
    """Compare two respelled texts as sets of real numbers. Return None if that does not decide it."""
    texts = [_in_symbols(text) for text in (label, given)]
    if not any(map(_SIGN_OF_A_SET.search, [*texts, label, given])):
        return None
    if _REVERSAL.search(given) and not _REVERSAL.search(label):
        return False
    readers = [_Reader(), _Reader()]
    try:
        conditions = [reader.read(text) for reader, text in zip(readers, texts, strict=True)]
        if len({reader.variable for reader in readers} - {None}) > 1:
            raise _NotASet
    except _NotASet:
        # Compared as a list, inequalities lose the words between them.
        is_joined_otherwise = all(map(_INEQUALITY.search, texts)) and _joints(texts[0]) != _joints(texts[1])
        return False if is_joined_otherwise else None
    return conditions[0] == conditions[1] or are_equal(*(CONDITION_PREFIX + json.dumps(each) for each in conditions))


def has_inequality(text: str) -> bool:
    return bool(_INEQUALITY.search(_in_symbols(text)))


def _in_symbols(text: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text.strip(" ."))
    return text


def _joints(text: str) -> list[str]:
    """Return the connectives in order, or nothing if all parts hold at once, as they do with commas."""
    joints = re.findall(r"\b(?:and|or)\b", text.replace("\u222a", " or "))
    return joints if "or" in joints else []


class _Reader:
    """Reads one text, in which every relation must be about the same variable."""

    def __init__(self, variable: str | None = None) -> None:
        self.variable = variable

    def read(self, text: str) -> Condition:
        lead_in = _LEAD_IN.match(text)
        if not lead_in or max(_depths(text), default=0) > MAX_DEPTH:
            raise _NotASet
        return self.condition(text[lead_in.end() :])

    def condition(self, text: str) -> Condition:
        text = text.strip()
        for connective in ("or", "and"):
            if len(parts := _split(text, f" {connective} ")) > 1:
                return self._joined(connective, parts)
        if len(parts := _split(text, _COMMA)) > 1:
            return self._joined(",", parts)
        if len(_split(text, _RELATION)) > 1:
            if len(parts := _split(text, "\u222a")) > 1 and all(map(_RELATION.search, parts)):
                return ["union", *map(self.condition, parts)]
            return self._relation(text)
        return self._set(text)

    def _joined(self, connective: str, parts: list[str]) -> Condition:
        if not any(len(_split(part, _RELATION)) > 1 or _is_group(part) for part in parts):
            connective = "or"  # "(1, 2) and (3, 4)" lists the pieces of one set.
        elif connective != "or" and (first := re.match(r"[^=\u2260]+[=\u2260]", parts[0])):
            parts = [part if _RELATION.search(part) else first[0] + part for part in parts]  # x != 1, 2
        return [connective, *map(self.condition, parts)]

    def _relation(self, text: str) -> Condition:
        terms = _split(text, _RELATION)
        signs = [match[0] for match in _at_top_level(text, _RELATION)]
        if signs in (["\u2208"], ["\u2209"]):
            self._use(terms[0])
            return self._set(terms[1]) if signs == ["\u2208"] else ["not", self._set(terms[1])]
        if signs == ["="] and terms[0].isupper() and _SIGN_OF_A_SET.search(terms[1]):  # S = {x | x > 1}
            return self._set(terms[1])
        if len(terms) > 3 or {"\u2208", "\u2209"} & set(signs):
            raise _NotASet
        if size := next(filter(None, map(_ABSOLUTE_VALUE.fullmatch, terms)), None):
            condition = self._relation(text.replace(size[0], size[1]))
            return [
                "union",
                ["intersection", [">=", "0"], condition],
                ["intersection", ["<", "0"], _negated(condition)],
            ]
        if len(terms) == 3:
            self._use(terms[1])
        else:
            names = [term for term in terms if _VARIABLE.fullmatch(term)] or terms
            self._use(self.variable if self.variable in names else "x" if "x" in names else names[0])
        comparisons = [
            _comparison(sign, right) if left == self.variable else _comparison(sign.translate(_MIRRORED), left)
            for sign, (left, right) in zip(signs, pairwise(terms), strict=True)
        ]
        return ["intersection", *comparisons]

    def _use(self, variable: str) -> None:
        if not _VARIABLE.fullmatch(variable) or self.variable not in (None, variable):
            raise _NotASet
        self.variable = variable

    def _set(self, text: str) -> Condition:
        text = text.strip()
        if len(parts := _split(text, "\u222a")) > 1:
            return ["union", *map(self._set, parts)]
        if len(parts := _split(text, "\u2216")) > 1:
            removed = (self._set(part if part[:1] in "([{" else f"{{{part}}}") for part in parts[1:])
            return ["intersection", self._set(parts[0]), ["not", ["union", *removed]]]
        if len(parts := _split(text, "\u2229")) > 1:
            return ["intersection", *map(self._set, parts)]
        if named := _NAMED_SETS.get(re.sub("[{} ]", "", text).replace("_", "^")):
            return named
        if len(text) < 3 or min(_depths(text)[:-1]) < 1:
            raise _NotASet
        if builder := _BUILDER.fullmatch(text):
            variable, universe, condition = builder.groups()
            return ["intersection", self._set(universe or "R"), _Reader(variable).condition(condition)]
        if _is_group(text):
            return self.condition(text[1:-1])
        items = _split(text[1:-1], "[,;]")
        if len(items) > 2:
            items = _split(text[1:-1], _COMMA)
        if text[0] + text[-1] == "{}":
            return ["union", *(_comparison("=", item) for item in items)]
        if len(items) != 2 or text[0] not in "([" or text[-1] not in ")]":
            raise _NotASet
        lower, upper = ">" if text[0] == "(" else "\u2265", "<" if text[-1] == ")" else "\u2264"
        return ["intersection", _comparison(lower, items[0]), _comparison(upper, items[1])]


def _comparison(sign: str, bound: str) -> Condition:
    if sign == "\u2260":
        return ["not", _comparison("=", bound)]
    if sign == "=" and (size := re.sub(r"^(?:\\pm|\u00b1| )+", "", bound)) != bound:
        return ["union", _comparison("=", size), _comparison("=", f"-{size}")]
    bound = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", bound).removeprefix("+").strip()
    if _NOT_A_BOUND.search(bound) or _RELATION.search(bound) or len(_split(bound, r"(?<!\\)\|")) == 2:
        raise _NotASet
    return [{"\u2264": "<=", "\u2265": ">="}.get(sign, sign), bound]


def _negated(condition: Condition) -> Condition:
    """Return the condition that -x meets when x meets this one."""
    kind, *parts = condition
    if isinstance(parts[0], str):
        return [kind.translate(_MIRRORED), f"-({parts[0]})"]
    return [kind, *map(_negated, parts)]


def _is_group(text: str) -> bool:
    """Whether brackets hold a condition or a union, and not the ends of an interval."""
    inner = text[1:-1]
    has_relation = len(_split(inner, _RELATION)) > 1 or len(_split(inner, "[\u222a\u2229\u2216]| or | and ")) > 1
    return text[:1] + text[-1:] in ("()", "[]") and min(_depths(text)[:-1]) > 0 and has_relation


def _depths(text: str) -> list[int]:
    """Return how many brackets are open after each character. Any kind closes any other, as in (1, 2]."""
    return list(accumulate((character in "([{") - (character in ")]}") for character in text))


def _at_top_level(text: str, pattern: str | re.Pattern[str]) -> list[re.Match[str]]:
    depths = _depths(text)
    return [match for match in re.finditer(pattern, text) if depths[match.start()] == 0]


def _split(text: str, separator: str | re.Pattern[str]) -> list[str]:
    cuts = [0, *(place for match in _at_top_level(text, separator) for place in match.span()), len(text)]
    return [text[start:end].strip() for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
