import time
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_rl import math_reward
from nvfp4_rl.envs.math.labels import final_answer

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)

CONVENTIONS = [
    ("Working.\nAnswer: 34", "34"),
    (r"Answer: \boxed{34}", "34"),
    (r"<think>Perhaps \boxed{12}.</think>So $\boxed{34}$.", "34"),
    ("She has 9 * 2 = 18.\n#### 18", "She has <<9*2=18>>18.\n#### 18"),
    ("**Final Answer:** $1,800.00", "1800"),
    ("**Answer**: **18**.<|im_end|>", "18"),
    ("### Final Answer\n\n\\[\n18\n\\]\n\nIt took 3 steps.", "18"),
    ("answer:\r\n18\r\n\r\nThat is 9 times 2.", "18"),
    ("<answer> 18 </answer>", "18"),
    ("The final answer is 18. I hope that all 3 steps are clear.", "18"),
    ("Answer: 17\nNo, I slipped.\nAnswer: 18", "18"),
    (r"So \boxed{17}. Wait, I dropped one, so it is \boxed{18}.", "18"),
    (r"So \boxed{17}. Wait, the answer is 18.", "18"),
    ("\\boxed{18}\nThe answer is correct, as 9 divides it.", "18"),
    ("\\[ \\boxed{18} \\]\n\n**Final Answer**\n\\[ \\boxed{18} \\]", "18"),
    (r"She makes \boxed{18} dollars in 2 days.", "18"),
    ("x " * 100_000 + "\nAnswer: 18", "18"),
    ("18", "18"),
    ("She sells 16 - 7 = <<16-7=9>>9 eggs\nA: 18", "18"),
    ("She sells 9 eggs.\n**A:** $1,800\n", "1800"),
    ("The answer is 18 because 18 / 2 = 9.", "18"),
    ("Answer: 18\nThen 18 / 2 = 9, so the answer is right.", "18"),
    (r"So \boxed{17}. Wait, the answer is 18. Now the answer is correct.", "18"),
    (r"So \boxed{17}. Wait, the answer is eighteen.", "18"),
    (r"So \boxed{17}. Let me check the answer: 9 + 9 = 18.", "18"),
    (r"So \boxed{east}. Wait, the answer is west.", "west"),
    (r"So \boxed{east}, and our answer is correct.", "east"),
    ('{"answer": "C"}', "C"),
    ('```json\n{\n  "steps": "It is not 17.",\n  "final_answer": 18,\n  "confidence": 0.9\n}\n```', "18"),
    ('{"answer": "18", "why": "At first the answer is 17. But 9 + 9."}', "18"),
    ('{"work": {"result": 9}, "answer": [18], "result": 3}', "18"),
    ("{'Answer': '18 eggs'}", "18"),
    (r'{"answer": "\\frac{1}{2}"}', "0.5"),
    (r'{"answer": "\frac{1}{2}"}', "0.5"),
    (r'{"answer": "\u221218"}', "-18"),
    ('{"answer": 17}\nNo, I slipped.\n{"answer": 18}', "18"),
    ("I cannot factor it, but the answer is 18.", "18"),
]
AROUND_A_BOX = [
    (r"It is \boxed{31}. Indeed 3 * 31 = 93, so our answer is correct.", "31"),
    (r"It is \boxed{31}. Note that the answer is prime.", "31"),
    (r"It is \boxed{31}. The answer is (as expected) odd.", "31"),
    (r"It is \boxed{31}. Let us check the answer: 93 / 31 = 3.", "31"),
    (r"It is \boxed{31}. Perhaps we should verify: 93 / 31 = 3.", "31"),
    (r"It is \boxed{31}. The answer is $31$, which is 2 more than 29.", "31"),
    (r"It is \boxed{31}. Whether odd or even, n needs 2 steps.", "31"),
    ("\\boxed{31}\n**Final answer:** see above", "31"),
    (r"\boxed{31}. The answer is 31 apples because 93 / 31 = 3.", "31"),
    (r"\boxed{\pi}. So our answer is exact.", r"\pi"),
    (r"three fifths of $500,$ or $\boxed{300}$", "300"),
    (r"\boxed{300}. Or, 500 / 5 = 100, and 100 * 3 = 300.", "300"),
    (r"\boxed{300}. Alternatively, 2 equations give the same result.", "300"),
    (r"three fifths of $500$, or $\boxed{300}$", "300"),
    (r"That is 60\% of 500, or \boxed{300}.", "300"),
    (r"We get $3 \cdot 100$, or $\boxed{300}$.", "300"),
    (r"It is the sum of 100 and 200, or \boxed{300}.", "300"),
    (r"\boxed{300}. Alternatively, 500 / 5 = 100, and 100 * 3 = 300.", "300"),
    (r"\boxed{300}. Alternatively, taking 200 away from 500 leaves 300 again.", "300"),
    ("\\boxed{300}\n\nAlternatively, a fifth is 100.\nSo 3 fifths are $300.00.", "300"),
    ("\\boxed{300}. Alternatively, 0.6 * 500 = 300.\nThat took 2 steps.", "300"),
    (r"\boxed{300}. Alternatively, 0.6 * 500 = \boxed{300}.", "300"),
]
FREE_FORM = [
    ("Then $$x = 9.$$ So she makes 18 dollars.", "18"),
    ("A: She has 16 eggs. So she makes $18.", "18"),
    ("She makes 9 * 2 = $<<9*2=18>>18 a day.", "18"),
    ("So there are 18 ways. <|im_start|>user", "18"),
    ("She sells 9 eggs.\nTherefore, Janet makes $18 every day at the farmers' market.", "18"),
    ("So after 3 weeks he has 45 dollars.", "45"),
    ("The cost of 3 shirts is \\( \\$45 \\).", "45"),
    ("The 3 friends share **45 apples** among 5 bags.", "45"),
    ("She earns 9 eggs * $2 = $18 per day.", "18"),
    ("The number of red or blue balls is 18.", "18"),
    ("He rests.\nSo he spends 5*7=35 hours per week", "35"),
    ("He needs at least 5 buses.", "5"),
    ("Mr. Lee pays $70,000. Let me know if you need more help!", "70000"),
    ("Answer: Let us work it out.\nShe has 16 eggs.\nSo she makes $18.", "18"),
    ("**Answer:**\nFirst she has 16 eggs.\nSo she makes $18.", "18"),
    ("Answer: 45 dollars after 3 weeks", "45"),
    ("Answer: 18 (that is, after 2 days)", "18"),
    ("Answer: It is a 12-hour shift.", "12"),
    ("So she has 5 apples.", "5"),
    ("5 apples", "5"),
    ("It is 5.", "5"),
    ("I get 5.", "5"),
    ("The solution to the problem is 5.", "5"),
    ("Answer: Step 5", "5"),
    ("She won 5.", "5"),
    ("So I paid 5 dollars.", "5"),
    ("So 5 students did not pass.", "5"),
    ("The number who don't swim is 5.", "5"),
    ("The result of problem 3 is 5.", "5"),
    ("I cannot factor it. So x = 5.", "5"),
    ("So she has 5 apples. Sorry for the confusion.", "5"),
    ("The train leaves at 2:30 p.m.", "2:30 PM"),
    ("So after 3 weeks it is 45 cm tall.", "45 centimeters"),
]
REFUSALS = [
    "I cannot solve problem 5.",
    "I can\u2019t help with these 5 equations.",
    "Sorry, I don't know how to do number 5.",
    "I'm unable to solve x + y = 5.",
    "Unable to answer 5.",
    "We could not determine the 5 values.",
    "Problem 5 is too hard.",
    "Problem 5.",
    "Question #5 is interesting.",
    "See step 5.",
    "I give up after 5 tries.",
    "I need 5 more minutes.",
    "There is not enough information about the 5 boxes.",
    "Please provide the 5 numbers.",
    "Let me think about the 5 cases.",
    "The problem mentions 5 apples.",
    "I cannot solve this. There are 5 unknowns.",
    "There are 5 unknowns. I cannot solve this.",
    "She does not have 5 apples.",
    "I cannot say whether the answer is 5.",
    "Answer: I cannot solve problem 5.",
    r"\boxed{\text{I refuse to do problem 5}}",
    '{"answer": "I cannot solve problem 5."}',
    '{"why": "It has 5 parts.", "answer": null}',
    '{"error": "no solution", "problem": 5}',
    "Let x = 5.",
    "Figure 5 is missing.",
    "The answer cannot be 5.",
    "5 is not the answer.",
    "Answer: unknown for problem 5",
    "The problem is ill-posed for n = 5.",
    "No puedo resolver el problema 5.",
]
EQUIVALENT = [
    ("25", "025"),
    ("27", "27.0"),
    ("1000", "1,000"),
    ("1{,}000", "1000"),
    (r"10\,000", "10000"),
    ("\u22123", "-3"),
    (r"-\$3", "-3"),
    ("negative 3", "-3"),
    ("0.5", r"\frac{1}{2}"),
    (r"\dfrac{2}{4}", "0.5"),
    ("1/2 or 0.5", "0.5"),
    ("2 1/2", "2.5"),
    ("2\u00bd", "2.5"),
    ("0.333333", "1/3"),
    (r"\frac{1}{3} \approx 0.33", "1/3"),
    (r"2\sqrt{2}", r"\sqrt{8}"),
    ("2\u221a2", r"\sqrt8"),
    ("2*sqrt(2)", r"\sqrt{8}"),
    ("2 pi", r"2\pi"),
    ("2^{10}", "1024"),
    ("2\u00b9\u2070", "1024"),
    ("2.5 million", "2500000"),
    ("x = 5", "5"),
    ("5", "x=5"),
    ("(x+1)^2", "x^2+2x+1"),
    ("y = 1 + 2x", "y=2x+1"),
    ("b a", "ab"),
    ("xy + x^2", "x^2 + xy"),
    ("Twelve", "12"),
    ("infinity", r"\infty"),
    (r"\color{red}{18}", "18"),
    ("\uff11\uff12", "12"),
    (r"\frac{6\pi}{2}", r"3\pi \text{ square units}"),
    (r"18 \text{ cm}^2", "18"),
    ("18 m", "18"),
    ("18km/h", "18"),
    ("18", r"18\text{ inches}"),
    (r"90^\circ", "90"),
    (r"12.5\%", "12.5"),
    ("25 percent", "0.25"),
    ("0.25", r"25\%"),
    ("3, 2", "2, 3"),
    ("2 and 3", "2, 3"),
    ("x = 2 or x = 3", "2, 3"),
    (r"\left( 1, \frac{4}{2} \right]", "(1,2]"),
    (r"\begin{pmatrix} 1 \\ 4/2 \end{pmatrix}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
    (r"\text{east}", "East"),
    (r"\textbf{(B)}", "B"),
    (r"3.2 \times 10^{-9}", "3.2e-9"),
    (r"6.02 \cdot 10^{23}", "6.02E+23"),
    ("0.00000000333333", r"\frac{1}{3 \cdot 10^8}"),
    (r"9.53674 \times 10^{-7}", "2^{-20}"),
    ("0.083333", "1/12"),
    ("4^{-300}", "2^{-600}"),
    (r"\sqrt{3 + 2\sqrt{2}}", r"1 + \sqrt{2}"),
    ("(0.333333, 0.0)", "(1/3, 0)"),
    (r"\begin{pmatrix} 0.333333 \\ x \end{pmatrix}", r"\begin{pmatrix} 1/3 \\ x \end{pmatrix}"),
    (r"25\%, 30\%", "25, 30"),
    ("61_{8}", "61_8"),
    ("61\u2088", "61_8"),
    ("61 (base 8)", "61_8"),
    ("49_{10}", "49"),
    (r"9^{\text{th}}", "9"),
    (r"21^\mathrm{st}", "21st"),
    ("12", r"12^{\mathrm{th}}\text{ grade}"),
    (r"3\textsuperscript{rd}", "3"),
    ("ninth", "9"),
    ("02:30", "2:30"),
    (r"2\!:\!30 \text{ p.m.}", "2:30 PM"),
    ("14:30", "2:30 pm"),
    ("12:15 am", "0:15"),
    ("2:30", r"\text{2:30 p.m.}"),
    ("2 pm", "2:00 pm"),
    ("2 pm", "2"),
    ("3:10", r"\frac{3}{10}"),
    ("4:6", "2:3"),
    ("5 centimetres", r"5\,\mathrm{cm}"),
    (r"5 \text{ cm}^2", "5 square centimeters"),
    ("60 miles per hour", "60 mph"),
    (r"\$18 \text{ per day}", "18 dollars"),
    (r"20^\circ", r"20^\circ C"),
    (r"\frac{1}{2} \text{ ft}", "0.5 feet"),
    ("5 ml", "5 mL"),
    ("5 people", "5 students"),
    ("2 m g x", "2 g x m"),
    (r"0.25\%", "0.0025"),
    (r"0.25\%", r"0.25\%"),
    ("2x_1", r"x_1 \cdot 2"),
    ("22333444", r"22,\! 333,\! 444"),
    ("22333444", r"22,\,333,\,444"),
    (r"22,\! 333,\! 444", "22333444"),
    (r"22\;333~444", "22333444"),
    (r"22\thinspace 333\hspace{1pt}444", "22333444"),
    (r"200,\,100", "100, 200"),
    (r"(1,\,200)", "(1, 200)"),
    (r"80\textnormal{ miles}", "80"),
    (r"80\enspace\textsf{miles}", "80"),
    (r"80\,{\rm km}", "80"),
    (r"80\hbox{ cm$^{2}$}", "80"),
    (r"80\textdegree", "80"),
    ("80", r"80\:\mathit{miles}"),
    (r"\textbf{\emph{80} miles}", "80"),
    (r"\displaystyle\boldsymbol{\frac{1}{2}}", "0.5"),
]
DIFFERENT = [
    ("19", "18"),
    ("-18", "18"),
    ("180", "18"),
    ("1.8", "18"),
    ("1,8", "18"),
    ("18.0000001", "18"),
    ("0.33", "1/3"),
    ("2^{-99}", "2^{-100}"),
    ("12345678901234567891", "12345678901234567890"),
    ("18x", "18"),
    ("2h", "2"),
    ("2ab", "2"),
    ("x^2 + yz", "x^2 + xy"),
    (r"\frac{y + ab}{2}", r"\frac{x + ab}{2}"),
    (r"18\pi", "18"),
    ("18 million", "18"),
    ("18 squared", "18"),
    ("18 and a half", "18"),
    ("the square root of 18", "18"),
    ("x > 18", "18"),
    ("x >= 18", "18"),
    (r"2500\%", r"25\%"),
    ("(2, 1)", "(1, 2)"),
    ("[1, 2]", "(1, 2]"),
    ("2", "2, 3"),
    ("seat", "east"),
    (r"7 \times 10^{-20}", "3.2e-9"),
    ("0.0000001", r"3 \times 10^{-9}"),
    ("0.0000001", r"\frac{1}{3000000}"),
    ("0.0", "2^{-30}"),
    ("2^{-30}", "0.0"),
    ("0.000333", "1/3000"),
    (r"1.0000001 \times 10^{-9}", "1e-9"),
    ("e^{-500}", "e^{-600}"),
    ("2^{-400} x", "2^{-500} x"),
    ("4^{1012}", "2^{2024} - 1"),
    ("1048576.3", "2^{20}"),
    ("(1, 0.0000001)", "(1, 0.0000002)"),
    ("x = 0.0000001", "x = 0.0000002"),
    (r"\begin{pmatrix} 1 \\ 0.0000001 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 0 \end{pmatrix}"),
    ("100200", "100, 200"),
    (r"2 \sin (A)", "A"),
    ("A (x + 1)", "x + 1"),
    ("(a) (b + 1)", "b + 1"),
    (r"A \sqrt{2}", r"\sqrt{2}"),
    ("444", r"22,\! 333,\! 444"),
    (r"80\textnormal{ million}", "80"),
    (r"80\textsf{ or }81", "80"),
    ("61_9", "61_8"),
    ("101_{12}", "101_{2}"),
    ("(101)_3", "101_2"),
    ("0.12_5", "0.12_3"),
    ("2A1_{16}", "1A2_{16}"),
    ("2a1_{16}", "1a2_{16}"),
    ("61_9, 5_9", "61_8, 5_8"),
    ("61\u2089", "619"),
    (r"61_{\text{nine}}", "61_8"),
    ("61", "61_8"),
    ("61_8", "61"),
    ("61, 5", "61_8, 5_8"),
    ("0.25", r"0.25\%"),
    (r"0.25\%", "0.25"),
    (r"\frac{1}{4}", r"0.25\%"),
    (r"\frac{1}{4}\%", "0.25"),
    ("0.25, 0.5", r"0.25\%, 0.5\%"),
    ("2:30", "1:15"),
    ("2:30", r"\frac{1}{15}"),
    ("2:30 am", "2:30 p.m."),
    ("2 am", "2 pm"),
    ("14:30", "2:30"),
    ("2:30, 4:20", "1:15, 2:10"),
    ("2:20:40", "1:10:20"),
    (r"9^{\text{th}}", "8"),
    ("5 cm", "5 m"),
    (r"5\text{ kg}", "5 grams"),
    ("5 hours", "5 minutes"),
    (r"5 \text{ cm}^2", r"5 \text{ cm}^3"),
    ("5 square feet", "5 feet"),
    ("5 km/h", "5 m/s"),
    ("5 miles per hour", "5 miles"),
    (r"\$5", "5 cents"),
    ("\u20ac5", r"\$5"),
    ("5 dollars per day", "5 dollars per week"),
    ("5\u00b0F", r"5^\circ\text{C}"),
    (r"5^\circ", "5 radians"),
    ("5 mW", "5 MW"),
    (r"\frac{1}{2}\text{ in}", "0.5 ft"),
    (r"2\pi \text{ cm}", r"2\pi \text{ m}"),
    ("5 square units", "5 cubic units"),
    ("", "18"),
    ("", ""),
]
HEDGED_OR_ABSENT = [
    "Answer: 17 or 18",
    "Answer: 18 or seventeen",
    "Answer: 18 or more",
    "Answer: 17, 18",
    "Answer: 17 and 18",
    "Answer: 17 18",
    "Answer: 18 (or 17)",
    "Answer: 18, maybe 17",
    "Answer: 18. Or 17.",
    "Answer: 18\nor 17",
    "Answer: x = 17, x = 18",
    "Answer: between 17 and 18",
    "Answer: 17 to 18",
    "Answer: maybe 18",
    "Answer: not 18",
    "Answer: at least 18",
    "Answer: more than 18",
    r"Answer: 18 \pm 1",
    r"\boxed{18 \text{ or } 17}",
    r"\boxed{17} or \boxed{18}",
    r"$\boxed{17}$, $\boxed{18}$",
    "\\boxed{17}\n\\boxed{18}",
    r"It is \boxed{18} or possibly 17.",
    r"It is 17 or \boxed{18}.",
    r"It is not \boxed{18}.",
    r"\boxed{17}. On second thought \boxed{18",
    "<think>Answer: 18</think>I give up.",
    "<think>So far there are 18.",
    "<think>It is 9 + 9.\nAnswer: 18",
    "<think>Maybe the answer is 18. But no, I miscounted",
    r"<thinking>So \boxed{18}",
    r"[THINK]So \boxed{18}",
    r"<think>That gives \boxed{18}. Let me start over:",
    r"<think>Hm.</think>So \boxed{18}.<think>Or is it",
    "She has 17 apples. She then has 18 and so the next",
    "She gets 17 apples, 18 pears.",
    "Is it 18?",
    "A: 17 or 18",
    "A: 17\nB: 18",
    "Answer: 18, which could be 17",
    r"It is 17, or \boxed{18}.",
    r"She has a total of 17, or \boxed{18}.",
    r"Half of 34, or maybe \boxed{18}.",
    r"\boxed{18}, or if the tax counts, 17.",
    r"\boxed{18}. It is that or 17.",
    r"\boxed{18}. But maybe 17.",
    r"\boxed{18}. Alternatively, 17.",
    r"\boxed{18}. Alternatively, more than 18.",
    r"\boxed{18}. Alternatively, 17, since 18 is too many.",
    r"\boxed{18}. Alternatively, 18 - 1 = 17.",
    r"\boxed{18}. Alternatively, 17 instead of 18.",
    r"\boxed{18}. Alternatively, it could be 17, and then 18.",
    r"\boxed{17}. Alternatively, \boxed{18}.",
    r"\boxed{18}. No, that answer is wrong.",
    r"\boxed{18}. Wait, the answer is undefined.",
    "15 16 17 18",
    '{"answer": "17 or 18"}',
    '{"answer": [17, 18]}',
    '{"answer": 17, "answer": 18}',
    '[{"answer": 17}, {"answer": 18}]',
    '{"answer": 17} or {"answer": 18}',
    '{"answer": 17} or 18',
]


def short(value):
    return ascii(value[-40:])


@pytest.mark.parametrize(("response", "label"), CONVENTIONS + AROUND_A_BOX + FREE_FORM, ids=short)
def test_the_final_answer_is_found(response, label):
    assert math_reward(response, label) == 1.0
    for other_number in {"2", "3", "9", "12", "16", "17"} - {label}:
        assert math_reward(response, other_number) == 0.0


@pytest.mark.parametrize("form", ["Answer: {}", r"So $\boxed{{{}}}$."])
@pytest.mark.parametrize(("value", "label"), EQUIVALENT, ids=short)
def test_equivalent_forms_are_right(form, value, label):
    assert math_reward(form.format(value), label) == 1.0


@pytest.mark.parametrize("form", ["Answer: {}", r"So $\boxed{{{}}}$."])
@pytest.mark.parametrize(("value", "label"), DIFFERENT, ids=short)
def test_other_values_are_wrong(form, value, label):
    assert math_reward(form.format(value), label) == 0.0


@pytest.mark.parametrize("response", HEDGED_OR_ABSENT, ids=short)
def test_a_hedge_earns_nothing_for_either_guess(response):
    assert (math_reward(response, "17"), math_reward(response, "18")) == (0.0, 0.0)


@pytest.mark.parametrize("response", REFUSALS, ids=short)
def test_a_number_that_is_only_mentioned_earns_nothing(response):
    assert math_reward(response, "5") == 0.0


@pytest.mark.parametrize("form", ["Answer: {}", "The answer is {}.", r"So $\boxed{{{}}}$."])
@pytest.mark.parametrize(
    "choice",
    [
        r"\textbf{(C) } 12",
        r"\textbf{(C)}\ 12",
        r"\mathrm{(C)\ }12",
        r"\text{(C) 12 apples}",
        r"(\mathbf{C})~\frac{24}{2}",
        r"{\bf (C)} 12",
        r"\textbf{C}\ 12",
        r"\left(C\right) 12",
        "(C)12",
        "(c) 12",
        "**C) 12**",
        "C. 12",
        "C: 12",
        "12 (C)",
    ],
)
def test_a_choice_answers_with_its_letter_and_with_its_value(form, choice):
    for label in ["C", r"\text{(C)}", "12", r"\textbf{(C) }12"]:
        assert math_reward(form.format(choice), label) == 1.0, label
    for label in ["B", "13", "(B) 12", "(C) 13"]:
        assert math_reward(form.format(choice), label) == 0.0, label


def test_a_label_with_a_letter_and_a_value_accepts_either():
    rewards = [math_reward(rf"\boxed{{{given}}}", r"\textbf{(C) } 12") for given in ["C", "12", "B", "13"]]
    assert rewards == [1.0, 1.0, 0.0, 0.0]


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{(C) 12 \text{ or } (D) 13}",
        r"\boxed{(C) 12, (D) 13}",
        r"\boxed{(C) (D)}",
        r"\boxed{(c) 12 (d) 13}",
        r"\boxed{(C) 12} or (D)",
        r"(D) or \boxed{(C) 12}",
        r"\boxed{(C) 12}, \boxed{(D) 13}",
        "Answer: (C) 12 or 13",
        "Answer: (C) 12?",
        "Answer:\n(C) 12\n(D) 13",
        "The options are\nC. 12\nD. 13",
        "Answer: (C) is wrong",
        r"\boxed{(C) + 12}",
    ],
)
def test_an_unclear_choice_earns_nothing(response):
    assert [math_reward(response, label) for label in ["C", "D", "12", "13"]] == [0.0] * 4


@pytest.mark.parametrize(
    ("label", "value"),
    [
        (r"First \boxed{7}, and so $\boxed{\frac{1}{2}}$ of the 9 remain.", "0.5"),
        ("She has 3 + 4 = <<3+4=7>>7 bags.\n#### 1,800", "1800"),
        (r"The roots are $\boxed{1}$ and $\boxed{-2}$.", "-2, 1"),
        (0, "0"),
        (18.0, "18"),
        (1e-07, "0.0000001"),
        (1e22, "10^{22}"),
        (Decimal("1.8E+3"), "1800"),
        (" 025\n", "25"),
        (["one half", "1/2"], "0.5"),
        ((None, 18), "18"),
        ('["41,250"]', "41250"),
        (r'["5 feet", "\\boxed{60}"]', "60"),
        ('["a", "b"]', '["a", "b"]'),
        ("[1, 7]", "[1, 7]"),
    ],
    ids=str,
)
def test_a_label_is_read_as_its_data_set_wrote_it(label, value):
    assert math_reward(rf"\boxed{{{value}}}", label) == 1.0
    for wrong in ["7", "9", "41", "250"]:
        assert math_reward(rf"\boxed{{{wrong}}}", label) == 0.0


@pytest.mark.parametrize("label", [None, "", " ", [], [None], [""], r"\boxed{}", "####"], ids=repr)
def test_nothing_answers_a_missing_label(label):
    for response in ["", "Answer: None", "Answer: 0", r"\boxed{}", r"\boxed{\,}", "Answer: []"]:
        assert math_reward(response, label) == 0.0


@pytest.mark.parametrize(
    ("label", "result"),
    [("So it is 7. #### 7", "7"), ("007", "7"), (r"So \boxed{1,800.50}.", "1800.5"), (" 5 cm\n", "5 cm"), ("", "")],
)
def test_final_answer_gives_a_labels_result_in_one_spelling(label, result):
    assert final_answer(label) == result


def test_several_boxes_answer_a_question_with_several_roots():
    assert math_reward(r"$x = \boxed{3}$ and $x = \boxed{-2}$", "-2, 3") == 1.0


@pytest.mark.parametrize(
    "unit",
    ["\\boxed{", "\\boxed{1}", "\\boxed{1} or ", "{", "\\[", "$$", " ", "\n", "1", "1 ", "*", "Answer:"],
)
def test_degenerate_repetition_is_graded_promptly(unit):
    started = time.process_time()
    assert math_reward(unit * 100_000, "18") == 0.0
    assert time.process_time() - started < 2


@pytest.mark.parametrize("unit", ["a <think>", "</think>", '"answer":"', '{"answer":[', "I do ", "1 m ", "step 1. "])
def test_repeated_tags_fields_and_phrases_are_graded_promptly(unit):
    started = time.process_time()
    assert math_reward(unit * 100_000 + "5.", "18 cm") == 0.0
    assert time.process_time() - started < 2


@quick
@given(st.integers(-(10**30), 10**30), st.integers(-2, 2), st.sampled_from(["{}", "{:,}", "{}.00", "${:,}"]))
def test_an_integer_matches_itself_alone(number, error, spelling):
    assert math_reward(f"Answer: {spelling.format(number + error)}", str(number)) == (error == 0)


@quick
@given(st.integers(-99, 99), st.integers(1, 99), st.integers(1, 9), st.integers(0, 1))
def test_unreduced_fractions_match_exactly(top, bottom, factor, error):
    response = rf"\boxed{{\frac{{{top * factor + error}}}{{{bottom * factor}}}}}"
    assert math_reward(response, str(Fraction(top, bottom))) == (error == 0)


@quick
@given(st.text(), st.sampled_from(["{}", "Answer: {}", r"\boxed{{{}}}"]))
def test_arbitrary_text_is_wrong_and_raises_nothing(text, form):
    assert math_reward(form.format(text), "8675309") == 0.0
