"""All that can be found wrong before anything large is downloaded or started."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from nvfp4_rl.checkpoint.run_folder import check_ownership
from nvfp4_rl.checkpoint.saved import latest_of_any_stage
from nvfp4_rl.checkpoint.stages import STAGES
from nvfp4_rl.config.algorithm import LOSSES, TEACHER, UNQUANTIZED
from nvfp4_rl.config.data import GENERATED
from nvfp4_rl.config.paths import hub_inputs, local_inputs, revision_keys
from nvfp4_rl.config.precision import BF16
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.problems import check_columns
from nvfp4_rl.data.sets import local_sets, scorings_of
from nvfp4_rl.envs.workers.fork_server import Inspection, inspect_functions
from nvfp4_rl.errors import UserError
from nvfp4_rl.families.loading import check_typed_keys
from nvfp4_rl.families.mixers import GroupedAttention
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.doubtful_settings import warn_of_doubtful_settings
from nvfp4_rl.jobs.drafter import check_drafter_trains, drafter_spec
from nvfp4_rl.jobs.planning import cache_tokens, expert_ranks, model_spec, precision_plans
from nvfp4_rl.jobs.resuming import resumable
from nvfp4_rl.jobs.teacher import check_teacher


def check_without_a_model(recipe: Recipe, training: bool) -> None:
    """Find the common mistakes in a second, before torch and transformers are imported."""
    check_settings(recipe)
    if training:
        check_has_work(recipe)
    saved = latest_of_any_stage(Path(recipe.output_dir))
    if training and saved and recipe.parallel.expert != "auto":  # which the model decides
        check_ownership(Path(recipe.output_dir), local_inputs(recipe))
        resumable(recipe)
    if not (training or saved or recipe.model.path):
        raise no_weights(recipe)
    if saved is None:  # a run has read its data before, perhaps as an earlier release did
        with _quietly():
            signatures = inspect_rewards(recipe).signatures
            for source, label_policy, evaluating in local_sets(recipe.data, recipe.eval.environment_kwargs, signatures):
                check_columns(source, label_policy, evaluating)


def check_has_work(recipe: Recipe) -> None:
    if recipe.is_for_own_loop:
        return
    if not recipe.steps and not recipe.stages:
        problem = "there is nothing to do. Set it, or sft.steps. To measure a model, use `nvfp4-rl eval`."
        raise recipe.error("steps", problem)
    if recipe.data.path is None and not recipe.only_has_stages:
        raise recipe.error("data.path", "RL and its evaluations need problems, and the recipe names none.")
    if recipe.only_has_stages and recipe.rollout.max_staleness:
        raise recipe.error("rollout.max_staleness", "without RL there is nothing to sample. Set it to 0.")
    algorithm = recipe.algorithm
    if recipe.steps and not (recipe.data.has_rewards or algorithm.teacher.path or _has_hooks(recipe)):
        raise recipe.error("data.reward", f"with no reward and no {TEACHER} there is nothing to learn from.")


def check_has_problems(recipe: Recipe) -> None:
    if not (recipe.data.path or recipe.data.eval_path):
        raise recipe.error("data.path", "this needs problems, and the recipe names none.")


def _has_hooks(recipe: Recipe) -> bool:
    return bool(recipe.algorithm.advantage) or recipe.algorithm.loss not in LOSSES


def inspect_rewards(recipe: Recipe) -> Inspection:
    """Check the recipe's rewards and environments. The first call imports them in another process."""
    return inspect_functions(scorings_of(recipe.data, recipe.eval.environment_kwargs), recipe.data.timeout)


def no_weights(recipe: Recipe) -> UserError:
    return recipe.error("output_dir", f"{recipe.output_dir} has no checkpoint, and there is no model.path.")


@contextmanager
def _quietly() -> Iterator[None]:
    """The job reads the data again, and warns then."""
    readers = logging.getLogger("nvfp4_rl.data")
    readers.setLevel(logging.ERROR)
    try:
        yield
    finally:
        readers.setLevel(logging.NOTSET)


def check_recipe(recipe: Recipe, takes_exports: bool = False) -> ModelSpec:
    spec = checked_spec(recipe)
    check_model(recipe, spec, takes_exports)
    return spec


def checked_spec(recipe: Recipe) -> ModelSpec:
    check_settings(recipe)
    warn_of_doubtful_settings(recipe)
    inspect_rewards(recipe)
    if _has_hooks(recipe):
        from nvfp4_rl.jobs.hooks import load_hooks  # slow: it imports torch

        load_hooks(recipe.algorithm)
    if recipe.megatron:
        from nvfp4_rl.train.megatron_settings import megatron_settings  # slow: it imports Megatron

        megatron_settings(recipe.megatron)
    spec = model_spec(recipe)
    if recipe.model.config and not latest_of_any_stage(Path(recipe.output_dir)):  # a run goes on as it began
        check_typed_keys(recipe.model.config, spec)
    return spec


def check_settings(recipe: Recipe) -> None:
    """The checks that need no file."""
    _check_sources(recipe)
    _check_sets(recipe)
    _check_layout(recipe)
    _check_exactness(recipe)
    _check_algorithm(recipe)
    _check_hooks_and_teacher(recipe)
    _check_adapter(recipe)
    _check_spec(recipe)


def _check_sources(recipe: Recipe) -> None:
    if recipe.model.path is None and recipe.model.tokenizer is None:
        raise recipe.error("model", "needs 'path', or 'config' and 'tokenizer' for a model that starts at random.")
    for stage in STAGES:
        if stage.key in recipe.stages and recipe.value(stage.data_key) is None:
            raise recipe.error(stage.data_key, f"{stage.title} needs data: files, or {' or '.join(GENERATED)}.")
    if recipe.sft.data and not (recipe.sft.steps or recipe.sets("sft.steps")):
        raise recipe.error("sft.data", "SFT also needs sft.steps. Set that, or set it to 0 to leave the stage out.")
    for key, revision_key in revision_keys(recipe).items():
        if recipe.value(revision_key) and key not in hub_inputs(recipe):
            raise recipe.error(revision_key, f"applies only to a hub name in {key}. Set it to null.")


def _check_sets(recipe: Recipe) -> None:
    data = recipe.data
    for source in data.training_sets().values():
        if source.samples:
            raise recipe.error(source.key("samples"), "is for evaluation sets. In training, rollout.samples decides.")
    trained = [(source.reward, source.environment) for source in data.training_sets().values()]
    for source in data.evaluation_sets().values():
        inherits = trained and source.key("reward") == ("data", "reward")
        if inherits and (source.reward, source.environment) not in trained:
            problem = f"no training set is scored by {source.environment or source.reward}, which this set would be"
            ways = "Give it a `reward` of its own, or a training set's name, as in {NAME: {path: FILE}}"
            raise recipe.error(source.key("path"), f"{problem}. {ways}.")
        if source.weight:
            raise recipe.error(source.key("weight"), "is for training sets. Evaluation sets all count the same.")
    for prefix in ("", "eval_"):
        if getattr(data, f"{prefix}split") and not isinstance(getattr(data, f"{prefix}path"), str):
            problem = f"applies only to a single data.{prefix}path. Give each named set its own `split`."
            raise recipe.error(f"data.{prefix}split", problem)
    if recipe.checkpoint.keep_best and not recipe.eval.every:
        raise recipe.error("checkpoint.keep_best", "needs evaluations to choose by. Set eval.every.")


def _check_layout(recipe: Recipe) -> None:
    launch = recipe.launch
    layout = recipe.parallel
    if recipe.sampler_ranks >= launch.world_size:
        raise recipe.error(
            "rollout.sampler_ranks",
            f"overlap needs at least one rank to train, and the job has {launch.world_size} in all. "
            "Raise launch.processes, or set this to 0, so that each rank samples and trains in turn.",
        )
    if recipe.rollout.keep_cache and not recipe.rollout.max_staleness:
        problem = "no sequence outlasts an update, since rollout.max_staleness is 0. Set it to false."
        raise recipe.error("rollout.keep_cache", problem)
    if recipe.rollout.keep_cache and recipe.rollout.release_memory and not recipe.sampler_ranks:
        raise recipe.error("rollout.keep_cache", "rollout.release_memory frees the cache. Set one of the two to false.")
    expert = 1 if layout.expert == "auto" else layout.expert
    if recipe.trainer_ranks % (expert * layout.pipeline):
        raise recipe.error(
            "parallel.expert" if expert > 1 else "parallel.pipeline",
            f"expert {expert} x pipeline {layout.pipeline} needs a multiple of "
            f"{expert * layout.pipeline} training ranks, and launch.nodes x launch.processes gives "
            f"{recipe.trainer_ranks}.",
        )
    if (stage := recipe.trainer_ranks // layout.pipeline) % layout.context:
        raise recipe.error("parallel.context", f"must divide the training ranks of each pipeline stage, {stage}.")
    if recipe.trainer.offload_activations and not recipe.trainer.recompute:
        raise recipe.error("trainer.offload_activations", "moves what trainer.recompute keeps. Set that to true.")
    _check_sampler_groups(recipe)
    if recipe.rollout.prompts_in_flight < recipe.rollout.prompts:
        raise recipe.error("rollout.max_in_flight", f"must be at least rollout.prompts, {recipe.rollout.prompts}.")
    if cache_tokens(recipe) < (longest := recipe.longest_sampled_sequence):
        whose = " of an evaluation" if longest > recipe.longest_sequence else ""
        raise recipe.error("rollout.cache_tokens", f"must hold the longest sequence{whose}, {longest} tokens.")


def _check_sampler_groups(recipe: Recipe) -> None:
    rollout = recipe.rollout
    if recipe.samplers % rollout.expert_parallel:
        raise recipe.error(
            "rollout.expert_parallel", f"must divide the number of ranks that sample, {recipe.samplers}."
        )
    if rollout.expert_parallel > 1 and recipe.scales_activations_by_tensor:
        raise recipe.error("rollout.expert_parallel", "needs activation_scale: token, or padding would set the scale.")


def _check_exactness(recipe: Recipe) -> None:
    if not recipe.rollout.exact:
        return
    way_out = "Or set rollout.exact=false."
    if recipe.precision.activation_scale == "tensor":
        raise recipe.error(
            "precision.activation_scale",
            "a per-tensor scale makes a token depend on its batch and on later tokens, so sampler and trainer "
            f"cannot agree. Set it to token. {way_out}",
        )
    if recipe.trainer.spec == "transformer_engine":
        raise recipe.error("trainer.spec", f"stock layers differ from the sampler's in rounding. Remove it. {way_out}")
    if recipe.rollout.precision not in (None, recipe.precision):
        raise recipe.error("rollout.precision", f"a sampler with its own policy cannot be exact. Remove it. {way_out}")


def _check_algorithm(recipe: Recipe) -> None:
    algorithm = recipe.algorithm
    rollout = recipe.rollout
    compares = (
        recipe.takes_rl_steps and algorithm.name == "grpo" and recipe.data.has_rewards and not algorithm.advantage
    )
    if rollout.samples < 2 and (compares or algorithm.drop_uniform_groups):
        raise recipe.error("rollout.samples", "comparing the samples of a prompt needs at least 2 of them.")
    if algorithm.mini_batches > rollout.prompts:
        raise recipe.error("algorithm.mini_batches", f"each needs a prompt, and rollout.prompts is {rollout.prompts}.")
    if algorithm.overlong_tokens > rollout.max_tokens:
        raise recipe.error("algorithm.overlong_tokens", f"is more than rollout.max_tokens, {rollout.max_tokens}.")


def _check_hooks_and_teacher(recipe: Recipe) -> None:
    algorithm = recipe.algorithm
    if algorithm.advantage and algorithm.name == "ppo":
        raise recipe.error(
            "algorithm.advantage", "PPO takes its advantages from the value head. Use algorithm.name=grpo."
        )
    if algorithm.loss not in LOSSES and algorithm.ratio == "sequence":
        raise recipe.error(
            "algorithm.ratio", "a loss of your own computes its ratio itself, from the column `sequence`."
        )
    if algorithm.teacher.path == UNQUANTIZED and algorithm.teacher.precision != BF16:
        raise recipe.error("algorithm.teacher.precision", "the teacher `unquantized` is BF16. Remove this.")
    for key in ("algorithm.drop_uniform_groups", "algorithm.retire_after"):
        if recipe.value(key) and recipe.data.path and not recipe.data.has_rewards:
            raise recipe.error(key, "needs a reward, and data.reward is none.")


def _check_adapter(recipe: Recipe) -> None:
    if not recipe.lora.rank:
        return
    for key in ("precision.backward", "sft.precision.backward"):
        if recipe.value(key) != "dequantized":
            problem = "an adapter needs 'dequantized': the others read the BF16 weights, which it leaves on the host."
            raise recipe.error(key, problem)
    if recipe.trainer.spec == "transformer_engine":
        raise recipe.error("lora.rank", "needs trainer.spec=nvfp4_rl.")
    if recipe.self_check:
        raise recipe.error("lora.rank", "the self-check compares the gradients of whole weights. Set it to 0.")


def _check_spec(recipe: Recipe) -> None:
    if recipe.trainer.spec != "transformer_engine":
        return
    for key in ("rollout.replay_routing", "self_check", "trainer.offload_activations"):
        if recipe.value(key):
            raise recipe.error(key, "needs trainer.spec=nvfp4_rl.")
    if recipe.parallel.context > 1:
        raise recipe.error("parallel.context", "needs trainer.spec=nvfp4_rl.")
    for section, name in product(("", *(f"{stage}." for stage in recipe.stages)), ("attention", "cache")):
        if recipe.value(key := f"{section}precision.{name}") != "bf16":
            raise recipe.error(key, "fp8 needs trainer.spec=nvfp4_rl.")


def check_model(recipe: Recipe, spec: ModelSpec, takes_exports: bool = False) -> None:
    """Whether the recipe can run this model. Only evaluation `takes_exports` in NVFP4."""
    if spec.quantized_as and not (takes_exports and spec.quantized_as in ("modelopt", "compressed-tensors")):
        problem = "this checkpoint is already quantized. Training needs the BF16 original, or block FP8."
        raise recipe.error("model.path", problem)
    if spec.quantized_as and recipe.lora.rank:
        raise recipe.error("lora.rank", "an NVFP4 export has its adapter merged. Set it to 0.")
    if recipe.trainer.spec == "transformer_engine":
        if spec.family != "qwen3_moe":
            raise recipe.error("trainer.spec", f"this spec is mapped only for qwen3_moe, not {spec.family}.")
        if any(isinstance(mixer, GroupedAttention) and mixer.window for mixer in spec.mixers):
            raise recipe.error("trainer.spec", "this spec is not mapped for a sliding window.")
        if spec.rope.scaled_frequencies:
            raise recipe.error("trainer.spec", "this spec is not mapped for a scaled rotary embedding.")
    spreads = {"rollout.expert_parallel": recipe.rollout.expert_parallel, "parallel.expert": expert_ranks(recipe, spec)}
    for key, ranks in spreads.items():
        if not spec.moe and ranks > 1:
            raise recipe.error(key, "a dense model has no experts to spread. Set it to 1.")
        if spec.ffn.experts % ranks:
            raise recipe.error(key, f"must divide the model's {spec.ffn.experts} experts.")
    if not spec.can_be_shared_by(recipe.parallel.context):
        raise recipe.error("parallel.context", "must divide the model's linear_num_key_heads.")
    if not spec.moe and recipe.rollout.replay_routing:
        raise recipe.error("rollout.replay_routing", "a dense model has no routing to replay.")
    ends = [count for key, count in recipe.megatron.items() if key.startswith("num_layers_in_") and count is not None]
    layers = len(spec.layers) - sum(ends)
    stages = recipe.parallel.pipeline - len(ends)
    if not (0 < stages <= layers and layers % stages == 0) and (layers, stages) != (0, 0):
        beside = " that are left beside the first and last stage's" if ends else ""
        raise recipe.error("parallel.pipeline", f"must divide the model's {layers} layers{beside}.")
    longest_key = "rollout.max_episode_tokens" if recipe.rollout.max_episode_tokens else "rollout.max_tokens"
    lengths = {longest_key: recipe.longest_sequence, "eval.max_tokens": recipe.longest_eval_sequence}
    if recipe.only_has_stages:
        lengths = {}
    if recipe.pretrain.steps and recipe.pretrain.data not in GENERATED:
        lengths["pretrain.sequence_length"] = recipe.pretrain.sequence_length
    for key, length in lengths.items():
        if length > spec.max_positions:
            problem = f"sequences reach {length} tokens, and the model has {spec.max_positions} positions."
            raise recipe.error(key, problem + _how_to_extend(spec, length))
    if recipe.lora.rank > (narrowest := min(spec.hidden_size, spec.ffn.expert_size)):
        raise recipe.error("lora.rank", f"is more than {narrowest}, the rank of an expert's whole matrix.")
    if recipe.rollout.speculation.method == "mtp":
        from nvfp4_rl.jobs.mtp import check_mtp  # slow: it imports Megatron

        check_mtp(recipe, spec)
    precision_plans(recipe, spec)
    check_teacher(recipe, spec)
    if drafter := drafter_spec(recipe, spec):
        check_drafter_trains(recipe, spec, drafter)


def _how_to_extend(spec: ModelSpec, length: int) -> str:
    if spec.rope.scaled_frequencies:
        return ""
    # Qwen3's configs add 8,192 positions for a prompt to the 32,768 that it was trained on.
    trained = 32768 if spec.family.startswith("qwen3") and spec.max_positions == 40960 else spec.max_positions
    yarn = f"rope_type: yarn, factor: {-(-length // trained)}, original_max_position_embeddings: {trained}"
    return f" YaRN extends it: 'model.config.rope_scaling={{{yarn}, rope_theta: {spec.rope.theta:.0f}}}'"
