"""`serve`: a run's newest policy, or a model's, behind the endpoint."""

import os
from contextlib import closing
from pathlib import Path

from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.endpoint.clients import Guests
from nvfp4_rl.endpoint.service import Service
from nvfp4_rl.engine.rules import Rules
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import Assembly
from nvfp4_rl.jobs.calibration import known_profiles
from nvfp4_rl.jobs.evaluate import load_export, measured_model, newest_policy, weights_to_measure
from nvfp4_rl.jobs.resuming import check_content
from nvfp4_rl.rollout.weight_updates import update_drafter, update_sampler

KEY_VARIABLE = "NVFP4_RL_API_KEY"
_IDLE_SECONDS = 1.0


def serve(recipe: Recipe, spec: ModelSpec, device_type: str) -> None:
    """Answer until the process is interrupted."""
    with start_world(Rendezvous.alone(), recipe.parallel, device_type) as world:
        saved = newest_policy(recipe, spec)
        weights = weights_to_measure(recipe, spec, saved, verb="Loading")
        job = Assembly(recipe, spec, world)
        if saved:
            check_content(saved, recipe, {"model.tokenizer": job.chat.fingerprint})
        with (
            closing(job.sampler()) as sampler,
            closing(Service(sampler, job.chat, spec.vocabulary, recipe.endpoint)) as service,
        ):
            own_key = os.environ.get(KEY_VARIABLE)
            access = service.open(_guests(recipe), own_key)  # first, so that early requests wait for the weights
            _load(job, sampler, saved, weights)
            key = f"${KEY_VARIABLE}" if own_key else access.api_key
            print(f"base_url: {access.base_url}\napi_key: {key}", flush=True)
            _answer(sampler, service)


def _load(job: Assembly, sampler: Sampler, saved: Saved | None, weights: Path) -> None:
    if job.spec.quantized_as:
        load_export(job, sampler, weights)
        return
    model = measured_model(job, saved, weights)
    profiles, missing = known_profiles(job.recipe, model, saved or Saved.that_holds(weights))
    if missing:
        problem = f"needs a measure of the experts' inputs, which {weights} lacks. Serve a run that trained with it."
        raise job.recipe.error("precision.scale_search", problem)
    model.use_input_profiles(profiles)
    update_sampler(sampler, model, version=0)
    update_drafter(sampler, job.fixed_drafter())


def _guests(recipe: Recipe) -> Guests:
    rollout = recipe.rollout
    return Guests(
        rules=Rules(rollout.max_tokens, recipe.longest_sequence, rollout.top_k, rollout.top_p),
        temperature=rollout.temperature,
        system_prompt=recipe.data.system_prompt,
    )


def _answer(sampler: Sampler, service: Service) -> None:
    while True:
        service.admit(0 if sampler.busy else _IDLE_SECONDS)
        for completion in sampler.step() if sampler.busy else []:
            service.finish(completion)
