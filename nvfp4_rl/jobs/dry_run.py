"""`--dry-run`: reading the data as the job would, and playing an episode of each set with canned replies."""

import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import cast

from nvfp4_rl.checkpoint.saved import latest
from nvfp4_rl.checkpoint.stages import SFT
from nvfp4_rl.config.endpoint import Endpoint
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.sets import SetSpec, local_sets, read_source, scorings_of
from nvfp4_rl.endpoint.service import Service
from nvfp4_rl.engine.requests import Completion, Request
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.envs.conventions import Response, RewardContext
from nvfp4_rl.envs.environments import POLICY, Turn
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.envs.results import Ending, Result, Unscored
from nvfp4_rl.envs.workers.calls import Abandon, Answer, Begin, Call, Failure, Resume, Score
from nvfp4_rl.envs.workers.pool import Workers
from nvfp4_rl.envs.workers.stopwatch import Stopwatch
from nvfp4_rl.errors import UserError, blaming
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.checks import inspect_rewards
from nvfp4_rl.jobs.inputs import corpus_of, load_chat, task_of, with_commits
from nvfp4_rl.rollout.episodes import Assignment
from nvfp4_rl.rollout.seats import Seats

_REPLY = "The answer is 1."
_MOST_TURNS = 8

type Outcome = Result | Unscored | Failure | None  # None if it has not ended after some turns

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
    if recipe.sft.steps:
        corpus_of(SFT, recipe, spec, chat, task)
    if data.path is None:
        return
    logger.info(f"The data loads: {task.summary}.")
    examples = [(each.origin, each.problems[0]) for each in task.held_out]
    examples += [(each.origin, each.usable[0]) for each in task.training]
    with closing(Workers(scorings_of(data, recipe.eval.environment_kwargs), 1, data.timeout)) as workers:
        for number, (origin, problem) in enumerate({each[0].scoring: each for each in examples}.values()):
            with blaming(origin.scoring.key), closing(_Player(recipe, spec, chat, workers)) as player:
                play = player.play if origin.scoring.environment else player.score
                _report(recipe, origin, play(number, origin, problem))


class _Player:
    """Stands in for a sampler. Each turn and each request passes through the chat template, and gets one reply."""

    def __init__(self, recipe: Recipe, spec: ModelSpec, chat: Chat, workers: Workers) -> None:
        self._chat = chat
        self._workers = workers
        self._rules = Rules(recipe.rollout.max_tokens, recipe.longest_sequence)
        self._tokens = chat.tokenizer.encode(_REPLY, add_special_tokens=False)
        # The job's own address may be one of another machine.
        settings = Endpoint(**recipe.endpoint.model_dump(exclude={"host", "port", "public_host"}))
        self._service = Service(self, chat, spec.vocabulary, settings)
        self._completions: list[Completion] = []
        self._requests = 0

    def submit(self, request: Request) -> list[Completion]:
        tokens, logprobs = request.prompt + self._tokens, [0.0] * len(self._tokens)
        group = [Completion(request, index, tokens, logprobs, stopped=True) for index in range(len(request.seeds))]
        self._completions += group
        self._requests += 1
        return group

    def abort(self, completion: Completion) -> None:
        self._completions.remove(completion)

    def close(self) -> None:
        self._service.close()

    def score(self, number: int, origin: SetSpec, problem: Problem) -> Outcome:
        prompt = self._chat.opening(with_system_prompt(problem.prompt, origin.system_prompt), problem.tools)
        text = self._chat.tokenizer.decode(prompt)
        response = Response(_REPLY, _REPLY, self._tokens, prompt=text, prompt_tokens=prompt)
        answer = self._answer_to(Score(origin.scoring, problem, [response] * 2, RewardContext(origin.name, 0, 1)))
        return answer[0] if isinstance(answer, list) else cast(Failure, answer)

    def play(self, number: int, origin: SetSpec, problem: Problem) -> Outcome:
        seats = Seats(Assignment(number, problem, 1, 1.0, 0, origin=origin), 0, self._chat, self._rules)
        agents = seats.agents(max_replies=sys.maxsize)
        begin = Begin(number, origin.scoring, problem, seats.seed, self._service.open(agents))
        answer = self._answer_to(begin, agents.stopwatch)
        while isinstance(answer, Turn) and self._requests < _MOST_TURNS:
            if not (request := seats.request_for(answer)):
                break
            self.submit(request)
            answer = self._answer_to(Resume(number, seats.add(self._completions.pop()).reply, seats.seed))
        if isinstance(answer, Ending):
            try:
                return answer.result({*seats.recordings, *agents.seats})
            except UserError as error:
                return Failure(str(error))
        self._workers.submit(None, Abandon(number))
        return answer if isinstance(answer, Failure) else None

    def _answer_to(self, call: Call, stopwatch: Stopwatch | None = None) -> Answer | None:
        """Return None if an agent has had its turns before that."""
        self._workers.submit(self, call, stopwatch)
        while self._requests <= _MOST_TURNS:
            for tag, answer in self._workers.answers(patience=0.01):
                if tag is self:
                    return answer
            self._service.admit()
            while self._completions:
                self._service.finish(self._completions.pop())
        return None


def _report(recipe: Recipe, origin: SetSpec, outcome: Outcome) -> None:
    subject = f"{', '.join(origin.scoring.functions)} on the reply '{_REPLY}'"
    if isinstance(outcome, Failure):
        # A login node may not reach a judge or a sandbox that the job's nodes do.
        if recipe.launch.executor == "local" and recipe.data.on_error == "fail":
            raise UserError(f"{subject} fails:\n{outcome.cause}")
        logger.warning(f"Here, {subject} fails:\n{outcome.cause}")
    elif isinstance(outcome, Result):
        rewards = {"reward" if seat == POLICY else f"reward of {seat}": each for seat, each in outcome.rewards.items()}
        found = ", ".join(f"{name} {value!r}" for name, value in (rewards | dict(outcome.fields)).items())
        logger.info(f"Tried {subject}: {found}")
    else:
        logger.info(f"Tried {subject}: {'no reward' if outcome else 'it goes on after several turns'}")
