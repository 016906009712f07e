"""Numbers as labels and answers spell them."""

import re
from decimal import Decimal

_NUMERAL = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)


def plain_numeral(text: str) -> str | None:
    """Give equal numbers one spelling ("025", "25.0" and "2.5e1" are "25"). Return None for other text."""
    if not _NUMERAL.fullmatch(text):
        return None
    digits = f"{Decimal(text.replace(',', '')):f}"
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits
