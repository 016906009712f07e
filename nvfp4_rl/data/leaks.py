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
    endings = sorted(set(instructions), key=len, reverse=True)
    places_by_prompt = defaultdict(list)
    for place, problem in enumerate(training):
        places_by_prompt[_bare_prompt(problem, endings)].append(place)
    rows_by_prompt = defaultdict(set)
    for problem in held_out:
        rows_by_prompt[_bare_prompt(problem, endings)].add(digest(problem.row))
    found = []
    for prompt, rows in rows_by_prompt.items():
        places = places_by_prompt.get(prompt, [])
        answers = {meaning_of(training[place].answer) for place in places}
        identifies = len(places) == 1 or (len(answers) == 1 and answers != {()} and 2 * len(places) <= len(training))
        found += [place for place in places if identifies or digest(training[place].row) in rows]
    return frozenset(found)


def _bare_prompt(problem: Problem, endings: Sequence[str]) -> object:
    messages = []
    for message in as_messages(problem.prompt):
        ending = next((ending for ending in endings if message.content.endswith(ending)), "")
        messages.append(Message(message.role, message.content.removesuffix(ending), message.extra))
    return prompt_key(messages)
