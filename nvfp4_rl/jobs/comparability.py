"""Whether an evaluation means what earlier ones did, and whether its problems are really held out."""

import logging

from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.config.migrations import gave_reduced_labels
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.secrets import masked
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.problems import digest
from nvfp4_rl.data.task import HeldOutSet, Task
from nvfp4_rl.jobs.checks import inspect_rewards
from nvfp4_rl.jobs.resuming import changes, has_changed
from nvfp4_rl.jobs.taught import taught_by_run

_OWN_ROWS = "rows that are held out of data.path"
_SETTINGS = ["eval.prompts", "eval.temperature", "eval.top_p", "eval.top_k", "eval.correct"]
_SETTINGS += ["rollout.stop_strings", "rollout.stop_in_thoughts", "rollout.max_episode_tokens"]

type Places = set[tuple[str, int]]  # of held-out problems, with the names of their sets

logger = logging.getLogger(__name__)


def changeable_inputs(recipe: Recipe, task: Task, chat: Chat) -> dict[str, str]:
    """Return the fingerprints of the inputs that may change during a run, by what a notice calls them."""
    inputs = {f"{name} held-out problems".strip(): now for name, now in task.fingerprints.held_out.items()}
    inputs["end tokens"] = str(sorted(chat.stop_tokens))
    inputs["files of the rewards"] = inspect_rewards(recipe).code
    return inputs


def own_rows(task: Task) -> dict[str, str]:
    return {_OWN_ROWS: task.fingerprints.own_rows} if task.fingerprints.own_rows else {}


def conditions(recipe: Recipe, task: Task, chat: Chat, teachers_weights: str | None) -> str:
    """Return a fingerprint of all but the policy that an evaluation's figures depend on."""
    sets = []
    for each in task.held_out:
        scoring = each.origin.scoring
        kwargs = masked({"environment_kwargs": dict(scoring.kwargs)})  # a new password changes nothing
        sets.append([each.samples, each.origin.system_prompt, scoring.rewards, scoring.environment, kwargs])
    limit = recipe.eval.max_tokens or recipe.rollout.max_tokens
    settings = list(map(recipe.value, _SETTINGS))
    teacher = recipe.algorithm.teacher
    if teacher.path:
        settings += [teachers_weights, teacher.precision.model_dump()]
    if teacher.path or (recipe.eval.temperature is None and any(each.samples > 1 for each in task.held_out)):
        settings.append(recipe.rollout.temperature)
    return digest([changeable_inputs(recipe, task, chat), sets, limit, settings])[:16]


def announce_new_conditions(saved: Saved, recipe: Recipe, task: Task, chat: Chat) -> bool:
    """Say what a resumed run measures otherwise than before, and return whether anything does."""
    inputs = changeable_inputs(recipe, task, chat)
    changed = [name for name, now in inputs.items() if has_changed(saved, name, now)]
    for name in changed:
        consequence = f"evaluations after step {saved.step} do not compare with earlier ones"
        logger.warning(f"The {name} have changed: {consequence}.")
    if relabelled := task.relabelled if gave_reduced_labels(saved.state) else 0:
        logger.warning(
            f"From step {saved.step} on, the reward gets {relabelled:,} labels as they are written, where it got their "
            "results, such as 7 for 007. To go on as before, call nvfp4_rl.final_answer(answer) in it."
        )
    if recipe.data.eval_path:
        trained_in_rl(saved, recipe, task)
    return bool(changed or relabelled) or any(key.startswith(("eval.", "data.eval_")) for key in changes(saved, recipe))


def trained_in_rl(saved: Saved, recipe: Recipe, task: Task) -> Places:
    """Warn of the problems that the run may have trained on, in evaluation sets that it did not have then."""
    found: Places = set()
    for each in task.held_out:
        is_new = task.fingerprints.held_out[each.origin.name] not in saved.state["inputs"].values()
        draws = saved.state["rollouts"]["next"]
        if is_new and (places := task.among_the_first(draws, saved.state["recipe"]["seed"], each)):
            cause = f"the run drew them for training in its first {saved.step} steps"
            _warn_not_held_out(len(places), each, recipe, cause)
            found |= {(each.origin.name, place) for place in places}
    return found


def trained_in_sft(recipe: Recipe, task: Task) -> Places:
    """Warn of held-out problems that SFT has trained on, in this run or in one that it began from."""
    found: Places = set()
    for run, taught in taught_by_run(recipe):
        for each, asked in zip(task.held_out, task.questions, strict=True):
            if places := [place for place in range(len(each.problems)) if asked[place] & taught]:
                _warn_not_held_out(len(places), each, recipe, f"they were in SFT's data in {run}")
                found |= {(each.origin.name, place) for place in places}
    return found


def _warn_not_held_out(count: int, held_out: HeldOutSet, recipe: Recipe, cause: str) -> None:
    name = held_out.origin.name or recipe.data.eval_path or "the evaluation"
    logger.warning(f"{count:,} of the {len(held_out.problems):,} problems in {name} are not held out: {cause}.")


def check_held_out(saved: Saved, recipe: Recipe, task: Task) -> None:
    """Refuse to hold out another part of the training data than the run did: it has trained on that."""
    now = task.fingerprints
    then = saved.state["inputs"]
    if recipe.data.eval_path or now.own_rows in (None, then.get(_OWN_ROWS)) or now.training == then["data.path"]:
        return
    problem = f"this would hold out other problems than {saved.folder} did: the data or its settings have changed."
    raise recipe.error("data.path", f"{problem} Put them back, or name problems to measure in data.eval_path.")
