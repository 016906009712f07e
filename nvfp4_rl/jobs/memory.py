"""An estimate of a job's memory and disk space, from the config alone."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.engine.limits import PREFILL_TOKENS
from nvfp4_rl.families.adapters import Factors
from nvfp4_rl.families.block_drafter import DrafterSpec
from nvfp4_rl.families.mixers import PAGE
from nvfp4_rl.families.mtp import head_state, head_weights, names_a_head
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import EMBEDDING, Weight
from nvfp4_rl.families.weights import stage_of_each_layer
from nvfp4_rl.jobs.drafter import drafter_spec
from nvfp4_rl.jobs.nccl_memory import nccl_bytes
from nvfp4_rl.jobs.planning import Plans, cache_tokens, expert_ranks, precision_plans, sampler_limits
from nvfp4_rl.jobs.teacher import TeacherModel, teacher_model
from nvfp4_rl.precision.plan import Choice, PrecisionPlan, cached_states, resolve_head

_CUDA_BYTES = 1.5 * GIB  # the context, kernels, graphs and the allocator's gaps
_PROCESS_BYTES = 4 * GIB  # of the host, for Python and the CUDA libraries
_PACKED_BYTES = {"nvfp4": 0.5 + 1 / 16, "fp8": 1.0}
_ADAM_BYTES = 12  # an FP32 weight and two moments
_PROFILE_BYTES = 2 * 33  # for each input column of a searched expert, as `quant.input_profile` lays them out
_LOOKUP_BYTES = 4 + 64  # for each token of the cache: itself, and its share of the table


@dataclass(frozen=True)
class Memory:
    """Bytes, on the rank that needs most."""

    trainer: dict[str, float]
    sampler: dict[str, float]
    runtime: dict[str, float]  # what is not a tensor
    peak: float  # over the stages, those before RL too
    host: float  # beside a GPU
    base: float  # the part of that which holds an adapter's base


@dataclass(frozen=True)
class Disk:
    """Bytes in `output_dir`."""

    checkpoint: float
    checkpoints: int  # at once: an old one goes only when a new one is whole
    results: float  # of the stages before RL
    carried: float  # one copy, which the checkpoints link to

    @property
    def peak(self) -> float:
        return self.checkpoints * self.checkpoint + self.results + self.carried


@dataclass(frozen=True)
class _Training:
    """What RL and the stages before it differ in."""

    plan: PrecisionPlan
    offload: bool
    micro_batch_tokens: int  # on all the ranks that share one
    frozen: frozenset[str] = frozenset()
    models: int = 1  # 2 with a KL reference of its own
    adapters: Mapping[str, Factors] = field(default_factory=dict)
    drafter: DrafterSpec | None = None
    teacher: TeacherModel | None = None

    def trained_shapes(self, weight: Weight) -> list[tuple[int, ...]]:
        if factors := self.adapters.get(weight.name):
            return [factors.a, factors.b]
        return [] if weight.name in self.frozen else [weight.shape]

    @property
    def trained_sizes(self) -> list[int]:
        return [
            math.prod(shape) for choice in self.plan.choices.values() for shape in self.trained_shapes(choice.weight)
        ]


def estimate_memory(recipe: Recipe, spec: ModelSpec, on_gpu: bool = True, training: bool = True) -> Memory:
    """Without `training`, that of a job which only measures the model."""
    plans = precision_plans(recipe, spec)
    rl = _rl_training(recipe, spec, plans)
    trainer = _largest_stage(recipe, spec, rl, on_gpu)
    base = max(_base_bytes(recipe, spec, rl, stage) for stage in range(recipe.parallel.pipeline)) if on_gpu else 0
    head = _mtp_weights(recipe, spec, plans.sampler, on_gpu)
    sampler = _sampler(recipe, spec, plans.sampler, on_gpu) | _drafting(recipe, rl.drafter)
    sampler |= {"mtp": head + _mtp_cache(recipe, spec)} if head else {}
    runtime = {"cuda": _CUDA_BYTES, "nccl": nccl_bytes(recipe, expert_ranks(recipe, spec))} if on_gpu else {}
    sampling = sum(sampler.values())
    process = _PROCESS_BYTES + head
    if not training:
        originals = 0 if spec.quantized_as else trainer["weights"]  # an export goes straight into the sampler
        peak = originals + sampling + sum(runtime.values())
        return Memory(trainer, sampler, runtime, peak, process + base, base)

    trainings = [_supervised_training(recipe, plans, key) for key in recipe.stages]
    trainings += [] if recipe.only_has_stages else [rl]
    largest = max((_largest_stage(recipe, spec, each, on_gpu) for each in trainings), key=lambda of: sum(of.values()))
    busiest = sum(largest.values())
    if recipe.only_has_stages:
        trainer, sampler, tensors = largest, {}, busiest
    elif recipe.sampler_ranks:
        tensors = max(busiest, sampling)
    elif recipe.rollout.release_memory and on_gpu:
        stays = max(_bytes_while_sampling(recipe, spec, rl, stage) for stage in range(recipe.parallel.pipeline))
        tensors = max(busiest, stays + sampling)
    else:  # the two take their activations from one pool, in turn
        tensors = busiest + sampling - min(sampler["activations"], trainer["activations"])
    offloaded = max(_offloaded_bytes(recipe, spec, each) for each in trainings)
    each_rank = process + base + _profile_bytes(rl.plan.searched) + offloaded
    host = each_rank + (max(map(_host_bytes, trainings)) + _teachers_states(recipe, spec, rl)) / recipe.trainer_ranks
    return Memory(trainer, sampler, runtime, tensors + sum(runtime.values()), host, base)


def estimate_disk(recipe: Recipe, spec: ModelSpec) -> Disk:
    rl = _rl_training(recipe, spec, precision_plans(recipe, spec))
    trained = sum(rl.trained_sizes)
    weights = 2 * sum(choice.weight.size for choice in rl.plan.choices.values())
    policy = (2 * trained if rl.adapters else weights) + _ADAM_BYTES * trained + _profile_bytes(rl.plan.searched)
    every = recipe.checkpoint.every or max(recipe.steps, 1)
    saves = 0 if recipe.self_check else -(-recipe.steps // every)
    return Disk(
        checkpoint=policy + ((2 + _ADAM_BYTES) * rl.drafter.size if rl.drafter else 0),
        checkpoints=min(saves, recipe.checkpoint.keep + 1),
        results=sum(2 * trained if key == "sft" and rl.adapters else weights for key in recipe.stages),
        carried=_mtp_files(recipe, spec) + _vision_files(recipe, spec),
    )


def _rl_training(recipe: Recipe, spec: ModelSpec, plans: Plans) -> _Training:
    models = 2 if recipe.algorithm.kl and not plans.adapters else 1
    offload, tokens = recipe.optimizer.offload, _micro_batch_tokens(recipe)
    drafter, teacher = drafter_spec(recipe, spec), teacher_model(recipe, spec)
    return _Training(plans.trainer, offload, tokens, plans.frozen, models, plans.adapters, drafter, teacher)


def _supervised_training(recipe: Recipe, plans: Plans, key: str) -> _Training:
    stage = recipe.stages[key]
    tokens = _packed_tokens(recipe, stage.batch_size, stage.sequence_length)
    training = _Training(plans.stages[key], stage.optimizer.offload, tokens)
    return replace(training, frozen=plans.frozen, adapters=plans.adapters) if key == "sft" else training


def _teachers_states(recipe: Recipe, spec: ModelSpec, rl: _Training) -> float:
    """Return the host's bytes for a step's responses at full length: on their owners, and where they are trained."""
    width = (rl.teacher.spec if rl.teacher else spec).hidden_size if recipe.algorithm.teacher.path else 0
    return 2 * 2 * width * recipe.rollout.prompts * recipe.rollout.samples * recipe.rollout.max_tokens


def _teachers_weights(recipe: Recipe, policy: ModelSpec, teacher: TeacherModel, stage: int, on_gpu: bool) -> float:
    layout = recipe if teacher.spec is policy else recipe.replaced({"megatron": {}})
    choices = _on_stage(layout, teacher.spec, teacher.plan, stage)
    ranks = expert_ranks(recipe, policy)
    return sum(_local_size(each.weight, each.weight.shape, ranks) * _gemm_bytes(each, on_gpu) for each in choices)


def _host_bytes(training: _Training) -> float:
    """A save copies Adam to the host. With offload it lives there, and the FP32 weights and gradients are pinned."""
    sizes = training.trained_sizes
    if not training.offload:
        return _ADAM_BYTES * sum(sizes)
    return 2 * 4 * sum(sizes) + 2 * 4 * sum(map(_pinned, sizes))


def _profile_bytes(searched: Iterable[Weight]) -> float:
    return _PROFILE_BYTES * sum(math.prod(weight.shape[::2]) for weight in searched)


def _gemm_bytes(choice: Choice, on_gpu: bool) -> float:
    return _PACKED_BYTES[choice.format] if choice.format != "bf16" and (on_gpu or not choice.weight.is_stacked) else 2


def _sampler(recipe: Recipe, spec: ModelSpec, plan: PrecisionPlan, on_gpu: bool) -> dict[str, float]:
    ep_size = recipe.rollout.expert_parallel
    sizes = {c: _local_size(c.weight, c.weight.shape, ep_size) * _gemm_bytes(c, on_gpu) for c in plan.choices.values()}
    # A packed weight is copied into the GEMM's layout, and another rank's share is staged for sending.
    arriving = max(size * (1 if choice.format == "bf16" and ep_size == 1 else 2) for choice, size in sizes.items())
    # More than a pass holds if sequences are long. Without that margin the total falls below a measured peak.
    tokens = min(max(PREFILL_TOKENS, recipe.longest_sampled_sequence), cache_tokens(recipe))
    ffns = {layer.ffn for layer in spec.layers}
    # With expert parallelism, rows are also copied for sending, on arrival, and for their return.
    widest = max(ffn.top_k * ((1 if ep_size == 1 else 3) * spec.hidden_size + 3 * ffn.expert_size) for ffn in ffns)
    prefill = max(tokens * 2 * (4 * spec.hidden_size + widest), _scratch_bytes(spec, tokens))
    cache = sampler_limits(recipe).cache_sizes(spec.states, has_drafter=recipe.rollout.speculation.method != "none")
    exchanged_rows = 0 if ep_size == 1 else ep_size * recipe.rollout.max_batch * spec.ffn.top_k  # the graphs keep these
    return {
        "weights": 0 if recipe.sampler_borrows_weights else sum(sizes.values()),
        "cache": sum(map(cache.bytes_of, cached_states(plan.precision, spec))),
        "activations": max(arriving, prefill) + exchanged_rows * 2 * 3 * spec.hidden_size,
    }


def _mtp_weights(recipe: Recipe, spec: ModelSpec, plan: PrecisionPlan, on_gpu: bool) -> float:
    """A sampler has them on the host too."""
    if recipe.rollout.speculation.method != "mtp":
        return 0
    choices = resolve_head(plan.precision, spec).choices.values()
    ep_size = recipe.rollout.expert_parallel
    return sum(_local_size(c.weight, c.weight.shape, ep_size) * _gemm_bytes(c, on_gpu) for c in choices)


def _mtp_cache(recipe: Recipe, spec: ModelSpec) -> float:
    """One more layer's state, and an output for each page."""
    return cache_tokens(recipe) * (head_state(spec).token_bytes + 2 * spec.hidden_size / PAGE)


def _mtp_files(recipe: Recipe, spec: ModelSpec) -> float:
    """A head may come with copies of the embedding and the output layer. An adapter's stays with its base."""
    is_copied = recipe.model.path and names_a_head(spec) and (recipe.pretrain.steps or not recipe.lora.rank)
    copies = 2 * spec.vocabulary * spec.hidden_size if spec.spelling.head == "last_layers" else 0
    return 2 * (sum(each.size for each in head_weights(spec)) + copies) if is_copied else 0


def _vision_files(recipe: Recipe, spec: ModelSpec) -> float:
    """Its blocks' matrices, which are nearly all of it."""
    vision = spec.config.get("vision_config") or {} if recipe.model.path and not recipe.lora.rank else {}
    depth, hidden, wide = (vision.get(key, 0) for key in ("depth", "hidden_size", "intermediate_size"))
    return 2 * depth * hidden * (4 * hidden + 2 * wide)


def _drafting(recipe: Recipe, drafter: DrafterSpec | None) -> dict[str, float]:
    """Return what drafts add to a sampler."""
    settings, tokens = recipe.rollout.speculation, cache_tokens(recipe)
    if drafter is None:
        return {"lookup": _LOOKUP_BYTES * tokens} if settings.method == "lookup" else {}
    token_bytes = sum(state.token_bytes for state in drafter.states)
    # The projections to keys and values are there twice.
    return {"drafter": 2 * drafter.size + token_bytes * drafter.hidden_size, "drafter_cache": token_bytes * tokens}


def _scratch_bytes(spec: ModelSpec, tokens: int) -> float:
    return max(mixer.scratch_bytes(tokens) for mixer in spec.mixers)


def _largest_stage(recipe: Recipe, spec: ModelSpec, training: _Training, on_gpu: bool) -> dict[str, float]:
    stages = [_trainer(recipe, spec, training, stage, on_gpu) for stage in range(recipe.parallel.pipeline)]
    return max(stages, key=lambda parts: sum(parts.values()))


def _on_stage(recipe: Recipe, spec: ModelSpec, plan: PrecisionPlan, stage: int) -> Iterator[Choice]:
    stages = recipe.parallel.pipeline
    layers = stage_of_each_layer(len(spec.layers), stages, recipe.megatron)
    for name, choice in plan.choices.items():
        is_head_too = name == EMBEDDING and spec.tied_embeddings and stage == stages - 1
        if choice.weight.stage(layers) == stage or is_head_too:
            yield choice


def _local_size(weight: Weight, shape: tuple[int, ...], sharing_experts: int) -> float:
    """Return one rank's share of the weight, or of a factor of its adapter."""
    is_split = weight.is_routed and shape[0] > 1
    return math.prod(shape) / (sharing_experts if is_split else 1)


def _bytes_while_sampling(recipe: Recipe, spec: ModelSpec, training: _Training, stage: int) -> float:
    """Return what a trainer keeps on its GPU with `rollout.release_memory`."""
    parts = _trainer(recipe, spec, training, stage, on_gpu=True)
    released = 0 if recipe.sampler_borrows_weights else _released_experts(recipe, spec, training, stage)
    return sum(parts.values()) - parts["gradients"] - parts["activations"] - released


def _released_experts(recipe: Recipe, spec: ModelSpec, training: _Training, stage: int) -> float:
    """Return the bytes of both quantized copies, of the experts that have no adapter."""
    ranks = expert_ranks(recipe, spec)
    return sum(
        2 * _local_size(choice.weight, choice.weight.shape, ranks) * _PACKED_BYTES[choice.format]
        for choice in _on_stage(recipe, spec, training.plan, stage)
        if choice.format != "bf16" and choice.weight.is_stacked and choice.weight.name not in training.adapters
    )


def _base_bytes(recipe: Recipe, spec: ModelSpec, training: _Training, stage: int) -> float:
    weights = [choice.weight for choice in _on_stage(recipe, spec, training.plan, stage)]
    adapted = [weight for weight in weights if weight.name in training.adapters]
    return 2 * sum(_local_size(weight, weight.shape, expert_ranks(recipe, spec)) for weight in adapted)


def _trainer(recipe: Recipe, spec: ModelSpec, training: _Training, stage: int, on_gpu: bool) -> dict[str, float]:
    replicas = recipe.trainer_ranks // recipe.parallel.pipeline
    sharing_experts = expert_ranks(recipe, spec)
    parts = dict.fromkeys(["weights", "gradients", "optimizer"], 0.0)
    if not on_gpu:
        parts["weights"] = _base_bytes(recipe, spec, training, stage)
    searched = set(training.plan.searched)
    first_trained_layer = None
    for choice in _on_stage(recipe, spec, training.plan, stage):
        weight = choice.weight
        has_adapter = weight.name in training.adapters
        each_value = 2.0
        if choice.format != "bf16":  # its original, its packed bytes, and an expert's again in the GEMM's layout
            each_value = (0 if has_adapter else 2) + _PACKED_BYTES[choice.format]
            each_value += _gemm_bytes(choice, on_gpu) if weight.is_stacked else 0
        if weight in searched:
            each_value += _PROFILE_BYTES / weight.shape[1]
        parts["weights"] += _local_size(weight, weight.shape, sharing_experts) * each_value * training.models
        if not (shapes := training.trained_shapes(weight)):
            continue
        trained = sum(_local_size(weight, shape, sharing_experts) for shape in shapes)
        parts["weights"] += 2 * trained if has_adapter else 0
        parts["gradients"] += 4 * trained
        parts["optimizer"] += 0 if training.offload else _ADAM_BYTES * sum(map(math.prod, shapes)) / replicas
        if first_trained_layer is None:
            outside = 0 if weight.name == EMBEDDING else len(spec.layers)
            first_trained_layer = outside if weight.layer is None else weight.layer
    # Autograd keeps nothing below the first trained layer, and a pipeline has several micro-batches under way.
    layers = len(spec.layers) - (first_trained_layer or 0)
    parts["activations"] = _activations(recipe, spec, layers, training.micro_batch_tokens)
    if training.teacher:
        parts["teacher"] = _teachers_weights(recipe, spec, training.teacher, stage, on_gpu)
    if (drafter := training.drafter) and stage == recipe.parallel.pipeline - 1:
        # It learns between the policy's micro-batches, whose hidden states are kept until then.
        kept = 2 * (len(drafter.taps) + 1) * _micro_batch_tokens(recipe) * spec.hidden_size
        kept += 2 * spec.vocabulary * spec.hidden_size if stage and not spec.tied_embeddings else 0
        parts["activations"] = kept + max(parts["activations"], _drafter_update(recipe, drafter, replicas))
        parts["drafter"] = _ADAM_BYTES * drafter.size / replicas
    return parts


def _drafter_update(recipe: Recipe, drafter: DrafterSpec, replicas: int) -> float:
    """Return what one holds: whole weights and their gradient, attention's operands and mask, and logits."""
    settings, heads = recipe.rollout.speculation, drafter.attention
    tokens = _micro_batch_tokens(recipe)
    rows = min(settings.anchors, tokens) * drafter.block_size
    keys = rows + min(tokens, tokens // settings.updates + recipe.longest_sequence)
    layer = keys * (4 * heads.heads * heads.head_size + 3 * rows) + rows * 2 * 4 * (
        drafter.mlp_size + drafter.hidden_size
    )
    context = keys * 2 * (len(drafter.taps) + 2) * drafter.hidden_size
    logits = 8 * 4 * min(rows * drafter.vocabulary, 1 << 25)
    return (2 + 2 + 4 / replicas) * drafter.size + len(drafter.windows) * layer + context + logits


def _micro_batch_tokens(recipe: Recipe) -> int:
    return _packed_tokens(recipe, recipe.rollout.prompts * recipe.rollout.samples, recipe.longest_sequence)


def _packed_tokens(recipe: Recipe, sequences: int, length: int) -> int:
    return min(max(recipe.trainer.micro_batch_tokens * recipe.parallel.context, length), sequences * length)


def _activations(recipe: Recipe, spec: ModelSpec, layers: int, all_tokens: int) -> float:
    hidden = spec.hidden_size
    tokens = -(-all_tokens // recipe.parallel.context)
    ffn = spec.ffn
    attention = max(mixer.saved_values for mixer in spec.mixers)
    shared = 2.5 * spec.moe.shared.size + hidden if spec.moe and spec.moe.shared else 0
    layer = 2 * (3.3 * hidden + attention + ffn.top_k * (2.5 * ffn.expert_size + hidden) + shared)
    inputs = 0 if recipe.trainer.offload_activations else layers * 2 * hidden
    kept = inputs + layer if recipe.trainer.recompute else layers * layer
    gate_up = 2 * ffn.experts // expert_ranks(recipe, spec) * 2 * ffn.expert_size * hidden
    backward = gate_up + tokens * 2 * ffn.top_k * (2 * hidden + ffn.expert_size)
    logits = 6 * min(tokens * spec.vocabulary, 1 << 27) + 2 * spec.vocabulary * hidden
    gathered = all_tokens * _gathered_bytes(recipe, spec, layers) if recipe.parallel.context > 1 else 0
    return tokens * kept + gathered + max(backward, logits, _scratch_bytes(spec, tokens))


def _gathered_bytes(recipe: Recipe, spec: ModelSpec, layers: int) -> float:
    """Return what each rank of a context group holds for every token of the group: keys, and the last hidden states."""
    keys, gradients = max(mixer.gathered_values for mixer in spec.mixers)
    # They are there as gathered, and again in order. The backward has a key's gradient for each head that reads it.
    kept = keys * (1 if recipe.trainer.recompute else layers)
    return 2 * (1 + 0.5 / recipe.parallel.context) * (kept + max(2 * keys + gradients, 4 * spec.hidden_size))


def _offloaded_bytes(recipe: Recipe, spec: ModelSpec, training: _Training) -> float:
    """A first stage has a micro-batch under way for each stage, and so as many inputs as the model has layers.

    PyTorch keeps pinned blocks by their size, so shorter micro-batches leave up to as much again.
    """
    each = 2 * spec.hidden_size * -(-training.micro_batch_tokens // recipe.parallel.context)
    return 2 * len(spec.layers) * _pinned(each) if recipe.trainer.offload_activations else 0


def _pinned(size: int) -> int:
    return 1 << (size - 1).bit_length()  # PyTorch rounds each pinned block up
