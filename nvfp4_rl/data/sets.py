"""One source of a recipe, loaded: its problems as the model will see them, and how they are scored."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from nvfp4_rl.config.data import NO_REWARD, Data, Source, names_a_function
from nvfp4_rl.data.chat import Chat, with_system_prompt
from nvfp4_rl.data.generated import GENERATORS
from nvfp4_rl.data.problems import load_problems
from nvfp4_rl.data.rows import LabelPolicy
from nvfp4_rl.envs.problem import Problem
from nvfp4_rl.envs.scoring import RewardSignature, Scoring
from nvfp4_rl.errors import SettingError, UserError

type Signatures = Mapping[Scoring, RewardSignature]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SetSpec:
    """What a sampler needs to know of a problem's set."""

    name: str = ""
    scoring: Scoring = Scoring((("checksum", 1.0),))  # noqa: RUF009 (it is frozen)
    system_prompt: str | None = None


def scoring_of(source: Source, further_kwargs: Mapping[str, Any]) -> Scoring:
    kwargs = {**(source.environment_kwargs or {}), **further_kwargs}
    if source.environment:
        return Scoring(environment=source.environment, kwargs=kwargs, key=source.key("environment"))
    if source.reward is None:
        raise SettingError(source.key("reward_weights"), "needs a `reward` beside it.")
    if source.reward == NO_REWARD:
        return Scoring(key=source.key("reward"))
    names = [source.reward] if isinstance(source.reward, str) else source.reward
    weights = source.reward_weights or [1.0] * len(names)
    if len(weights) != len(names):
        raise SettingError(source.key("reward_weights"), f"has {len(weights)} weights for {len(names)} functions.")
    return Scoring(tuple(zip(names, weights, strict=True)), kwargs=kwargs, key=source.key("reward"))


def scorings_of(data: Data, eval_kwargs: Mapping[str, Any]) -> tuple[Scoring, ...]:
    """Return all that a run may use. A part of any training set may be held out."""
    training = data.training_sets().values()
    evaluation = data.evaluation_sets().values()
    scorings = [scoring_of(source, {}) for source in training]
    scorings += [scoring_of(source, eval_kwargs) for source in (*training, *evaluation)]
    return tuple(dict.fromkeys(scorings))


def label_policy_for(scoring: Scoring, signature: RewardSignature, chat_template: bool) -> LabelPolicy:
    answers: Literal["math", "exact", "written"] = "written"
    if "math" in dict(scoring.rewards):
        answers = "math"
    elif "exact" in dict(scoring.rewards):
        answers = "exact"
    return LabelPolicy(
        answers, signature.reads_row, signature.columns, signature.needs_answer, verbatim=not chat_template
    )


def local_sets(
    data: Data, eval_kwargs: Mapping[str, Any], signatures: Signatures
) -> Iterator[tuple[Source, LabelPolicy, bool]]:
    """Yield each file or folder of problems, how a new run reads it, and whether it is for evaluation."""
    for evaluating, sources in ((False, data.training_sets()), (True, data.evaluation_sets())):
        for source in sources.values():
            if Path(source.path).is_absolute() and not names_a_function(source.path):
                scoring = scoring_of(source, eval_kwargs if evaluating else {})
                yield source, label_policy_for(scoring, signatures[scoring], data.chat_template), evaluating


def read_source(source: Source, label_policy: LabelPolicy, evaluating: bool) -> list[Problem]:
    if source.path in GENERATORS:
        return GENERATORS[source.path].problems("test" if evaluating else "train")
    return load_problems(source, label_policy, evaluating)


def with_instruction(problem: Problem, instruction: str | None) -> Problem:
    prompt = problem.prompt
    if not instruction:
        return problem
    if isinstance(prompt, str):
        return replace(problem, prompt=prompt + instruction)
    users = [number for number, message in enumerate(prompt) if message.role == "user"]
    if not users:
        raise SettingError("data.instruction", f"there is no message from the user to append it to in {prompt!r:.200}.")
    last = users[-1]
    instructed = replace(prompt[last], content=prompt[last].content + instruction)
    return replace(problem, prompt=(*prompt[:last], instructed, *prompt[last + 1 :]))


def that_fit(problems: Sequence[Problem], source: Source, chat: Chat, max_tokens: int) -> list[Problem]:
    """Leave out overlong prompts, and refuse any that the chat template would not pass on."""
    if any(problem.tools for problem in problems) and not chat.shows_tools:
        logger.warning(f"{source.path} has tools, which the model will not see: no chat template shows them.")
        problems = [replace(problem, tools=()) for problem in problems]
    if any(problem.template_kwargs for problem in problems) and not chat.template:
        logger.warning(f"{source.path} has chat_template_kwargs, which have no effect with data.chat_template=false.")
    fitting = []
    for problem in problems:
        try:
            prompt = with_system_prompt(problem.prompt, source.system_prompt)
            tokens = chat.opening(prompt, problem.tools, problem.template_kwargs, limit=max_tokens)
        except UserError as error:
            raise SettingError(source.key("path"), f"{error} The prompt is {problem.prompt!r:.200}.") from None
        if len(tokens) <= max_tokens:
            fitting.append(problem)
    if not fitting:
        raise SettingError("data.max_prompt_tokens", f"every prompt in {source.path} has more tokens than this.")
    if overlong := len(problems) - len(fitting):
        limit = f"data.max_prompt_tokens={max_tokens}"
        logger.warning(f"{source.path}: left out {overlong:,} of {len(problems):,} prompts, which exceed {limit}.")
    return fitting
