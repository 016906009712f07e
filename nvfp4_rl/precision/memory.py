"""An estimate of a job's memory and disk space, from the config alone."""

from dataclasses import dataclass

from nvfp4_rl.config.algorithm import Algorithm
from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.layout import expert_ranks, stage_of_each_layer
from nvfp4_rl.config.recipe import PREFILL_TOKENS, Model, Recipe
from nvfp4_rl.precision.inventory import inventory
from nvfp4_rl.precision.policy import Choice, frozen_weights, recipe_policy

GIB = 1 << 30
NCCL_BYTES = 5 * GIB  # an allowance for five communicators: reports give 0.5 to 1 GiB for each

_CUDA_BYTES = 1.5 * GIB  # the context, kernels, graphs and the allocator's gaps
_PROCESS_BYTES = 4 * GIB  # of the host, for Python and the CUDA libraries
_PACKED_BYTES = {"nvfp4": 0.5 + 1 / 16, "fp8": 1.0}
_ADAM_BYTES = 12  # an FP32 weight and two moments


@dataclass(frozen=True)
class Memory:
    """Bytes, on the rank that needs most."""

    trainer: dict[str, float]
    sampler: dict[str, float]
    runtime: dict[str, float]  # what is not a tensor
    peak: float  # over the stages, pretraining too
    host: float  # beside a GPU


@dataclass(frozen=True)
class Disk:
    """Bytes in `output_dir`."""

    checkpoint: float
    checkpoints: int  # at once: an old one goes only when a new one is whole
    pretrained: float

    @property
    def peak(self) -> float:
        return self.checkpoints * self.checkpoint + self.pretrained


def estimate_memory(recipe: Recipe, model: Architecture, on_gpu: bool = True, training: bool = True) -> Memory:
    """Without `training`, that of a job which only measures the model."""
    trainer, sampler = _largest_stage(recipe, model, on_gpu), _sampler(recipe, model, on_gpu)
    runtime = {"cuda": _CUDA_BYTES, "nccl": NCCL_BYTES if recipe.launch.world_size > 1 else 0} if on_gpu else {}
    sampling = sum(sampler.values())
    if not training:
        return Memory(trainer, sampler, runtime, trainer["weights"] + sampling + sum(runtime.values()), _PROCESS_BYTES)

    stages = [recipe, _as_pretraining(recipe)] if recipe.pretrain.steps else [recipe]
    busiest = max(sum(_largest_stage(stage, model, on_gpu).values()) for stage in stages)
    if recipe.sampler_ranks:
        tensors = max(busiest, sampling)
    elif recipe.rollout.release_memory and on_gpu:
        tensors = max(busiest, trainer["weights"] + trainer["optimizer"] + sampling)
    else:  # the two take their activations from one pool, in turn
        tensors = busiest + sampling - min(sampler["activations"], trainer["activations"])
    host = _PROCESS_BYTES + max(_host_share(stage, model) for stage in stages)
    return Memory(trainer, sampler, runtime, tensors + sum(runtime.values()), host)


def estimate_disk(recipe: Recipe, model: Architecture) -> Disk:
    weights = 2 * sum(weight.size for weight in inventory(model).values())
    every = recipe.checkpoint.every or max(recipe.steps, 1)
    saves = 0 if recipe.self_check else -(-recipe.steps // every)
    return Disk(
        checkpoint=weights + _ADAM_BYTES * _trained_parameters(recipe, model),
        checkpoints=min(saves, recipe.checkpoint.keep + 1),
        pretrained=weights if recipe.pretrain.steps else 0,
    )


def _as_pretraining(recipe: Recipe) -> Recipe:
    changes = {"precision": recipe.pretrain.precision, "optimizer": recipe.pretrain.optimizer}
    return recipe.replaced(changes | {"model": Model(), "algorithm": Algorithm()})  # nothing frozen, no KL


def _trained_parameters(recipe: Recipe, model: Architecture) -> int:
    frozen = frozen_weights(recipe, model)
    return sum(weight.size for name, weight in inventory(model).items() if name not in frozen)


def _host_share(recipe: Recipe, model: Architecture) -> float:
    """A save copies a rank's share of Adam to the host. With offload it lives there, beside FP32 gradients."""
    per_parameter = _ADAM_BYTES + 4 if recipe.optimizer.offload else _ADAM_BYTES
    return per_parameter * _trained_parameters(recipe, model) / recipe.trainer_ranks


def _gemm_bytes(choice: Choice, on_gpu: bool) -> float:
    return _PACKED_BYTES[choice.format] if on_gpu and choice.format != "bf16" else 2


def _sampler(recipe: Recipe, model: Architecture, on_gpu: bool) -> dict[str, float]:
    choices = recipe_policy(recipe, model, "rollout").choices.values()
    # A weight arrives whole, and a packed one is copied into the GEMM's layout.
    arriving = max(c.weight.size * _gemm_bytes(c, on_gpu) * (1 if c.format == "bf16" else 2) for c in choices)
    tokens = min(max(PREFILL_TOKENS, recipe.longest_sampled_sequence), recipe.cache_tokens)
    prefill = tokens * 2 * (4 * model.hidden_size + model.top_k * (model.hidden_size + 3 * model.expert_size))
    return {
        "weights": sum(choice.weight.size * _gemm_bytes(choice, on_gpu) for choice in choices),
        "cache": recipe.cache_tokens * model.layers * 2 * model.kv_heads * model.head_size * 2,
        "activations": max(arriving, prefill),
    }


def _largest_stage(recipe: Recipe, model: Architecture, on_gpu: bool) -> dict[str, float]:
    stages = [_trainer(recipe, model, stage, on_gpu) for stage in range(recipe.parallel.pipeline)]
    return max(stages, key=lambda parts: sum(parts.values()))


def _trainer(recipe: Recipe, model: Architecture, stage: int, on_gpu: bool) -> dict[str, float]:
    stages, frozen = recipe.parallel.pipeline, frozen_weights(recipe, model)
    layers = stage_of_each_layer(model.layers, stages, recipe.megatron)
    replicas, sharing_experts = recipe.trainer_ranks // stages, expert_ranks(recipe, model)
    parts = dict.fromkeys(["weights", "gradients", "optimizer"], 0.0)
    trained_layers = set()
    for name, choice in recipe_policy(recipe, model).choices.items():
        weight, is_embedding = choice.weight, name.startswith("embedding")
        is_head_too = is_embedding and model.tied_embeddings and stage == stages - 1
        if weight.stage(layers) != stage and not is_head_too:
            continue
        size = weight.size / (sharing_experts if weight.kind == "routed" else 1)
        # A quantized weight is held as its original, its packed bytes, and those in the GEMM's layout.
        copies = 2 + (_PACKED_BYTES[choice.format] + _gemm_bytes(choice, on_gpu) if choice.format != "bf16" else 0)
        parts["weights"] += size * copies * (2 if recipe.algorithm.kl else 1)
        if name not in frozen:
            trained_layers.add(0 if is_embedding else model.layers if weight.layer is None else weight.layer)
            parts["gradients"] += 4 * size
            parts["optimizer"] += 0 if recipe.optimizer.offload else _ADAM_BYTES * weight.size / replicas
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
    gate_up = 2 * model.experts // expert_ranks(recipe, model) * 2 * model.expert_size * hidden
    backward = gate_up + tokens * 2 * rows * (2 * hidden + model.expert_size)
    logits = 6 * min(tokens * model.vocabulary, 1 << 27) + 2 * model.vocabulary * hidden
    return tokens * kept + max(backward, logits)
