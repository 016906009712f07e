"""What chats and problems ask, in a form in which SFT's data can be compared with RL's held-out sets."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from hashlib import blake2b

from nvfp4_rl.data.demonstrations import Demonstration, demonstration_of
from nvfp4_rl.data.leaks import is_one_problem, without_instruction
from nvfp4_rl.envs.problem import Message, Problem, as_messages
from nvfp4_rl.errors import UserError

type Questions = set[str]  # hashes, so that a run can list them

# A chat is read with its system prompt and without it, since either may be what tells problems apart.
_VIEWS = (("user",), ("system", "developer", "user"))


def questions_in(chat: Demonstration) -> Questions:
    """Return those that its taught replies answer: the chat up to each, and the last message before each."""
    alone = (_asked(chat.messages[place - 1 : place]) for place in chat.taught)
    return _asked_before(set(chat.taught), chat.messages).union(*alone)


def held_out_questions(
    sets: Sequence[Sequence[Problem]], training: Sequence[Problem], instructions: Sequence[str]
) -> list[list[Questions]]:
    """Return those of each set's problems. What RL trains on, or many problems share, gives none of them away."""
    found = []
    for problems in sets:
        asked = [_questions_of(problem, instructions) | _as_sft_reads(problem) for problem in problems]
        askers = defaultdict(list)
        for problem, questions in zip(problems, asked, strict=True):
            for question in questions:
                askers[question].append(problem)
        telling = {question for question, alike in askers.items() if is_one_problem(alike, len(problems))}
        found.append([questions & telling for questions in asked])
    unseen = {question for asked in found for questions in asked for question in questions}
    for problem in training:
        unseen -= _questions_of(problem, instructions)
    return [[questions & unseen for questions in asked] for asked in found]


def _questions_of(problem: Problem, instructions: Sequence[str]) -> Questions:
    """A chat may lack what the recipe adds to a row: its instruction, and its template around the cells."""
    messages = as_messages(problem.prompt)
    cells = [cell for cell in problem.row.values() if isinstance(cell, str) and cell != problem.answer]
    shown = [as_messages(cell) for cell in cells if any(cell.strip() in message.content for message in messages)]
    forms = {tuple(form) for form in (messages, without_instruction(messages, instructions), *shown)}
    return set[str]().union(*map(_asked, forms))


def _as_sft_reads(problem: Problem) -> Questions:
    """One file may serve both stages, whatever RL's template makes of it."""
    with suppress(UserError):  # most rows of RL are no chats
        chat = demonstration_of(problem.row)
        return _asked(chat.messages[: chat.taught[-1]])
    return set()


def _asked(messages: Sequence[Message]) -> Questions:
    return _asked_before([len(messages)], messages)


def _asked_before(places: Collection[int], messages: Sequence[Message]) -> Questions:
    questions = set()
    for roles in _VIEWS:
        so_far = blake2b(digest_size=8)
        has_text = False
        for after, message in enumerate(messages, 1):
            if message.role in roles and (words := message.content.split()):
                so_far.update(f"{' '.join(words)}\n".encode(errors="replace"))
                has_text = True
            if has_text and after in places:
                questions.add(so_far.hexdigest())
    return questions
