"""`eval`: the held-out accuracy of a run's newest weights, or of a model."""

import logging
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.adapters import load_adapters
from nvfp4_rl.checkpoint.files import verify_weights
from nvfp4_rl.checkpoint.nvfp4_export import read_nvfp4_export
from nvfp4_rl.checkpoint.run_folder import RESPONSES
from nvfp4_rl.checkpoint.saved import Saved, latest, result_of
from nvfp4_rl.checkpoint.stages import PRETRAINING, SFT
from nvfp4_rl.config.algorithm import TEACHER
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.task import DataState, Task
from nvfp4_rl.distributed.stopping import raising_failures
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import Assembly, build_evaluation, freeze
from nvfp4_rl.jobs.calibration import settle_input_profiles
from nvfp4_rl.jobs.checks import no_weights
from nvfp4_rl.jobs.comparability import check_held_out, trained_in_rl, trained_in_sft
from nvfp4_rl.jobs.inputs import base_folder, checked_base, load_task, model_folder
from nvfp4_rl.jobs.planning import layout_of_all_ranks, recipe_of
from nvfp4_rl.jobs.resuming import changes, check_content, check_same_model
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.report.run_log import write_records
from nvfp4_rl.rollout.summaries import check_names_a_figure, eval_metrics
from nvfp4_rl.rollout.transcripts import saved_responses
from nvfp4_rl.rollout.weight_updates import load_weights, update_drafter

logger = logging.getLogger(__name__)


def evaluate(recipe: Recipe, spec: ModelSpec, device_type: str) -> dict[str, Any]:
    with start_world(Rendezvous.of_job(recipe.launch.timeout), layout_of_all_ranks(recipe), device_type) as world:
        saved = newest_policy(recipe, spec)
        weights = weights_to_measure(recipe, spec, saved)
        if (saved and recipe_of(saved).value(TEACHER)) or (recipe.data.path and not recipe.data.has_rewards):
            logger.warning("This loads no teacher, so teacher_kl is left out. A run has it in eval.jsonl.")
        job = Assembly(recipe, spec, world)
        chat = job.chat
        run = saved if saved and saved.is_of_rl else _run_on_this_data(recipe, weights)
        task = task_to_measure(recipe, chat, run)
        if saved:
            check_content(saved, recipe, {"model.tokenizer": chat.fingerprint})
        if run:
            check_held_out(run, recipe, task)
        trained = trained_in_sft(recipe, task)
        if run and recipe.data.eval_path:
            trained |= trained_in_rl(run, recipe, task)
        samplers = job.colocated_samplers()
        with raising_failures(), closing(samplers):
            if spec.quantized_as:
                load_export(job, samplers.sampler, weights)
            else:
                model = measured_model(job, saved, weights)
                settle_input_profiles(recipe, model, world, samplers, task, saved or Saved.that_holds(weights))
                samplers.update(model, version=0)
                del model  # the sampler has all that it needs
            evaluation = build_evaluation(recipe, task.held_out, recipe.eval.temperature)
            by_set = evaluation.play(samplers.sample, saved.step if saved else 0)
        check_names_a_figure(recipe.eval.correct, by_set)
        result = {"weights": str(weights)} | eval_metrics(by_set, recipe.eval.correct)
        if trained:
            result["trained_problems"] = len(trained)
        responses = saved_responses(by_set, chat, world) if recipe.eval.save_responses else []
        if recipe.eval.save_responses and world.rank == 0:
            file = Path(recipe.output_dir, RESPONSES, f"eval-{datetime.now():%Y%m%d-%H%M%S}.jsonl")
            write_records(file, responses)
            result["responses"] = str(file)
        return result


def newest_policy(recipe: Recipe, spec: ModelSpec) -> Saved | None:
    """Return the run's newest checkpoint after pretraining, whose result is a model like any other."""
    run = Path(recipe.output_dir)
    return latest(run / "checkpoints") or (None if spec.quantized_as else result_of(SFT, run))


def load_export(job: Assembly, sampler: Sampler, weights: Path) -> None:
    verify_weights(weights, job.world)
    with sampler.updating(version=0) as model:
        load_weights(model, read_nvfp4_export(weights, model))
    update_drafter(sampler, job.fixed_drafter())


def measured_model(job: Assembly, saved: Saved | None, weights: Path) -> LanguageModel:
    recipe, plans, world = job.recipe, job.plans, job.world
    blueprint = job.blueprint(plans.sampler, exact=recipe.rollout.exact, adapters=plans.adapters)
    if not (saved and plans.adapters):
        return freeze(job.model(blueprint, weights))
    if (base := base_folder(recipe, saved)) and not base.is_dir():
        raise recipe.error("output_dir", f"the adapter's base was in {base}, which is gone.")
    model = job.model(blueprint, base)
    checked_base(model, world, saved)
    load_adapters(model, weights, world)
    return freeze(model)


def _run_on_this_data(recipe: Recipe, weights: Path) -> Saved | None:
    """Return the checkpoint that `model.path` belongs to, if RL trained it on this recipe's `data.path`."""
    saved = Saved.that_holds(weights)
    if saved is None or not saved.is_of_rl:
        return None
    then, now = ([source.path for source in each.data.training_sets().values()] for each in (recipe_of(saved), recipe))
    return saved if then == now else None


def task_to_measure(recipe: Recipe, chat: Chat, saved: Saved | None) -> Task:
    """With `data.eval_path`, only its sets are measured, even if the run holds out others."""
    state = DataState(**saved.state["beginning"]) if saved else DataState(holds_out=False)
    state = replace(state, holds_out=state.holds_out or recipe.data.eval_path is None)
    return load_task(recipe, chat, state, trains=False)


def weights_to_measure(recipe: Recipe, spec: ModelSpec, saved: Saved | None, verb: str = "Measuring") -> Path:
    """Return the run's newest weights, or without a run those of `model.path`."""
    if saved:
        of_the_adapter = ("lora.", "model.freeze") if recipe.lora.rank else ("lora.",)
        for key, change in changes(saved, recipe).items():
            if key == "model.path" or key.startswith(of_the_adapter):
                problem = f"changed from {change}. To measure the model and not the run, set another output_dir."
                raise recipe.error(key, problem)
        check_same_model(saved, recipe, spec)
        saved.check_sizes(saved.files())
        weights: Path | None = saved.weights
    else:
        pretrained = Path(recipe.output_dir, PRETRAINING.result)
        weights = pretrained if pretrained.exists() and not spec.quantized_as else model_folder(recipe)
    if weights is None:
        raise no_weights(recipe)
    logger.info(f"{verb} {weights}")
    return weights
