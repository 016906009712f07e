"""What a command that does not train leaves out of a recipe. Those parts need not fit, and their files may be gone."""

from typing import Literal

from nvfp4_rl.config.data import Data
from nvfp4_rl.config.recipe import Recipe

type Use = Literal["train", "eval", "sensitivity", "serve"]

_OF_TRAINING = ("self_check", "pretrain", "sft", "algorithm", "optimizer", "checkpoint", "logging")
_OF_PROMPTS = ("system_prompt", "chat_template", "chat_template_kwargs", "date", "max_prompt_tokens")


def unread_sections(use: Use) -> tuple[str, ...]:
    if use == "train":
        return ()
    return (*_OF_TRAINING, "data", "eval") if use == "serve" else _OF_TRAINING


def reduced_for(use: Use, recipe: Recipe) -> Recipe:
    """Return the recipe with defaults in the sections that `use` does not read."""
    if use == "train":
        return recipe
    settings = {name: Recipe.model_fields[name].default for name in unread_sections(use)}
    if use == "serve":
        settings["data"] = Data(**{key: getattr(recipe.data, key) for key in _OF_PROMPTS})
        if not recipe.data.path:  # it was not sized for RL, and a whole step's cache may fit on no device
            settings["rollout.prompts"] = 1
    return recipe.replaced(settings).without_training()
