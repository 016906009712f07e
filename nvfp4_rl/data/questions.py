"""What chats and problems ask, in a form in which SFT's data can be compared with RL's held-out sets."""

from collections import defaultdict
from collections.abc import Sequence

from nvfp4_rl.data.leaks import is_one_problem, without_instruction
from nvfp4_rl.data.problems import digest
from nvfp4_rl.envs.problem import Message, Problem, as_messages

type Questions = set[str]  # digests, so that a checkpoint can list them


def questions_before(place: int, messages: Sequence[Message]) -> Questions:
    """Return those that the reply at `place` answers: the chat so far, and its last message alone."""
    return _questions(messages[:place]) | _questions(messages[place - 1 : place])


def held_out_questions(
    sets: Sequence[Sequence[Problem]], training: Sequence[Problem], instructions: Sequence[str]
) -> list[list[Questions]]:
    """Return those of each set's problems. What RL trains on, or many problems share, gives none of them away."""
    found = []
    for problems in sets:
        asked = [_questions_of(problem, instructions) for problem in problems]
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
    """A chat may lack what the recipe adds to a row: its instruction, and its template around the longest cell."""
    messages = as_messages(problem.prompt)
    cells = [cell for cell in problem.row.values() if isinstance(cell, str)]
    shown = [cell for cell in cells if any(cell.strip() in message.content for message in messages)]
    forms = [messages, without_instruction(messages, instructions), as_messages(max(shown, key=len, default=""))]
    return set[str]().union(*map(_questions, forms))


def _questions(messages: Sequence[Message]) -> Questions:
    """With the system prompt and without it, since either may be what tells problems apart."""
    views = (
        [" ".join(message.content.split()) for message in messages if message.role in roles]
        for roles in (("user",), ("system", "developer", "user"))
    )
    return {digest(texts)[:16] for texts in views if any(texts)}
