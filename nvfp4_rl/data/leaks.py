"""Finding the training problems that an evaluation would ask again."""

from collections import defaultdict
from collections.abc import Sequence

from nvfp4_rl.data.labels import meaning_of
from nvfp4_rl.data.problems import digest, prompt_key
from nvfp4_rl.envs.problem import Message, Problem, as_messages


def leaked(training: Sequence[Problem], held_out: Sequence[Problem], instructions: Sequence[str]) -> frozenset[int]:
    """Return their places. The recipe's `instructions` make no two prompts different.

    A prompt identifies a problem unless the training problems that share it are most of the set, or lack one answer.
    Then other columns do, and the whole row must match.
    """
    places_by_prompt = defaultdict(list)
    for place, problem in enumerate(training):
        places_by_prompt[_bare_prompt(problem, instructions)].append(place)
    rows_by_prompt = defaultdict(set)
    for problem in held_out:
        rows_by_prompt[_bare_prompt(problem, instructions)].add(digest(problem.row))
    found = []
    for prompt, rows in rows_by_prompt.items():
        places = places_by_prompt.get(prompt, [])
        identifies = is_one_problem([training[place] for place in places], len(training))
        found += [place for place in places if identifies or digest(training[place].row) in rows]
    return frozenset(found)


def is_one_problem(alike: Sequence[Problem], set_size: int) -> bool:
    """Whether the problems of a set that share a prompt are copies of one."""
    if len(alike) == 1:
        return True
    answers = {meaning_of(problem.answer) for problem in alike}
    return len(answers) == 1 and answers != {()} and 2 * len(alike) <= set_size


def without_instruction(messages: Sequence[Message], instructions: Sequence[str]) -> list[Message]:
    bare = []
    for message in messages:
        ending = max(filter(message.content.endswith, instructions), key=len, default="")
        bare.append(Message(message.role, message.content.removesuffix(ending), message.extra))
    return bare


def _bare_prompt(problem: Problem, instructions: Sequence[str]) -> object:
    return prompt_key(without_instruction(as_messages(problem.prompt), instructions))
