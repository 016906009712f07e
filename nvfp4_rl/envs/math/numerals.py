"""Numbers as labels and answers spell them."""

import re
from decimal import Decimal

_NUMERAL = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)
_POWER_OF_TEN = re.compile(r"(?:(\S+?) ?(?:\\times|\\cdot|[*x]) ?)?10 ?\^ ?[{(]? ?([-+]?\d+) ?[})]?")
_NUMERAL_IN_A_BASE = re.compile(
    r"(?<![\w\\])(?=[A-Fa-f]*\d)0*([\dA-F.]+|[\da-f.]+(?=_\{?1[1-6]))[)} ]*_[{( ]*(\w+)"  # 2a_1 is a product.
)


def plain_numeral(text: str) -> str | None:
    """Give equal numbers one spelling ("025", "25.0" and "2.5e1" are "25"). Return None for other text."""
    if not _NUMERAL.fullmatch(text):
        return None
    digits = f"{Decimal(text.replace(',', '')):f}"
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits


def decimal_value(text: str) -> str | None:
    r"""Like `plain_numeral`, but also read "2.5 \times 10^{3}"."""
    if power := _POWER_OF_TEN.fullmatch(text):
        text = f"{power[1] or 1}e{power[2]}"
    return plain_numeral(text)


def differ_in_base_notation(first: str, second: str) -> bool:
    """Whether the two lack the same numerals in other bases, such as 61_8. math-verify drops the subscripts."""
    ours, theirs = (
        sorted((digits.upper(), base) for digits, base in _NUMERAL_IN_A_BASE.findall(text) if base not in ("10", "ten"))
        for text in (first, second)
    )
    return ours != theirs
