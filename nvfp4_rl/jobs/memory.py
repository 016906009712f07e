"""An estimate of a job's memory and disk space, from the config alone."""

import math
from dataclasses import dataclass

from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.recipe import PREFILL_TOKENS, Recipe
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weights import EMBEDDING, stage_of_each_layer, weights_of
from nvfp4_rl.jobs.planning import expert_ranks, precision_plans
from nvfp4_rl.precision.plan import Choice, PrecisionPlan, frozen_weights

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


@dataclass(frozen=True)
class _Training:
    """What RL and pretraining differ in."""

    plan: PrecisionPlan
    offload: bool
    frozen: frozenset[str] = frozenset()
    models: int = 1  # 2 with a KL reference

    @property
    def trained_parameters(self) -> int:
        return sum(choice.weight.size for name, choice in self.plan.choices.items() if name not in self.frozen)


def estimate_memory(recipe: Recipe, spec: ModelSpec, on_gpu: bool = True, training: bool = True) -> Memory:
    """Without `training`, that of a job which only measures the model."""
    plans = precision_plans(recipe, spec)
    rl = _Training(plans.trainer, recipe.optimizer.offload, plans.frozen, models=2 if recipe.algorithm.kl else 1)
    trainer = _largest_stage(recipe, spec, rl, on_gpu)
    sampler = _sampler(recipe, spec, plans.sampler, on_gpu)
    runtime = {"cuda": _CUDA_BYTES, "nccl": NCCL_BYTES if recipe.launch.world_size > 1 else 0} if on_gpu else {}
    sampling = sum(sampler.values())
    if not training:
        return Memory(trainer, sampler, runtime, trainer["weights"] + sampling + sum(runtime.values()), _PROCESS_BYTES)

    trainings = [rl]
    if recipe.pretrain.steps:
        trainings.append(_Training(plans.pretraining, recipe.pretrain.optimizer.offload))
    busiest = max(sum(_largest_stage(recipe, spec, each, on_gpu).values()) for each in trainings)
    if recipe.sampler_ranks:
        tensors = max(busiest, sampling)
    elif recipe.rollout.release_memory and on_gpu:
        tensors = max(busiest, trainer["weights"] + trainer["optimizer"] + sampling)
    else:  # the two take their activations from one pool, in turn
        tensors = busiest + sampling - min(sampler["activations"], trainer["activations"])
    host = _PROCESS_BYTES + max(map(_host_bytes, trainings)) / recipe.trainer_ranks
    return Memory(trainer, sampler, runtime, tensors + sum(runtime.values()), host)


def estimate_disk(recipe: Recipe, spec: ModelSpec) -> Disk:
    sizes = {name: weight.size for name, weight in weights_of(spec).items()}
    frozen = frozen_weights(recipe.model.freeze, spec)
    weights = 2 * sum(sizes.values())
    every = recipe.checkpoint.every or max(recipe.steps, 1)
    saves = 0 if recipe.self_check else -(-recipe.steps // every)
    return Disk(
        checkpoint=weights + _ADAM_BYTES * sum(size for name, size in sizes.items() if name not in frozen),
        checkpoints=min(saves, recipe.checkpoint.keep + 1),
        pretrained=weights if recipe.pretrain.steps else 0,
    )


def _host_bytes(training: _Training) -> float:
    """A save copies Adam to the host. With offload it lives there, and the FP32 weights and gradients are pinned."""
    if not training.offload:
        return _ADAM_BYTES * training.trained_parameters
    sizes = [choice.weight.size for name, choice in training.plan.choices.items() if name not in training.frozen]
    pinned = sum(2 ** math.ceil(math.log2(size)) for size in sizes)  # PyTorch rounds each pinned block up
    return 2 * 4 * sum(sizes) + 2 * 4 * pinned


def _gemm_bytes(choice: Choice, on_gpu: bool) -> float:
    return _PACKED_BYTES[choice.format] if on_gpu and choice.format != "bf16" else 2


def _sampler(recipe: Recipe, spec: ModelSpec, plan: PrecisionPlan, on_gpu: bool) -> dict[str, float]:
    choices = plan.choices.values()
    # A weight arrives whole, and a packed one is copied into the GEMM's layout.
    arriving = max(c.weight.size * _gemm_bytes(c, on_gpu) * (1 if c.format == "bf16" else 2) for c in choices)
    # More than a pass holds if sequences are long. Without that margin the total falls below a measured peak.
    tokens = min(max(PREFILL_TOKENS, recipe.longest_sampled_sequence), recipe.cache_tokens)
    prefill = tokens * 2 * (4 * spec.hidden_size + spec.moe.top_k * (spec.hidden_size + 3 * spec.moe.expert_size))
    return {
        "weights": sum(choice.weight.size * _gemm_bytes(choice, on_gpu) for choice in choices),
        "cache": recipe.cache_tokens * len(spec.layers) * 2 * spec.attention.kv_heads * spec.attention.head_size * 2,
        "activations": max(arriving, prefill),
    }


def _largest_stage(recipe: Recipe, spec: ModelSpec, training: _Training, on_gpu: bool) -> dict[str, float]:
    stages = [_trainer(recipe, spec, training, stage, on_gpu) for stage in range(recipe.parallel.pipeline)]
    return max(stages, key=lambda parts: sum(parts.values()))


def _trainer(recipe: Recipe, spec: ModelSpec, training: _Training, stage: int, on_gpu: bool) -> dict[str, float]:
    stages = recipe.parallel.pipeline
    layers = stage_of_each_layer(len(spec.layers), stages, recipe.megatron)
    replicas = recipe.trainer_ranks // stages
    sharing_experts = expert_ranks(recipe, spec)
    parts = dict.fromkeys(["weights", "gradients", "optimizer"], 0.0)
    first_trained_layer = None
    for name, choice in training.plan.choices.items():
        weight = choice.weight
        is_head_too = name == EMBEDDING and spec.tied_embeddings and stage == stages - 1
        if weight.stage(layers) != stage and not is_head_too:
            continue
        size = weight.size / (sharing_experts if weight.kind == "routed" else 1)
        # A quantized weight is held as its original, its packed bytes, and those in the GEMM's layout.
        copies = 2 + (_PACKED_BYTES[choice.format] + _gemm_bytes(choice, on_gpu) if choice.format != "bf16" else 0)
        parts["weights"] += size * copies * training.models
        if name in training.frozen:
            continue
        parts["gradients"] += 4 * size
        parts["optimizer"] += 0 if training.offload else _ADAM_BYTES * weight.size / replicas
        if first_trained_layer is None:
            outside = 0 if name == EMBEDDING else len(layers)
            first_trained_layer = outside if weight.layer is None else weight.layer
    # Autograd keeps nothing below the first trained layer, and a pipeline has several micro-batches under way.
    return parts | {"activations": _activations(recipe, spec, len(layers) - (first_trained_layer or 0))}


def _activations(recipe: Recipe, spec: ModelSpec, layers: int) -> float:
    step_tokens = recipe.rollout.prompts * recipe.rollout.samples * recipe.longest_sequence
    tokens = min(max(recipe.trainer.micro_batch_tokens, recipe.longest_sequence), step_tokens)
    hidden = spec.hidden_size
    moe = spec.moe
    attention = (3 * spec.attention.heads + 4 * spec.attention.kv_heads) * spec.attention.head_size
    layer = 2 * (3.3 * hidden + attention + moe.top_k * (2.5 * moe.expert_size + hidden))
    kept = layers * 2 * hidden + layer if recipe.trainer.recompute else layers * layer
    gate_up = 2 * moe.experts // expert_ranks(recipe, spec) * 2 * moe.expert_size * hidden
    backward = gate_up + tokens * 2 * moe.top_k * (2 * hidden + moe.expert_size)
    logits = 6 * min(tokens * spec.vocabulary, 1 << 27) + 2 * spec.vocabulary * hidden
    return tokens * kept + max(backward, logits)
