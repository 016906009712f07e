"""Finding the training problems that an evaluation would ask again."""

from collections import Counter
from collections.abc import Sequence

from nvfp4_rl.data.problems import digest, prompt_key
from nvfp4_rl.data.rows import meaning_of
from nvfp4_rl.envs.problem import Message, Problem, as_messages


def leaked(training: Sequence[Problem], held_out: Sequence[Problem], instructions: Sequence[str]) -> frozenset[int]:
    """Return their places. The recipe's `instructions` make no two prompts different.

    A prompt that several training problems share does not identify one: there the row or the answer must match too.
    """
    endings = sorted(set(instructions), key=len, reverse=True)
    keys = [_bare_prompt(problem, endings) for problem in training]
    sharing = Counter(keys)
    held_keys = [_bare_prompt(problem, endings) for problem in held_out]
    prompts = set(held_keys)
    details = {(key, detail) for key, problem in zip(held_keys, held_out, strict=True) for detail in _details(problem)}
    return frozenset(
        place
        for place, (key, problem) in enumerate(zip(keys, training, strict=True))
        if key in prompts and (sharing[key] == 1 or any((key, detail) in details for detail in _details(problem)))
    )


def _bare_prompt(problem: Problem, endings: Sequence[str]) -> object:
    messages = []
    for message in as_messages(problem.prompt):
        ending = next((ending for ending in endings if message.content.endswith(ending)), "")
        messages.append(Message(message.role, message.content.removesuffix(ending), message.extra))
    return prompt_key(messages)


def _details(problem: Problem) -> list[object]:
    return [digest(problem.row)] if problem.answer is None else [digest(problem.row), meaning_of(problem.answer)]
