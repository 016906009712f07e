"""Building a recipe's parts on one rank."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from nvfp4_rl.config.architecture import Architecture, hub_download, recipe_architecture
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.errors import UserError
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.huggingface import load_huggingface
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.megatron_checkpoint import is_megatron_checkpoint, load_megatron
from nvfp4_rl.model.parallel import World
from nvfp4_rl.precision.policy import recipe_policy
from nvfp4_rl.rollout.episodes import Player
from nvfp4_rl.rollout.sampler import Limits, Sampler
from nvfp4_rl.tasks.chat import Chat, byte_tokenizer
from nvfp4_rl.tasks.task import load_environment
from nvfp4_rl.train.megatron_settings import MegatronSettings, megatron_settings
from nvfp4_rl.train.stopping import StopSignal

_TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


@dataclass
class Workbench:
    recipe: Recipe
    world: World
    stop: StopSignal

    @cached_property
    def architecture(self) -> Architecture:
        return recipe_architecture(self.recipe)

    @cached_property
    def megatron(self) -> MegatronSettings:
        return megatron_settings(self.recipe)

    @cached_property
    def source(self) -> Path | None:
        """The folder of `model.path`."""
        path = self.recipe.model.path
        return None if path is None else self._folder("model.path", path, ["*.json", "model*.safetensors"])

    @cached_property
    def chat(self) -> Chat:
        recipe = self.recipe
        key, name = (
            ("model.tokenizer", recipe.model.tokenizer) if recipe.model.tokenizer else ("model.path", recipe.model.path)
        )
        stop_tokens = {*recipe.rollout.stop_tokens, *_as_list(self.architecture.config.get("eos_token_id"))}
        generation: dict[str, Any] = {}
        if name == "bytes":
            tokenizer = byte_tokenizer()
        else:
            folder = self._folder(key, str(name), _TOKENIZER_FILES)
            if not any(folder.glob("tokenizer*")):
                raise recipe.error(key, f"{name} has no tokenizer. Name one in model.tokenizer.")
            tokenizer = AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)
            if (file := folder / "generation_config.json").exists():
                generation = json.loads(file.read_text())
        if len(tokenizer) > self.architecture.vocabulary:
            raise recipe.error(
                key, f"the tokenizer has {len(tokenizer)} tokens, and vocab_size is {self.architecture.vocabulary}."
            )
        if recipe.data.chat_template and tokenizer.chat_template is None:
            raise recipe.error(key, "the tokenizer has no chat template. For plain text set data.chat_template=false.")
        stop_tokens.update(_as_list(tokenizer.eos_token_id), _as_list(generation.get("eos_token_id")))
        template = recipe.data.chat_template, recipe.data.chat_template_kwargs
        return Chat(tokenizer, frozenset(stop_tokens), *template, generation)

    def blueprint(self, stage: str) -> Blueprint:
        recipe = self.recipe
        policy = recipe_policy(recipe, self.architecture, stage)
        exact = recipe.rollout.exact and stage != "pretrain"
        return Blueprint(self.architecture, policy, self.world.device, exact, recipe.trainer.recompute)

    def model(self, stage: str, weights: Path | None, **options: Any) -> LanguageModel:
        """Build this rank's part of a stage's model, with the weights in a folder or with random ones."""
        build = LanguageModel
        if stage == "trainer" and self.recipe.trainer.spec == "transformer_engine":
            from nvfp4_rl.model.te_model import TELanguageModel

            build = TELanguageModel
        model = build(replace(self.blueprint(stage), **options), self.world.groups, self.megatron.transformer)
        if weights is None:
            model.initialize(self.recipe.seed)
        elif is_megatron_checkpoint(weights):
            load_megatron(model, weights)
        else:
            load_huggingface(model, weights)
        return model

    def frozen_model(self, stage: str, weights: Path | None) -> LanguageModel:
        model = self.model(stage, weights).requires_grad_(False)
        model.requantize()
        return model

    def player(self) -> Player:
        recipe, rollout = self.recipe, self.recipe.rollout
        limits = Limits(rollout.max_batch, recipe.longest_sequence, recipe.cache_tokens)
        sampler = Sampler(
            self.blueprint("rollout"),
            self.world.alone,
            limits,
            rollout.replay_routing and not rollout.exact,
            rollout.release_memory,
        )
        environments = {evaluating: load_environment(recipe, evaluating) for evaluating in (False, True)}
        return Player(sampler, self.chat, environments, rollout.max_tokens)

    def _folder(self, key: str, name: str, patterns: list[str]) -> Path:
        try:
            return Path(name) if Path(name).is_absolute() else hub_download(name, patterns)
        except UserError as error:
            raise self.recipe.error(key, str(error)) from None


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
