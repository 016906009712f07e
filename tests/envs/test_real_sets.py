"""Sets of real numbers are graded by their members."""

import time
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl import math_reward

# Each row spells one set, and no two rows spell the same.
SETS = [
    [
        r"(2,5] \cup [7,9)",
        r"2 < k \leq 5 \text{ or } 7 \leq k < 9",
        "[7, 9) U (2, 5]",
        r"k \in (2,3) \cup [3,5] \cup [7,9)",
    ],
    ["(-4, 6)", r"\{x \mid -4<x<6\}", r"\left\{ t \in \mathbb{R} : 6 > t > -4 \right\}", "x > -4 and x < 6", "]-4; 6["],
    ["[-4, 6)", "x >= -4, x < 6", "{x | -4 \u2264 x < 6}", r"[-4, \infty) \cap (-\infty, 6)"],
    [
        r"x<-1 \text{ or } x>3",
        r"(-\infty,-1)\cup(3,+\infty)",
        "x > 3, x < -1",
        r"x \notin [-1, 3]",
        r"(x<-1) \lor (3<x)",
    ],
    [r"x \ne 1", r"\mathbb{R} \setminus \{1\}", "x < 1 or x > 1", "all real numbers except 1", r"\mathbb{R} - \{1\}"],
    [r"x \neq \pm 2", r"x \ne 2, -2", r"x \ne 2 \text{ and } x \ne -2", r"(-\infty,-2)\cup(-2,2)\cup(2,\infty)"],
    [r"\mathbb{R}", r"(-\infty, \infty)", r"\text{all real numbers}", r"x \in \mathbb{R}"],
    [r"\{0\} \cup [\frac12, \sqrt{8})", r"x = 0 \text{ or } 0.5 \le x < 2\sqrt{2}"],
    [r"x \geqslant \frac{1}{3}", r"[0.333333, \infty)", r"S = \{x \,|\, x \ge 1/3\}"],
    [r"\{x \mid 1 < |x| \le 3\}", r"[-3, -1) \cup (1, 3]", r"|x| > 1 \text{ and } |x| \le 3"],
    ["x > 1,000", r"(1000, \infty)", r"x \in \mathbb{R}, x > 10^3"],
    [r"x < a \text{ or } x > 2a", r"(-\infty, a) \cup (a + a, \infty)"],
]
WRONG = [
    (r"x<-1 \text{ and } x>3", r"x<-1 \text{ or } x>3"),
    (r"x>-1 \text{ or } x<3", r"x>-1 \text{ and } x<3"),
    (r"x<0 \text{ and } x>5", r"x<-1 \text{ and } x>3"),
    (r"x \ne 1 \text{ or } x \ne 2", r"x \ne 1 \text{ and } x \ne 2"),
    (r"|x|>1 \text{ or } |x|<3", r"|x|>1 \text{ and } |x|<3"),
    (r"x>0 \text{ or } y>0", "x>0, y>0"),
    (r"x>1 \text{ or } x>2", "x>1"),
    (r"(1,2) \text{ or } [1,2]", r"1 \le x \le 2"),
    (r"\{x \in \mathbb{Z} \mid 0<x<3\}", "(0, 3)"),
    (r"\{2x \mid 0<x<3\}", "(0, 3)"),
    (r"(1,2) \cap (3,4)", r"(1,2) \cup (3,4)"),
    (r"(1,2) \cup (2,3)", "(1,3)"),
    (r"x^2>1 \text{ or } x^2<3", r"x^2>1 \text{ and } x^2<3"),
    ("x>0, x<1, x>5", r"\mathbb{R}"),
    ("y > 3", "x > 3"),
    ("3", "x > 3"),
    (r"\text{not } x > 3", "x > 3"),
    (r"\text{maybe it is } (3, \infty)", "x > 3"),
    ("x > 0.0000001", "x > 0.0000002"),
]


def boxed(value, label):
    return math_reward(rf"So $\boxed{{{value}}}$.", label)


@pytest.mark.parametrize("spellings", SETS, ids=lambda row: row[0])
def test_a_set_matches_its_other_spellings_and_no_other_set(spellings):
    assert [(a, b) for a in spellings for b in spellings if not boxed(a, b)] == []
    assert [(a, row[0]) for a in spellings for row in SETS if row is not spellings and boxed(a, row[0])] == []


@pytest.mark.parametrize(("value", "label"), WRONG)
def test_another_set_or_a_hedge_is_wrong(value, label):
    assert boxed(value, label) == 0.0


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("The answer is $x < -1$ or $x > 3$.", 1),
        ("So the solution is x < -1 or x > 3.", 1),
        ("We find that $x \\lt -1$ or $x \\gt 3$.", 1),
        ("So the solution is x < -1 and x > 3.", 0),
        (r"\boxed{x < -1} or \boxed{x > 3}", 1),
        (r"\boxed{x < -1} and \boxed{x > 3}", 0),
    ],
)
def test_a_set_is_read_from_a_sentence_or_several_boxes(response, reward):
    assert math_reward(response, r"(-\infty, -1) \cup (3, \infty)") == reward


def test_conditions_on_two_variables_may_come_in_any_order():
    assert boxed(r"y > 0 \text{ and } x > 1", "x > 1, y > 0") == 1.0


@pytest.mark.parametrize(
    "value", ["(" * 400 + "x<1" + ")" * 400, "x<1 or " * 130 + "x<1", "x = " + "\u00b1" * 990 + " 1"], ids=len
)
def test_a_degenerate_set_is_graded_promptly(value):
    started = time.process_time()
    assert boxed(value, "x > 5") == 0.0
    assert time.process_time() - started < 1


halves = st.integers(-6, 6).map(lambda number: Fraction(number, 2))


@st.composite
def unions(draw):
    ends = sorted(draw(st.sets(halves, min_size=2, max_size=6)))
    return [(a, b, draw(st.booleans()), draw(st.booleans())) for a, b in zip(ends[::2], ends[1::2], strict=False)]


def as_intervals(pieces):
    return r" \cup ".join(f"{'(['[left]}{a}, {b}{')]'[right]}" for a, b, left, right in pieces)


def as_inequalities(pieces):
    signs = ["<", r"\le"]
    return r" \text{ or } ".join(
        f"{float(a)} {signs[left]} x {signs[right]} {float(b)}" for a, b, left, right in pieces
    )


def as_builder(pieces):
    parts = (f"(t >{'=' * left} {a} and {b} >{'=' * right} t)" for a, b, left, right in reversed(pieces))
    return rf"\{{t \mid {' or '.join(parts)}\}}"


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(unions(), st.permutations([as_intervals, as_inequalities, as_builder]), st.data())
def test_a_union_matches_in_any_spelling_until_one_end_changes(pieces, spellings, data):
    label = spellings[0](pieces)
    assert boxed(spellings[1](pieces), label) == 1.0
    a, b, left, right = pieces.pop(data.draw(st.integers(0, len(pieces) - 1)))
    changes = [(a, b, not left, right), (a, b, left, not right), (a, b + Fraction(1, 4), left, right)]
    assert boxed(spellings[1]([*pieces, data.draw(st.sampled_from(changes))]), label) == 0.0
