"""Tells whether an answer and a label state different units. Nothing is converted."""

import re
from typing import NamedTuple

from nvfp4_rl.envs.math.numerals import plain_numeral
from nvfp4_rl.envs.math.stated_value import respell

_PREFIXES = {"": "", "p": "pico", "n": "nano", "\u03bc": "micro", "m": "milli", "c": "centi", "d": "deci", "h": "hecto"}
_PREFIXES |= {"k": "kilo", "M": "mega", "G": "giga", "T": "tera"}
# Each unit is a symbol or a name, and then its other names. Plurals in -s are implied.
_METRIC = (
    "m meter metre, g gram gramme, L liter litre, s second sec, N newton, J joule, W watt, Wh, V volt, A ampere amp, "
    "Pa pascal, Hz hertz, mol mole, cal calorie, eV electronvolt, \u03a9 ohm, F farad, C coulomb, B byte, bit"
)
_OTHERS = (
    "inch inches in, foot feet ft, yard yd, mile mi, acre, hectare ha, gallon gal, quart qt, pint pt, cup, "
    "tablespoon tbsp, teaspoon tsp, ounce oz, pound lb, ton tonne, kg kilo, minute min, hour hr h, day, week wk, "
    "fortnight, month, year yr, decade, century centuries, degree deg, radian rad, kelvin K, atmosphere atm, psi, "
    "knot, lightyear, unit, dollar usd buck, cent penny pennies, nickel, dime, quarter, euro eur, yen yuan, rupee, "
    "peso, percent"
)
_SCALES = {"celsius": "C", "centigrade": "C", "fahrenheit": "F"}
_MONEY = {"dollar", "cent", "euro", "yen", "rupee", "peso"}
_PERIODS = {"day", "week", "month", "year"}
_CURRENCY_SIGNS = {"$": "dollar", "\u20ac": "euro", "\u00a3": "pound", "\u00a5": "yen", "\u20b9": "rupee"}

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_PRICE = re.compile(rf"([$\u20ac\u00a3\u00a5\u20b9]) ?({_NUMBER})")
_DEGREE_SIGN = re.compile(r"\^ ?\{? ?\\circ(?: ?\})?|\u00b0|\\(?:text)?degree\b(?:\{\})?")
_ABBREVIATIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\%", " percent"),
        (r"\\mu ?", "\u03bc"),
        (r"\\Omega\b", "\u03a9"),
        (r"\u00a2", " cent"),
        (r"(?i)(?<![a-z])mph\b", " mi/h"),
        (r"(?i)(?<![a-z])km?ph\b", " km/h"),
        (r"\blight[ -]year", "lightyear"),
        (r"\bcc\b", "cm^3"),
        (r"\b(sq|cu)\.", r"\1"),
        (r"\bdegrees? C\b", "celsius"),
        (r"\bdegrees? F\b", "fahrenheit"),
        (r"(?<=[a-z])-(?=[a-z])|\\cdot(?= ?[a-zA-Z])|\u00b7|\*\*|\\right", " "),
        (r"\\d?frac\{([a-zA-Z ]+)\}\{([a-zA-Z ^\d]+)\}", r" \1/\2"),
    ]
]
# The number, or the end of a formula, that a unit follows.
_QUANTITY = re.compile(rf"({_NUMBER})(?:[ }})\]]|\\pi\b)*")
_FACTOR = re.compile(
    r"""
    \ * (?P<per> / \ * | (?:per|an?|each|every) \ + )? (?P<before> (?:square|sq|cubic|cu) \ + )?
    (?P<name> [^\W\d_]+ ) (?: \ * \^ \ * \{? (?P<power> -?\d ) \}? | \ (?P<after> squared | cubed ) )?
    """,
    re.VERBOSE,
)
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
_FORMULA_GOES_ON = re.compile(r" *(?:[a-zA-Z]\b|\\(?!approx)|[{_+*/^-]|\((?![a-zA-Z]{2}|[A-J] ?\)))")


def _names() -> dict[str, str]:
    names: dict[str, str] = {}
    for symbol, *words in map(str.split, _METRIC.split(",")):
        for short, long in _PREFIXES.items():
            names |= dict.fromkeys([short + symbol, *(long + word for word in words)], short + symbol)
    for words in map(str.split, _OTHERS.split(",")):
        names |= dict.fromkeys(words, words[0])
    # Case tells mW from MW, and otherwise counts for nothing, as in "ml" and "Kg".
    folded = {name.lower(): unit for name, unit in reversed(names.items()) if len(name) > 1}
    return folded | {"l": "L", "kb": "kB", "mb": "MB"} | names


_NAMES = _names()


class _Unit(NamedTuple):
    powers: tuple[tuple[str, int], ...]
    details: frozenset[str]  # may go unsaid, as the scale of degrees or the "per day" of a wage

    def agrees_with(self, other: "_Unit") -> bool:
        return self.powers == other.powers and (self.details <= other.details or other.details <= self.details)


def differ_in_units(given: str, label: str) -> bool:
    """Whether both state a unit for the label's number, and not the same one. Takes them as written."""
    expected = [(number, unit) for number, unit in _quantities(label) if unit]
    offered = _quantities(given) if expected else []
    for number, unit in expected:
        if beside_it := [other for other_number, other in offered if other_number == number]:
            units = [other for other in beside_it if other]
            if units and not any(map(unit.agrees_with, units)):
                return True
        # The value is spelled in another way, so nothing tells which of the answer's units belongs to it.
        elif any(other and not any(other.agrees_with(each) for _, each in expected) for _, other in offered):
            return True
    return False


def _quantities(text: str) -> list[tuple[str | None, _Unit | None]]:
    text = _with_signs_as_words(text)
    quantities = []
    end = 0
    while quantity := _QUANTITY.search(text, end):
        unit, end = _unit_at(text, quantity.end())
        # The 2 of \frac{1}{2} is not the value.
        is_whole = not text[: quantity.start()].endswith(("{", "/", "^"))
        quantities.append((plain_numeral(quantity[1]) if is_whole else text[:end], unit))
    return quantities


def _with_signs_as_words(text: str) -> str:
    """Respell a text with its degree and currency signs written out, since respelling drops them."""
    if text.replace(r"\$", "").count("$") % 2 == 0:  # These only delimit formulas.
        text = re.sub(r"(?<!\\)\$", " ", text)
    text = _PRICE.sub(lambda price: f"{price[2]} {_CURRENCY_SIGNS[price[1]]} ", text.replace(r"\$", "$"))
    text = respell(_DEGREE_SIGN.sub(" degree ", text))
    for pattern, replacement in _ABBREVIATIONS:
        text = pattern.sub(replacement, text)
    return text


def _unit_at(text: str, start: int) -> tuple[_Unit | None, int]:
    powers: dict[str, int] = {}
    details = set()
    end = start
    while factor := _FACTOR.match(text, end):
        word = factor["name"]
        name = _NAMES.get(word) or _NAMES.get(word.lower()) or _NAMES.get(re.sub(r"(?<=..)s$", "", word.lower()))
        is_preposition = word == "in" and re.match(r" +(?!per\b)\w", text[factor.end() :])
        if scale := _SCALES.get(word.lower()):
            powers["degree"] = 1
            details.add(scale)
        elif not name or is_preposition or (factor["per"] and not powers):
            break
        elif factor["per"] and (name in _PERIODS or _MONEY & powers.keys()):
            details.add(name)
        else:
            power = int(factor["power"] or _POWERS.get((factor["before"] or factor["after"] or "").strip(), 1))
            powers[name] = -power if factor["per"] else power
        end = factor.end()
    # The letters of 2 m x + 1 are variables.
    is_formula = _FORMULA_GOES_ON.match(text, end) and not re.search("[a-zA-Z]{2}", text[start:end])
    if not powers or is_formula:
        return None, start
    return _Unit(tuple(sorted(powers.items())), frozenset(details)), end
