"""An estimate of one process's memory, from the config alone."""

from dataclasses import dataclass

from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.recipe import Model, Recipe
from nvfp4_rl.precision.policy import Choice, frozen_weights, recipe_policy

GIB = 1 << 30
_PACKED_BYTES = {"nvfp4": 0.5 + 1 / 16, "fp8": 1.0}


@dataclass(frozen=True)
class Memory:
    """Bytes, on the rank that needs most."""

    trainer: dict[str, float]  # held all the time, apart from "activations"
    sampler: dict[str, float]
    peak: float  # over the stages, pretraining too


def estimate_memory(recipe: Recipe, model: Architecture, on_gpu: bool = True, training: bool = True) -> Memory:
    """Without `training`, that of a job which only measures the model."""
    trainer = _largest_stage(recipe, model, on_gpu)
    choices = recipe_policy(recipe, model, "rollout").choices.values()
    sampler = {
        "weights": sum(choice.weight.size * _gemm_bytes(choice, on_gpu) for choice in choices),
        "cache": recipe.cache_tokens * model.layers * 2 * model.kv_heads * model.head_size * 2,
    }
    sampling = sum(sampler.values())
    if not training:
        return Memory(trainer, sampler, trainer["weights"] + sampling)
    busiest = sum(trainer.values())
    if recipe.pretrain.steps:
        busiest = max(busiest, sum(_largest_stage(_as_pretraining(recipe), model, on_gpu).values()))
    if recipe.sampler_ranks:
        peak = max(busiest, sampling)
    elif recipe.rollout.release_memory and on_gpu:
        peak = max(busiest, sum(trainer.values()) - trainer["activations"] + sampling)
    else:
        peak = busiest + sampling
    return Memory(trainer, sampler, peak)


def _as_pretraining(recipe: Recipe) -> Recipe:
    changes = {"precision": recipe.pretrain.precision, "optimizer": recipe.pretrain.optimizer}
    return recipe.model_copy(update=changes | {"model": Model(), "algorithm": Algorithm()})  # nothing frozen, no KL


def _largest_stage(recipe: Recipe, model: Architecture, on_gpu: bool) -> dict[str, float]:
    stages = (_trainer(recipe, model, stage, on_gpu) for stage in range(recipe.parallel.pipeline))
    return max(stages, key=lambda parts: sum(parts.values()))


def _gemm_bytes(choice: Choice, on_gpu: bool) -> float:
    return _PACKED_BYTES[choice.format] if on_gpu and choice.format != "bf16" else 2


def _trainer(recipe: Recipe, model: Architecture, stage: int, on_gpu: bool) -> dict[str, float]:
    layout, frozen = recipe.parallel, frozen_weights(recipe, model)
    replicas, per_stage = recipe.trainer_ranks // layout.pipeline, -(-model.layers // layout.pipeline)
    parts = dict.fromkeys(["weights", "gradients", "optimizer"], 0.0)
    trained_layers = set()
    for name, choice in recipe_policy(recipe, model).choices.items():
        weight, ends = choice.weight, {0} if name.startswith("embedding") else {layout.pipeline - 1}
        if weight.layer is not None:
            ends = {weight.layer // per_stage}
        elif name.startswith("embedding") and model.tied_embeddings:
            ends.add(layout.pipeline - 1)
        if stage not in ends:
            continue
        size = weight.size / (layout.expert if weight.kind == "routed" else 1)
        # A quantized weight is held as its original, its packed bytes, and those in the GEMM's layout.
        copies = 2 + (_PACKED_BYTES[choice.format] + _gemm_bytes(choice, on_gpu) if choice.format != "bf16" else 0)
        parts["weights"] += size * copies * (2 if recipe.algorithm.kl else 1)
        if name not in frozen:
            trained_layers.add(
                0 if name.startswith("embedding") else model.layers if weight.layer is None else weight.layer
            )
            parts["gradients"] += 4 * size
            parts["optimizer"] += 0 if recipe.optimizer.offload else 12 * weight.size / replicas
    # Autograd keeps nothing below the first trained layer, and a pipeline has several micro-batches under way.
    kept_layers = model.layers - min(trained_layers, default=0)
    return parts | {"activations": _activations(recipe, model, kept_layers)}


def _activations(recipe: Recipe, model: Architecture, layers: int) -> float:
    step_tokens = recipe.rollout.prompts * recipe.rollout.samples * recipe.longest_sequence
    tokens = min(max(recipe.trainer.micro_batch_tokens, recipe.longest_sequence), step_tokens)
    hidden, rows = model.hidden_size, model.top_k
    attention = (3 * model.heads + 4 * model.kv_heads) * model.head_size
    layer = 2 * (3.3 * hidden + attention + rows * (2.5 * model.expert_size + hidden))
    kept = layers * 2 * hidden + layer if recipe.trainer.recompute else layers * layer
    gate_up = 2 * model.experts // recipe.parallel.expert * 2 * model.expert_size * hidden
    backward = gate_up + tokens * 2 * rows * (2 * hidden + model.expert_size)
    logits = 6 * min(tokens * model.vocabulary, 1 << 27) + 2 * model.vocabulary * hidden
    return tokens * kept + max(backward, logits)
