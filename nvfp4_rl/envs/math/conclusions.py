"""Tells a sentence that states a result from one that only mentions a number, as a refusal does."""

import re

REFUSAL = re.compile(
    r"""
    \b (?: (?: I | we ) (?: \ [a-z]+ ){0,2}? (?: \ cannot | \ not | n['\u2019]t | ['\u2019](?:m|re)\ not )
           (?: \ [a-z]+ ){0,4}?
         | cannot | can['\u2019]t | can\ not | (?:not\ able|no\ way|impossible|not\ possible|fail(?:ed)?)\ to )
       \ (?: be\ )? (?: solve | answer | determine | compute | calculate | help | assist | know | understand | tell
                      | say | confirm | provide | comply | figure | work\ out | sure | certain | think ) (?:e?d)? \b
    | \b I (?: \ [a-z]+ ){0,2}? (?: \ cannot | \ not | n['\u2019]t | ['\u2019]m\ not | \ refuse | \ decline ) \b
    | \b (?: I | we ) (?: ['\u2019]\w+ | \ [a-z]+ ){0,2}? \ (?: unable | stuck | g[ai]ve\ up | skip | pass\ on ) \b
    | (?: ^ | [,.]\ ) (?: unable | cannot | can['\u2019]t | giving\ up | skip (?:ping)? ) \b
    | \b (?: no\ (?:idea|clue|answer) | (?:no\ one|nobody)\ can | try\ again | is\ not\ the\ (?:answer|result)
           | unsolvable | unanswerable | beyond\ (?:me|my) | too\ (?:hard|difficult|complex)
           | (?:not\ enough|insufficient|missing|needs?\ more) \ (?:information|data|context|details?) ) \b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CONCLUDES = re.compile(r"\W*(?:so|thus|hence|therefore|finally|altogether|in total|that means|this means)\b", re.I)
_NAMED_PART = re.compile(
    r"""
    \b (?: (?: problem | question | exercise | task | puzzle | step | part | section | chapter | figure | equation )
           \ ? (?: no\.\ ? | number\ )? \#? \ ? [*$(]* \d++ (?:\.\d+)*+ (?! \w | \ ? [-+/=^] )
         | (?-i:Q) \d+ | \d+ (?:st|nd|rd|th) \ (?: problem | question | exercise | task ) )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_ASIDE = re.compile(
    r"""
    \b (?: ^let | let(?:['\u2019]s|\ me|\ us) | please | sorry | apolog\w+ | unfortunately | thanks?
         | suppose | assum\w+ | as\ an\ AI | I\ (?:need|want) | to\ (?:solve|answer)\ (?:it|this)
         | (?<!\b(?:to|of|in)\ ) (?<!for\ ) (?:the|this|that|your)\ (?:problem|question|task|prompt|request) ) \b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SPEAKER = re.compile(r"\b(?:I|[Mm]e|[Mm]y)\b")
_NEGATION = re.compile(r"(?:\b(?:not|cannot|never|neither|nor)\b|n['\u2019]t\b)[^,;]*$", re.IGNORECASE)
_BEFORE_A_NUMBER = r"(?:[ :*$\\(\[{-]|about|approximately|exactly|only|d?frac|sqrt)*\d"
_EQUATES = re.compile(
    rf"""
    (?: = | (?<!not\ ) (?<!n['\u2019]t\ ) (?<!never\ )
        \b (?: is | are | was | were | be | equals? | get | got | gives? | obtain | counted | total\ of ) \b
    ) {_BEFORE_A_NUMBER}
    """,
    re.VERBOSE,
)
# What a number can be: part of a formula, an amount of something, or the object of a verb.
# In "problema 5" it is a name.
_AMOUNT = re.compile(
    rf"""
    [\\<>^\u221a\u2260-\u2265] | \d [$*}})]* \ ? [a-zA-Z%\u00b0] | [$*(\[{{\u20ac\u00a3:] \ ? -? \d | ^ \W* \d
    | (?: \b (?: have | total | to | of | at | by | for | in | about | only | exactly | approximately ) | [a-z](?:s|ed)
        | \b (?: s?he | they | we | you | it | will ) \ [a-z]+ ) {_BEFORE_A_NUMBER}
    """,
    re.IGNORECASE | re.VERBOSE,
)


def without_named_parts(text: str) -> str:
    """Replace names such as "problem 5", whose number is no value."""
    return _NAMED_PART.sub("it", text)


def stated_result(before: str, sentence: str, after: str) -> str:
    """Return a closing sentence without its named parts, or nothing if it states no result."""
    concludes = _CONCLUDES.match(sentence)
    if REFUSAL.search(sentence) or REFUSAL.search(after) or (REFUSAL.search(before) and not concludes):
        return ""
    sentence = without_named_parts(sentence)
    if _EQUATES.search(sentence):
        return "" if _ASIDE.search(sentence) and not (concludes or "=" in before) else sentence
    # "So 5 did not pass" counts them, and "She does not have 5" denies it.
    is_denied = _NEGATION.search(re.split(r"\d", sentence)[0])
    if is_denied or _ASIDE.search(sentence):
        return ""
    if concludes or "=" in before + sentence:
        return sentence
    is_chat = _SPEAKER.search(sentence)
    is_bare = not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", sentence)
    return sentence if (is_bare or _AMOUNT.search(sentence)) and not is_chat else ""
