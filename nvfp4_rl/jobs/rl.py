"""The built-in loop's part of a training job."""

import logging
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

from nvfp4_rl.checkpoint.fingerprints import REFERENCE, fingerprint, reference_fingerprints
from nvfp4_rl.config.algorithm import TEACHER, UNQUANTIZED
from nvfp4_rl.errors import SettingError
from nvfp4_rl.jobs.assembly import build_buffer, build_evaluation, retention
from nvfp4_rl.jobs.comparability import announce_new_conditions, changeable_inputs, conditions, own_rows
from nvfp4_rl.jobs.planning import recipe_of
from nvfp4_rl.jobs.records import record_settings, track_metrics
from nvfp4_rl.jobs.resuming import check_content, has_changed
from nvfp4_rl.jobs.self_check import self_check
from nvfp4_rl.jobs.session import Session
from nvfp4_rl.report.run_log import RunLog
from nvfp4_rl.rollout.buffer import BufferState
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.learner import Learner
from nvfp4_rl.train.loop import Loop

logger = logging.getLogger(__name__)


def reinforce(session: Session) -> None:
    job, policy, task, saved = session.job, session.policy, session.task, session.saved
    recipe, writer = job.recipe, job.world.rank == 0
    _describe(session)
    learner = job.learner(policy, session.start.weights)
    other_models = _other_models(session, learner)
    checkpoints = _checkpoints(session, other_models)
    position = _position(session)
    is_measured_as_before = saved and position and not announce_new_conditions(saved, recipe, task, job.chat)
    if writer:
        record_settings(recipe, job.spec)
    session.prepare()
    if learner.reference and learner.reference is not policy.model:
        learner.reference.use_input_profiles(policy.model.input_profiles)

    buffer = build_buffer(recipe, task, policy, position)
    evaluation = build_evaluation(recipe, task.held_out, recipe.eval.temperature)
    with (
        self_check(recipe, policy.trainer, session.samplers, checkpoints) if recipe.self_check else nullcontext(),
        track_metrics(recipe, "rl", checkpoints.step, writer) as track,
        checkpoints.saving_on_stop(),
    ):
        folder, exact = Path(recipe.output_dir), recipe.rollout.exact
        now = conditions(recipe, task, job.chat, other_models.get(TEACHER))
        log = RunLog(folder, checkpoints.step, recipe.steps, writer, track, exact, now, recipe.data.has_rewards)
        if is_measured_as_before:
            log.adopt_evaluations()
        dist.barrier()
        Loop(recipe.steps, policy, buffer, learner, checkpoints, log, evaluation, recipe.eval, recipe.logging).run()
    log.conclude()
    figure = recipe.checkpoint.keep_best
    if checkpoints.best.step:
        logger.info(f"The best checkpoint by {figure} is {checkpoints.folder(checkpoints.best.step)}")
    elif checkpoints.best.step == 0:
        logger.info(f"No step has a better {figure} than the model before RL.")


def _checkpoints(session: Session, other_models: dict[str, str]) -> Checkpoints:
    """Return the run's checkpoints, with the policy restored. Refuse a changed base."""
    job, policy, task = session.job, session.policy, session.task
    recipe = job.recipe
    header = session.header()
    header["inputs"] |= changeable_inputs(recipe, task, job.chat) | own_rows(task) | other_models
    if recipe.self_check:  # it is never resumed
        return Checkpoints(Path(recipe.output_dir, "self_check_checkpoints"), policy, retention(recipe, 0), header)
    when = retention(recipe, recipe.checkpoint.every, last=recipe.steps)
    checkpoints = Checkpoints(Path(recipe.output_dir, "checkpoints"), policy, when, header)
    session.restore(checkpoints.restore)
    return checkpoints


def _other_models(session: Session, learner: Learner) -> dict[str, str]:
    """Return the fingerprints of the KL reference and the teacher, and refuse others than the run had."""
    job, saved = session.job, session.saved
    found = {}
    if learner.reference and learner.reference is not session.policy.model:
        now = reference_fingerprints(learner.reference, job.world)
        if saved and any(has_changed(saved, name, each) for name, each in now.items()):
            problem = f"its weights, the KL reference, have changed since {saved.folder} was saved."
            raise SettingError("model.path", f"{problem} Put them back, or set another output_dir.")
        found[REFERENCE] = now[REFERENCE]
    if learner.teacher and learner.teacher.model is not session.policy.model:
        found[TEACHER] = fingerprint(learner.teacher.model, job.world)
        if saved and (
            job.recipe.value(TEACHER) == UNQUANTIZED == recipe_of(saved).value(TEACHER) or not saved.is_branch
        ):
            check_content(saved, job.recipe, {TEACHER: found[TEACHER]})
    return found


def _position(session: Session) -> BufferState | None:
    """Return the run's place in its data. A branch with other data begins at the start of that."""
    saved = session.saved
    if saved is None or not saved.is_of_rl:
        return None
    if not has_changed(saved, "data.path", session.task.fingerprints.training):
        return saved.state["rollouts"]
    logger.warning(
        f"The problems are not those of the first {saved.step} steps, so they begin at their start. "
        "If some are the same, those steps may have trained on what is now held out."
    )
    return None


def _describe(session: Session) -> None:
    recipe, task = session.job.recipe, session.task
    method = [recipe.algorithm.name.upper()] * recipe.data.has_rewards + ["distillation"] * bool(recipe.value(TEACHER))
    if recipe.algorithm.settled(recipe.precision).loss == "cispo":
        method[:1] = [f"{method[0] if method else 'RL'} with CISPO's loss"]
    ranks = f"{recipe.launch.world_size} x {session.job.world.device.type}"
    logger.info(f"{' and '.join(method) or 'RL'} on {task.summary}; {ranks}")
    is_greedy = not recipe.eval.temperature and all(each.samples == 1 for each in task.held_out)
    if (recipe.eval.top_k or recipe.eval.top_p) and is_greedy:
        logger.warning("eval.top_k and eval.top_p have no effect while eval.temperature is 0.")
