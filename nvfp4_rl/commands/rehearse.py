"""`nvfp4-rl rehearse`: checking the machine for one rank, and saying what the rehearsal saw and did not see."""

import json
import logging
from typing import Any

from nvfp4_rl.commands.gpus import planned_card
from nvfp4_rl.commands.machine import check_device, check_machine, device_type
from nvfp4_rl.commands.starting import import_megatron_quietly
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.checks import check_recipe
from nvfp4_rl.jobs.memory import estimate_memory
from nvfp4_rl.jobs.planning import with_settled_layout
from nvfp4_rl.patches import cpu_without_fused

_PHASES = ("rollout", "advantages", "train", "weight_update")

logger = logging.getLogger(__name__)


def rehearse(recipe: Recipe, steps: int, as_json: bool) -> None:
    if (device := device_type(recipe)) == "cpu":
        cpu_without_fused.apply()
    spec = check_recipe(recipe)
    recipe = with_settled_layout(recipe, spec).replaced({"steps": max(recipe.steps, steps)})
    _check_twins(recipe)
    planned = estimate_memory(recipe, spec)
    if device == "cuda":
        check_device(recipe, spec)  # and not the estimate, which is what a rehearsal tests
    else:
        check_machine(recipe, spec)

    import_megatron_quietly()
    from nvfp4_rl.jobs.rehearse import fakes, rank

    prompt, response = fakes.sequence_shape(recipe)
    shards = fakes.first_shards(recipe)
    logger.info(
        f"Rehearsing rank 0 of {recipe.launch.world_size} with random weights: {len(spec.layers)} layers, "
        f"{spec.ffn.experts // int(recipe.parallel.expert)} of {spec.ffn.experts} experts in the trainer, "
        f"{len(shards)} x {len(shards[0].to_play)} responses of {response:,} tokens "
        f"to prompts of {prompt:,}"
    )
    result = rank.rehearse(recipe, spec, device, steps, planned_card(recipe), planned.runtime["nccl"])
    summary = {
        "steps": result.steps,
        "sampler": result.sampler,
        "memory_gib": None,
        "host_gib": result.host_peak / GIB,
        "not_seen": _not_seen(recipe, device),
    }
    if card := result.card:
        sizes = {"peak": card.highest, "card": card.size, "nccl": planned.runtime["nccl"], "planned": planned.peak}
        summary["memory_gib"] = {name: size / GIB for name, size in sizes.items()}
    print(json.dumps(summary, indent=2) if as_json else _as_text(summary))
    if recipe.rollout.exact and any(step["logprob_gap_max"] for step in result.steps):
        raise UserError("sampler and trainer differ, and rollout.exact promises a gap of 0. Do not start this job.")


def _check_twins(recipe: Recipe) -> None:
    """Refuse a layout that one rank cannot rehearse.

    The other ranks' experts are taken to repeat this one's, in the sampler as in the trainer.
    """
    whole = recipe.trainer_ranks if recipe.sampler_ranks else int(recipe.parallel.expert)
    if whole % recipe.rollout.expert_parallel:
        what = "the training ranks" if recipe.sampler_ranks else "parallel.expert"
        raise recipe.error("rollout.expert_parallel", f"can be rehearsed only if it divides {what}, {whole}.")


def _not_seen(recipe: Recipe, device: str) -> list[str]:
    several = recipe.launch.world_size > 1
    blind_spots = {
        "a GPU's memory and speed: this ran on a CPU": device == "cpu",
        "the time that ranks spend on the network and waiting for each other, and NCCL's real buffers": several,
        "a rank whose experts get more than their share of the tokens, which costs memory in training": several,
        "the later pipeline stages, and so the loss and the gap": recipe.parallel.pipeline > 1,
        "the keys of the other ranks of parallel.context, and so the gap": recipe.parallel.context > 1,
        "overlap itself: a sampler and a trainer ran one after the other, so there is no gap": recipe.sampler_ranks,
        "the stages before RL": recipe.stages,
        "your weights, data and reward: real responses are often shorter": True,
        "evaluations and checkpoints": True,
    }
    return [what for what, applies in blind_spots.items() if applies]


def _as_text(summary: dict[str, Any]) -> str:
    lines = [f"\n{'':<32}{'Seconds':>8}{'Peak GiB':>10}"]
    for number, step in enumerate(summary["steps"], 1):
        lines += [_phase_line(f"Step {number}: {phase}", step, phase) for phase in _PHASES]
        gap = "" if step["logprob_gap_max"] is None else f", with a gap of {step['logprob_gap_max']:.3g}"
        lines.append(f"{f'Step {number} in all':<32}{step['seconds']:8.1f}{gap}")
    for phase in ("rollout", "longest_prefill"):
        if f"seconds_{phase}" in summary["sampler"]:
            lines.append(_phase_line(f"Sampler: {phase}", summary["sampler"], phase))
    lines.append("")
    if memory := summary["memory_gib"]:
        lines.append(
            f"The driver saw a peak of {memory['peak']:.1f} of {memory['card']:.1f} GiB, with {memory['nccl']:.1f} "
            f"held back for NCCL. `plan` says {memory['planned']:.1f} ({memory['planned'] / memory['peak'] - 1:+.1%})."
        )
    lines.append(f"This process took up to {summary['host_gib']:.1f} GiB of the host's memory.")
    lines.append("A rehearsal cannot see:")
    lines += [f"  - {what}" for what in summary["not_seen"]]
    return "\n".join(lines)


def _phase_line(label: str, metrics: dict[str, Any], phase: str) -> str:
    memory = metrics.get(f"memory_gib_{phase}")
    return f"{label.replace('_', ' '):<32}{metrics[f'seconds_{phase}']:8.1f}" + (f"{memory:10.1f}" if memory else "")
