"""`--dry-run`: reading the data as the job would, and playing an episode of each set with canned replies."""

import logging
from contextlib import closing
from pathlib import Path

from nvfp4_rl.checkpoint.saved import latest
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.conversation import Conversation
from nvfp4_rl.data.sets import SetSpec, local_sets, read_source, scorings_of
from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.environments import Turn
from nvfp4_rl.envs.problem import Problem, Reply
from nvfp4_rl.envs.workers.calls import Answer, Begin, Call, Failure, Resume, Score
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.errors import UserError, blaming
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.checks import inspect_rewards
from nvfp4_rl.jobs.inputs import load_chat, task_of, with_commits

_REPLY = "The answer is 1."
_MOST_TURNS = 8

logger = logging.getLogger(__name__)


def check_data(recipe: Recipe, spec: ModelSpec) -> None:
    """Scripts are often read where the hub is out of reach, so that alone fails nothing."""
    data = recipe.data
    try:
        recipe = with_commits(recipe)
    except UserError as error:
        logger.warning(f"Not checked: the inputs on the hub, the prompts' lengths, and an episode. {error}")
        signatures = inspect_rewards(recipe).signatures
        for source, label_policy, evaluating in local_sets(data, recipe.eval.environment_kwargs, signatures):
            logger.info(f"{source.path} loads: {len(read_source(source, label_policy, evaluating)):,} problems.")
        return
    chat = load_chat(recipe, spec)
    task = task_of(recipe, chat, latest(Path(recipe.output_dir, "checkpoints")))
    logger.info(f"The data loads: {task.summary}.")
    examples = [(each.origin, each.problems[0]) for each in task.held_out]
    examples += [(each.origin, each.usable[0]) for each in task.training]
    with closing(Workers(scorings_of(data, recipe.eval.environment_kwargs), 1, data.timeout)) as workers:
        for number, (origin, problem) in enumerate({each[0].scoring: each for each in examples}.values()):
            with blaming(origin.scoring.key):
                _report(recipe, origin, _play(workers, chat, number, origin, problem))


def _play(workers: Workers, chat: Chat, number: int, origin: SetSpec, problem: Problem) -> Answer:
    """Pass each turn through the chat template, as a sampler would. Return the last answer of the user's code."""

    def answer_to(call: Call) -> Answer:
        workers.submit(None, call)
        while not (answers := workers.answers(patience=1)):
            pass
        return answers[0][1]

    tokens = chat.tokenizer.encode(_REPLY, add_special_tokens=False)
    if not origin.scoring.environment:
        prompt = chat.opening(with_system_prompt(problem.prompt, origin.system_prompt), problem.tools)
        response = Response(_REPLY, _REPLY, tokens, prompt=chat.tokenizer.decode(prompt), prompt_tokens=prompt)
        return answer_to(Score(origin.scoring, problem, [response] * 2, RewardContext(origin.name, 0, 1)))
    seats: dict[str, Conversation] = {}
    answer = answer_to(Begin(number, origin.scoring, problem, seed=""))
    for _ in range(_MOST_TURNS):
        if not isinstance(answer, Turn):
            break
        if answer.seat in seats:
            asking = seats[answer.seat].extended(answer.prompt)
        else:
            prompt_of_seat = with_system_prompt(answer.prompt, None if seats else origin.system_prompt)
            asking = Conversation.open(chat, prompt_of_seat, answer.tools, problem.template_kwargs)
        seats[answer.seat] = asking.replied(tokens)
        answer = answer_to(Resume(number, Reply(_REPLY), seed=""))
    return answer


def _report(recipe: Recipe, origin: SetSpec, answer: Answer) -> None:
    subject = f"{', '.join(origin.scoring.functions)} on the reply '{_REPLY}'"
    if isinstance(answer, Failure):
        # A login node may not reach a judge or a sandbox that the job's nodes do.
        if recipe.launch.executor == "local" and recipe.data.on_error == "fail":
            raise UserError(f"{subject} fails:\n{answer.cause}")
        logger.warning(f"Here, {subject} fails:\n{answer.cause}")
    elif isinstance(answer, list):
        logger.info(f"Played {subject}: {getattr(answer[0], 'rewards', 'no reward')}")
    else:
        logger.info(f"Played {_MOST_TURNS} turns of {subject}")
