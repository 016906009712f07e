"""The precision policy: one table from parameter to format, which trainer and sampler both read."""

from dataclasses import dataclass

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.precision import Format, Precision
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.config.yaml_text import Key
from nvfp4_rl.errors import UserError
from nvfp4_rl.precision.inventory import Weight, inventory, select_weights


class PolicyError(UserError):
    """A problem with one key under a `precision` section."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@dataclass(frozen=True)
class Choice:
    weight: Weight
    format: Format
    rule: str


@dataclass(frozen=True)
class Policy:
    precision: Precision
    choices: dict[str, Choice]  # by the parameter's name

    @property
    def quantized(self) -> list[Choice]:
        return [choice for choice in self.choices.values() if choice.format != "bf16"]


def resolve(precision: Precision, architecture: Architecture) -> Policy:
    weights = inventory(architecture)
    choices: dict[str, Choice] = {}
    for index, override in enumerate(precision.overrides):
        key = ("overrides", index)
        try:
            selected = [weights[name] for name in sorted(select_weights(override, architecture))]
        except UserError as error:
            raise PolicyError(key, str(error)) from None
        experts = [weight for weight in selected if weight.kind != "dense"]
        if not experts and override.format != "bf16":
            raise PolicyError(
                key, f"only experts can be quantized, and '{override}' selects {selected[0].label}."
            )
        for weight in experts:
            choices.setdefault(
                weight.name, Choice(weight, override.format, f"overrides[{index}]: {override}")
            )
    for name, weight in weights.items():
        routed = weight.kind == "routed"
        choices.setdefault(
            name,
            Choice(weight, precision.experts, "experts")
            if routed
            else Choice(weight, "bf16", "not an expert"),
        )

    policy = Policy(precision, {name: choices[name] for name in weights})
    for choice in policy.quantized:
        if (width := choice.weight.shape[-1]) % 16:
            problem = f"{choice.weight.label} has {width} inputs, and {choice.format} needs a multiple of 16."
            raise PolicyError(("experts",), problem)
    return policy


def recipe_policy(recipe: Recipe, architecture: Architecture, stage: str = "trainer") -> Policy:
    """Resolve the policy of the `trainer`, the `rollout` or the `pretrain` stage."""
    own = None if stage == "trainer" else getattr(recipe, stage).precision
    try:
        return resolve(own or recipe.precision, architecture)
    except PolicyError as error:
        raise recipe.error(((stage,) if own else ()) + ("precision", *error.key), str(error)) from None


def frozen_weights(recipe: Recipe, architecture: Architecture) -> set[str]:
    frozen: set[str] = set()
    for index, selector in enumerate(recipe.model.freeze):
        try:
            frozen |= select_weights(selector, architecture)
        except UserError as error:
            raise recipe.error(("model", "freeze", index), str(error)) from None
    if frozen == set(inventory(architecture)):
        raise recipe.error("model.freeze", "this freezes every parameter, so nothing is left to train.")
    return frozen
