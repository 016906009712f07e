"""The precision policy: one table from parameter to format, which trainer and sampler both read."""

from dataclasses import dataclass, replace

from nvfp4_rl.config.architecture import Architecture
from nvfp4_rl.config.precision import BF16, Format, Override, Precision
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

    def unquantized(self) -> "Policy":
        return Policy(BF16, {name: replace(choice, format="bf16") for name, choice in self.choices.items()})


def resolve(precision: Precision, architecture: Architecture) -> Policy:
    overridden: dict[str, Choice] = {}
    for index, override in enumerate(precision.overrides):
        for weight in _overridden_experts(override, ("overrides", index), architecture):
            overridden.setdefault(weight.name, Choice(weight, override.format, f"overrides[{index}]: {override}"))
    defaults: dict[str, tuple[Format, str]] = {
        "routed": (precision.experts, "experts"),
        "shared": ("bf16", "shared expert"),
        "dense": ("bf16", "not an expert"),
    }
    weights = inventory(architecture).items()
    policy = Policy(precision, {name: overridden.get(name) or Choice(w, *defaults[w.kind]) for name, w in weights})
    _check(policy)
    return policy


def _overridden_experts(override: Override, key: Key, architecture: Architecture) -> list[Weight]:
    """Shared experts are sensitive, so only a name pattern reaches them: a range of layers does not."""
    try:
        selected = select_weights(override, architecture)
    except UserError as error:
        raise PolicyError(key, str(error)) from None
    experts = [weight for weight in selected if weight.kind == "routed" or (weight.kind == "shared" and override.match)]
    if not experts and override.format != "bf16":
        raise PolicyError(key, f"only experts can be quantized, and '{override}' selects {selected[0].label}.")
    return experts


def _check(policy: Policy) -> None:
    precision = policy.precision
    for option in ("hadamard", "stochastic_rounding"):
        if getattr(precision, option) and precision.backward != "quantized":
            raise PolicyError((option,), "applies only to 'backward: quantized'.")
    both_axes = precision.backward == "quantized" or precision.weight_block == "16x16"
    for choice in policy.quantized:
        if choice.format == "fp8" and precision.backward == "quantized":
            raise PolicyError(("backward",), f"'quantized' is for NVFP4, and {choice.weight.label} is FP8.")
        for size in choice.weight.shape[1 if both_axes else 2 :]:
            if size % 16:
                problem = f"{choice.weight.label} has a width of {size}, and {choice.format} needs a multiple of 16."
                raise PolicyError(("experts",), problem)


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
            frozen |= {weight.name for weight in select_weights(selector, architecture)}
        except UserError as error:
            raise recipe.error(("model", "freeze", index), str(error)) from None
    if frozen == set(inventory(architecture)):
        raise recipe.error("model.freeze", "this freezes every parameter, so nothing is left to train.")
    return frozen
