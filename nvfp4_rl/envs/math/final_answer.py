"""Finds the place where a response commits to its answer."""

import re
from typing import NamedTuple

from nvfp4_rl.envs.math.conclusions import REFUSAL, stated_result, without_named_parts
from nvfp4_rl.envs.math.json_answers import with_marked_fields
from nvfp4_rl.envs.math.real_sets import has_inequality
from nvfp4_rl.envs.math.stated_value import NUMBER_WORDS, last_value, respell
from nvfp4_rl.envs.thoughts import after_thought

# Bounds the time that the patterns below can take.
TAIL_CHARACTERS = 8000
MAX_MARKS = 10

_BOX_OPENING = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]")
_DISPLAY_MATH = re.compile(r"\\\[.{0,500}?\\\]|\$\$.{0,500}?\$\$", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b\w\.\w\.)(?<!\bM[rs]\.)(?<!\bMrs\.)\${0,2} (?=[A-Z])|\n")
_ALTERNATIVE_BELOW = re.compile(r"\.?[ \n]+(?=(?:or|alternatively)\b)", re.IGNORECASE)
_CHOICE_ABOVE_ANOTHER = re.compile(r"^([-*( ]*[A-J][.:)].*)\n(?=[-*( ]*[A-J][.:)])", re.MULTILINE)
_ANSWER_MARK = re.compile(
    r"""
    \bans(?:wer)? [*}]{0,3} \ ? [:\uff1a] \}?
    | ^[#*\ ]{0,8} (?:final\ )? answer [*\ ]{0,3} $
    | \banswer\ is\b :? (?= [*\ \n]{0,4} (?: [-$({\\\d] | (?-i:[A-J])[.:)] | [^\ \n]{1,40} \Z ) )
    | ^\#\#\#\# (?= \ ? [-$]{0,2} [\d,./]+ \ ? $ )
    | ^\** (?-i:A) \** : (?= (?: (?![.!?]\ ) . )+ \Z )
    | <answer>
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_MARKUP = re.compile(r"<\|im_start\|>(?:user|assistant)|<\|\w+\|>|</s>|</answer>|```\w*|<<[-+*/().\d]+=[-.\d]+>>")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")
# Closing punctuation, or a number and a few words that start no new clause.
_FINISHED = re.compile(r"(?:[.!*$%})\]]|\d[a-z/]*(?: (?!(?:and|but|so|then|which|we)\b)[a-zA-Z/]+){0,5})\Z")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s,;$]|\\[][(),;]|\\q?quad|\\text\{|\}|and|\w ?=)*")
_OPTION = re.compile(r"\d|^\W*[A-E]\b")
_OR_BEFORE = re.compile(r"([^ ]*\d[^ ]*|\([A-E]\)) or (?:maybe |perhaps )?[$\\(\[ ]*\Z")
_DOUBT_BEFORE = re.compile(r"\b(?:not|maybe|perhaps)[$\\(\[ ]*\Z|n't[$\\(\[ ]*\Z", re.IGNORECASE)
_OR_AFTER = re.compile(
    r"""
    (?: [^\d\n.]{0,30}? \bor
      | [^\d\n]{0,30}? \b (?: or (?=\W*\d) | alternatively | maybe | perhaps | possibly )
    ) \b (?! [^\d\n.]* \b(?:check|verify|confirm)\b ) (.*)
    """,
    re.IGNORECASE | re.VERBOSE,
)
# In "three fifths of 500, or 300" the 500 is an operand, not a rival answer.
_OPERAND_BEFORE = re.compile(
    r"""
    (?: \b (?: times | plus | minus | by | from | over | than | twice | double | triple )
      | (?: half | thirds? | quarters? | ths? | percent | root | square | cube | out | [\d%}$)] ) \ (?:of|and)
      | [\d})] \ ? (?: [-+*/x\u00d7\u00f7] | \\times | \\cdot | \\div )
    ) \ [^ ]+ , \$? \ or \ [$\\(\[ ]* \Z
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SECOND_THOUGHTS = re.compile(
    r"\b(?:or|but|maybe|perhaps|possibly|unless|otherwise|wrong|incorrect|(?:could|might) (?:also )?be)\b|\?",
    re.IGNORECASE,
)
_CLAUSE_START = re.compile(r"[,;:.!?\n]|\b(?:but|so)\b")
_CHECK_BEFORE = re.compile(r"\b(?:check|verif|confirm|test)\w* (?:\w+ )?\Z", re.IGNORECASE)
_REASON = re.compile(r"(?<=[\d$})*]),? (?:since|as|which)\b|,? because\b")
_SAME_RESULT = re.compile(r"\bthe same (?:result|answer|value)\b")
_ONLY_WORDS = re.compile(r"[(* ]*(?:[a-zA-Z]{2,}\b[ ,.!)*]*)+")
_APPROVAL = re.compile(r"\W*(?:correct|right|valid|verified|confirmed|consistent|reasonable)\W*", re.IGNORECASE)
# Words that replace or withdraw a number, where others only describe it.
_WORD_ANSWER = re.compile(
    rf"""\b(?: {"|".join(NUMBER_WORDS)} | \w+[rfxnh]ty | hundred | thousand | million | half | infinit[ey] | pi
    | none | nothing | yes | no | not | true | false | undefined | unknown | unclear | impossible | invalid
    | different | else | off )\b""",
    re.IGNORECASE | re.VERBOSE,
)


class Box(NamedTuple):
    start: int
    end: int
    content: str


def find_boxes(text: str) -> list[Box]:
    r"""Return the outermost `\boxed{...}` groups. One that is never closed comes last, with no content."""
    boxes: list[Box] = []
    while opening := _BOX_OPENING.search(text, boxes[-1].end if boxes else 0):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                boxes.append(Box(opening.start(), brace.end(), text[opening.end() : brace.start()].strip()))
                break
        else:
            boxes.append(Box(opening.start(), len(text), ""))
    return boxes


def committed_answer(response: str) -> str:
    """Return the last box or marked answer, or else the closing sentence, or else nothing.

    Alternatives that are offered beside the answer come with it, joined by "or". A thought commits to nothing.
    """
    text = _tidy(with_marked_fields(after_thought(response)[-TAIL_CHARACTERS:]))
    boxes = find_boxes(text)
    answer = boxed = boxed_answer(text, boxes) if boxes else ""
    for mark in list(_ANSWER_MARK.finditer(text, boxes[-1].end if boxes else 0))[-MAX_MARKS:]:
        clause = _CLAUSE_START.split(text[: mark.start()][-80:])[-1]
        marked = "" if REFUSAL.search(clause) else _marked_answer(text[mark.end() :])
        is_check = _CHECK_BEFORE.search(text[: mark.start()][-40:]) and _is_operand(answer, marked)
        if not (answer and (is_check or _is_remark(marked, answer))):
            answer = marked or boxed
    return answer if answer or boxes else _closing_sentence(text)


def _tidy(text: str) -> str:
    """Leave single spaces, no blank lines, and each formula or list of alternatives on one line."""
    lines = (" ".join(line.split()) for line in _MARKUP.sub("", text).splitlines())
    text = _DISPLAY_MATH.sub(lambda math: math[0].replace("\n", " "), "\n".join(filter(None, lines)))
    return _ALTERNATIVE_BELOW.sub(" ", _CHOICE_ABOVE_ANOTHER.sub(r"\1 ", text))


def _marked_answer(after_mark: str) -> str:
    """Return what follows a mark such as "Answer:", or nothing if the mark only heads the working."""
    answer, *later = _SENTENCE_END.split(after_mark.lstrip("* \n"))
    value = _REASON.split(answer)[0]
    if _has_digit(value) and len(_WORD.findall(value)) <= 1 and not _SECOND_THOUGHTS.search(answer):
        answer = value
    if len(_WORD.findall(answer)) > 1:  # "Step 5" alone may be the answer.
        answer = without_named_parts(answer)
    is_below_mark = after_mark.lstrip("* ").startswith("\n")
    is_preamble = len(_WORD.findall(answer)) > 1 and (is_below_mark or not _has_digit(answer))
    return "" if is_preamble and any(map(_has_digit, later)) else answer


def _is_remark(marked: str, answer: str) -> bool:
    """Whether a later "the answer is ..." only comments on `answer`, as "correct" and "prime" do on 31."""
    words = respell(marked)
    if _APPROVAL.fullmatch(words):
        return True
    if not _ONLY_WORDS.fullmatch(words) or _WORD_ANSWER.search(words) or _SECOND_THOUGHTS.search(words):
        return False
    return _has_digit(answer) or not _WORD.search(answer)


def _is_operand(answer: str, equation: str) -> bool:
    """Whether `answer` is put into the left side, as 31 is in "3 * 31 = 93"."""
    return bool(re.search(rf"(?<![\d.]){re.escape(answer)}(?![\d.]).*=", equation))


def boxed_answer(text: str, boxes: list[Box]) -> str:
    """Return the last box with the boxes and alternatives that stand beside it."""
    *earlier, box = boxes
    answer = box.content
    if (alternative := _OR_AFTER.match(text, box.end)) and _OPTION.search(alternative[1]):
        answer += f" or {_alternative_result(alternative, box)}"
    while earlier:
        between = text[earlier[-1].end : box.start]
        if _OR_AFTER.match(between) and not _SENTENCE_END.search(between.strip()):
            joint = " or "
        elif _BETWEEN_LISTED_BOXES.fullmatch(between):
            joint = " and " if "and" in between and has_inequality(box.content) else ", "
        else:
            break
        if earlier[-1].content != box.content:
            answer = earlier[-1].content + joint + answer
        box = earlier.pop()
    before = text[: box.start][-80:]
    if (alternative := _OR_BEFORE.search(before)) and not _OPERAND_BEFORE.search(before):
        return f"{alternative[1]} or {answer}"
    return "" if _DOUBT_BEFORE.search(before) else answer


def _alternative_result(alternative: re.Match[str], box: Box) -> str:
    """Return what is offered after a box. A second method counts for the value that it arrives at."""
    line, below = alternative[1], alternative.string[alternative.end() :]
    opening = alternative[0].removesuffix(line)
    is_method = opening.lower().endswith("alternatively") or (opening.endswith("Or") and line.startswith(","))
    if not is_method or _SECOND_THOUGHTS.search(line):
        return line
    result = last_value(respell(line))
    if result == respell(box.content) or (not result and _SAME_RESULT.search(line)):
        return box.content
    return line if _SECOND_THOUGHTS.search(below) else last_value(respell(line + below)) or line


def _closing_sentence(text: str) -> str:
    """Return the conclusion of an unmarked response, unless it was cut off before reaching one."""
    sentences = _SENTENCE_END.split(text)
    if len(sentences) == 1 and len(_WORD.findall(text)) <= 1:
        return stated_result("", text, "") if _has_digit(text) and _WORD.search(text) else text
    if not _FINISHED.search(text):
        return ""
    # The very last sentence may be a sign-off.
    *before, sentence, after = ["", *sentences, ""] if _has_digit(sentences[-1]) else ["", *sentences]
    return stated_result(" ".join(before), sentence, after) if _has_digit(sentence) else ""


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
