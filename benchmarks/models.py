"""Qwen3-30B-A3B with random weights, in the two configurations that are compared."""

import gc
import json
from collections.abc import Iterator
from typing import Any

import torch

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.paths import SHIPPED
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.distributed.world import World
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.reading import overridden
from nvfp4_rl.families.registry import describe
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.rollout.weight_updates import gather_weights, load_weights

QWEN3 = json.loads((SHIPPED / "models/Qwen/Qwen3-30B-A3B.json").read_text())
FOUR_LAYERS = QWEN3 | {"num_hidden_layers": 4, "vocab_size": 12672}  # the head keeps its share of the work
DEEPSEEK_LAYERS = json.loads((SHIPPED / "models/deepseek-ai/DeepSeek-V3.json").read_text()) | {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 0,
    "vocab_size": 8448,
}
QWEN3_8B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}
FLAGSHIP = load_recipe("qwen3_moe_nvfp4_rl.yaml").precision


def blueprint(world: World, config: dict[str, Any], precision: Precision) -> Blueprint:
    """Quantized models are exact. BF16 is not, so that it has the fastest kernels."""
    spec = describe(config)
    return Blueprint(spec, resolve(precision, spec), world.device, exact=precision != BF16)


def spread_routing(embedding: torch.Tensor) -> None:
    """With small embeddings, random layers give all tokens nearly the same state and the same experts."""
    embedding.data.normal_()


def random_model(world: World, config: dict[str, Any], precision: Precision) -> LanguageModel:
    model = LanguageModel(blueprint(world, config, precision), world.pg_collection)
    model.initialize(seed=0)
    spread_routing(model.embedding.word_embeddings.weight)
    model.refresh()
    return model


def full_sampler(
    world: World, precision: Precision, limits: Limits, config: dict[str, Any] = QWEN3, **options: Any
) -> Sampler:
    """Each layer holds its own copy of one of a few random layers, since no trainer of that size fits."""
    sampler = Sampler(blueprint(world, config, precision), world.alone, limits, **options)
    with sampler.updating(version=0) as model:
        mixers = [layer.mixer for layer in model.blueprint.spec.layers]
        few = overridden(config, {"num_hidden_layers": 1 + max(map(mixers.index, mixers))})  # of every kind
        load_weights(model, repeated_weights(random_model(world, few, BF16), model))
    return sampler


def repeated_weights(few_layers: LanguageModel, target: LanguageModel) -> Iterator[tuple[str, list[torch.Tensor]]]:
    plan = target.blueprint.plan
    small = few_layers.blueprint.spec
    versions = {
        format: dict(gather_weights(few_layers, resolve(Precision(experts=format), small)))
        for format in {choice.stored_format for choice in plan.choices.values()}
    }
    for name, choice in plan.choices.items():
        layer = choice.weight.layer or 0
        yield (
            name,
            versions[choice.stored_format][name.replace(f".layers.{layer}.", f".layers.{layer % len(small.layers)}.")],
        )


def random_tokens(count: int, config: dict[str, Any]) -> list[int]:
    return torch.randint(config["vocab_size"], (count,)).tolist()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
