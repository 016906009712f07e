"""One rank's part of a training job, up to the point where a loop takes over the policy."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from nvfp4_rl.checkpoint.files import verify
from nvfp4_rl.checkpoint.saved import Saved
from nvfp4_rl.config.recipe import Parallel, Recipe
from nvfp4_rl.data.task import Task
from nvfp4_rl.distributed.stopping import Stopped, StopSignal
from nvfp4_rl.distributed.transport import Bridge
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.errors import SettingError
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.assembly import Assembly, build_load_balancer
from nvfp4_rl.jobs.calibration import settle_input_profiles
from nvfp4_rl.jobs.comparability import trained_in_sft
from nvfp4_rl.jobs.drafter import run_with_this_drafter
from nvfp4_rl.jobs.inputs import check_unchanged, checked_base, fingerprints, task_of
from nvfp4_rl.jobs.mtp import keep_carried
from nvfp4_rl.jobs.records import hold_folder
from nvfp4_rl.jobs.resuming import announce_changes, resumable, same_layout
from nvfp4_rl.jobs.stages import Start, run_stages
from nvfp4_rl.rollout.overlap import RemoteSamplers, serve
from nvfp4_rl.rollout.samplers import Samplers
from nvfp4_rl.train.phases import explaining_full_memory
from nvfp4_rl.train.policy import Policy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """A policy with the weights of `saved`, or else of `start`. A loop restores the rest, and then calls `prepare`."""

    job: Assembly
    policy: Policy
    samplers: Samplers
    task: Task
    saved: Saved | None
    start: Start  # of a resumed run only if it keeps reading that

    def header(self) -> dict[str, Any]:
        """Return what every checkpoint's state says of the run. Refuse an adapter whose base has changed."""
        job = self.job
        header = {"recipe": job.recipe.masked(), "inputs": fingerprints(self.task, job.chat)}
        header["beginning"] = asdict(self.task.data_state) if self.task.training else {}
        if job.recipe.lora.rank:
            header["base"] = checked_base(self.policy.model, job.world, self.saved)
        return header

    def restore(self, restore_policy: Callable[[Saved, bool], None]) -> None:
        """Go on from `saved`, if there is one. `restore_policy` is told whether the optimizer's state fits."""
        recipe, drafter = self.job.recipe, self.policy.drafter
        if (saved := self.saved) is None:
            return
        restore_policy(saved, same_layout(saved, recipe))
        if drafter and run_with_this_drafter(recipe) and same_layout(saved, recipe):
            verify(saved, saved.files(saved.drafter), self.job.world)
            drafter.load_optimizer(saved.drafter)
        announce_changes(saved, recipe)

    def prepare(self) -> None:
        job, policy = self.job, self.policy
        if job.world.rank == 0:
            trained_in_sft(job.recipe, self.task)
        if job.world.rank == 0 and not job.recipe.lora.rank:
            policy.carried = keep_carried(job.recipe, job.spec)
        policy.release_gradients()
        settle_input_profiles(job.recipe, policy.model, job.world, self.samplers, self.task, self.saved)


def train(recipe: Recipe, spec: ModelSpec, device_type: str, loop: Callable[[Session], None]) -> bool:
    """Run the stages and then `loop`. Return whether that reached its end, rather than being stopped by a signal."""
    stop = StopSignal()
    stop.listen()
    ranks = Rendezvous.of_job(recipe.launch.timeout)
    trainers = recipe.trainer_ranks
    # On the bridge, the trainer is rank 0 and the samplers follow. Only the first trainer rank joins it.
    bridge_ranks = ranks.part("bridge", max(ranks.rank - trainers + 1, 0), recipe.sampler_ranks + 1)
    with explaining_full_memory():
        if ranks.rank >= trainers:
            size = recipe.rollout.expert_parallel
            group, member = divmod(ranks.rank - trainers, size)
            _be_a_sampler(recipe, spec, device_type, ranks.part(f"samplers {group}", member, size), bridge_ranks)
            return True
        with (
            hold_folder(recipe) if ranks.rank == 0 else nullcontext(),
            start_world(ranks.part("trainer", ranks.rank, trainers), recipe.parallel, device_type) as world,
        ):
            try:
                _be_a_trainer(Assembly(recipe, spec, world), bridge_ranks, stop, loop)
            except Stopped as stopped:
                logger.warning("Stopped. All completed steps are saved: run the same command to go on.")
                if stopped.failure:
                    raise stopped.failure from None
                return False
            return True


def _be_a_sampler(
    recipe: Recipe, spec: ModelSpec, device_type: str, group: Rendezvous, bridge_ranks: Rendezvous
) -> None:
    with start_world(group, Parallel(expert=group.size), device_type) as world:
        job = Assembly(recipe, spec, world)
        serve(job.episode_runner(job.sampler()), Bridge(bridge_ranks, world.device))


def _be_a_trainer(job: Assembly, bridge_ranks: Rendezvous, stop: StopSignal, loop: Callable[[Session], None]) -> None:
    recipe = job.recipe
    if recipe.only_has_stages:
        resumable(recipe)
        run_stages(job, Task([]), stop)
        return
    samplers: Samplers
    if recipe.sampler_ranks:
        samplers = _remote_samplers(job, bridge_ranks, stop)
    else:
        samplers = job.colocated_samplers(stop=stop, carries_over=recipe.rollout.max_staleness > 0)
    try:
        saved = resumable(recipe)
        task = task_of(recipe, job.chat, saved)
        if len(set(job.world.gather([task.fingerprints.training]))) > 1:
            raise SettingError("data.path", "the ranks got different problems. Draw them from the function's `rng`.")
        if saved:
            check_unchanged(saved, recipe, job.spec, task, job.chat)
        samplers.pause()
        start = run_stages(job, task, stop, bool(saved)) if not saved or recipe.keeps_reading_its_start else Start()
        weights = saved.weights if saved and not job.plans.adapters else start.weights
        policy = job.policy(weights, samplers, adapter=start.adapter)
        _describe(policy, job.plans.frozen)
        loop(Session(job, policy, samplers, task, saved, start))
    finally:
        samplers.close()


def _remote_samplers(job: Assembly, bridge_ranks: Rendezvous, stop: StopSignal) -> RemoteSamplers:
    recipe, world, plans = job.recipe, job.world, job.plans
    balancer = build_load_balancer(recipe, job.chat, recipe.sampler_ranks)
    bridge = Bridge(bridge_ranks, world.device) if world.rank == 0 else None
    return RemoteSamplers(world, bridge, balancer, plans.sampler, plans.frozen, recipe.rollout.expert_parallel, stop)


def _describe(policy: Policy, frozen: frozenset[str]) -> None:
    choices = policy.model.blueprint.plan.choices.values()
    total = sum(choice.weight.size for choice in choices)
    shares = {
        name: sum(c.weight.size for c in choices if c.format == name) / total for name in ("nvfp4", "fp8", "bf16")
    }
    if adapters := policy.model.blueprint.adapters:
        trained = f"an adapter of {sum(factors.size for factors in adapters.values()):,}"
    else:
        trained = f"{sum(choice.weight.size for choice in choices if choice.weight.name not in frozen) / total:.0%}"
    formats = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share)
    logger.info(f"Model: {total:,} parameters, {formats}; {trained} trained with {policy.trainer.optimizer_name}")
