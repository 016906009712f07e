"""Building a recipe's parts on one rank."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nvfp4_rl.config.architecture import Architecture, recipe_architecture
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.huggingface import load_huggingface
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.megatron_checkpoint import is_megatron_checkpoint, load_megatron
from nvfp4_rl.model.parallel import World
from nvfp4_rl.precision.policy import frozen_weights, recipe_policy
from nvfp4_rl.rollout.episodes import Player, Rules
from nvfp4_rl.rollout.sampler import Limits, Sampler
from nvfp4_rl.tasks.chat import Chat
from nvfp4_rl.tasks.task import load_environment
from nvfp4_rl.train.checkpoint_files import verify_weights
from nvfp4_rl.train.inputs import load_chat, model_folder
from nvfp4_rl.train.megatron_settings import MegatronSettings, megatron_settings
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.stopping import StopSignal
from nvfp4_rl.train.trainer import Trainer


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
        return model_folder(self.recipe)

    @cached_property
    def chat(self) -> Chat:
        return load_chat(self.recipe, self.architecture)

    @cached_property
    def frozen(self) -> frozenset[str]:
        """The names of the weights that RL leaves alone."""
        return frozenset(frozen_weights(self.recipe, self.architecture))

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
            verify_weights(weights, self.world)
            load_megatron(model, weights)
        else:
            load_huggingface(model, weights)
        return model

    def frozen_model(self, stage: str, weights: Path | None) -> LanguageModel:
        model = self.model(stage, weights).requires_grad_(False)
        model.requantize()
        return model

    def rl_trainer(self, weights: Path | None, passes: type[Passes] = Passes) -> Trainer:
        recipe = self.recipe
        model = self.model("trainer", weights, value_head=recipe.algorithm.name == "ppo")
        for weight, module in model.holders():
            module.weight.requires_grad_(weight.name not in self.frozen)
        runner = passes(self.world, recipe.trainer.micro_batch_tokens, recipe.rollout.temperature)
        return Trainer(model, runner, recipe.optimizer, self.megatron, recipe.algorithm.value.lr)

    def sampler(self) -> Sampler:
        recipe, rollout = self.recipe, self.recipe.rollout
        return Sampler(
            self.blueprint("rollout"),
            self.world.alone,
            Limits(rollout.max_batch, recipe.longest_sampled_sequence, recipe.cache_tokens),
            record_routes=rollout.replay_routing and not rollout.exact,
            releasable=rollout.release_memory,
        )

    def player(self) -> Player:
        recipe = self.recipe
        training = Rules(load_environment(recipe), recipe.rollout.max_tokens, recipe.longest_sequence)
        evaluation = Rules(
            load_environment(recipe, evaluating=True),
            recipe.eval.max_tokens or recipe.rollout.max_tokens,
            recipe.longest_eval_sequence,
        )
        return Player(self.sampler(), self.chat, {False: training, True: evaluation})
