"""The precision plan: one table from parameter to format, which trainer and sampler both read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nvfp4_rl.config.precision import BF16, Format, Override, Precision, Selector
from nvfp4_rl.errors import Key, SettingError, UserError, blaming
from nvfp4_rl.families.mtp import head_weights
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.families.weights import weights_of
from nvfp4_rl.precision.selectors import select_weights


@dataclass(frozen=True)
class Choice:
    weight: Weight
    format: Format
    rule: str


@dataclass(frozen=True)
class PrecisionPlan:
    precision: Precision
    choices: dict[str, Choice]  # by the parameter's name

    @property
    def quantized(self) -> list[Choice]:
        return [choice for choice in self.choices.values() if choice.format != "bf16"]

    @property
    def searched(self) -> list[Weight]:
        """Those whose scales are chosen by the profile of their inputs."""
        is_on = self.precision.scale_search != "none"
        return [choice.weight for choice in self.quantized if is_on and choice.format == "nvfp4"]

    def unquantized(self) -> "PrecisionPlan":
        return PrecisionPlan(BF16, {name: replace(choice, format="bf16") for name, choice in self.choices.items()})


def resolve(precision: Precision, spec: ModelSpec, section: Key = ("precision",)) -> PrecisionPlan:
    """`section` is where a recipe has these settings, for messages."""
    overridden: dict[str, Choice] = {}
    for index, override in enumerate(precision.overrides):
        with blaming((*section, "overrides", index)):
            experts = _overridden_experts(override, spec)
        for weight in experts:
            overridden.setdefault(weight.name, Choice(weight, override.format, f"overrides[{index}]: {override}"))
    choices = {name: overridden.get(name) or _default(weight, precision) for name, weight in weights_of(spec).items()}
    plan = PrecisionPlan(precision, choices)
    _check(plan, section)
    return plan


def resolve_head(precision: Precision, spec: ModelSpec) -> PrecisionPlan:
    """The same for a head for multi-token prediction. Overrides select only among the policy's weights."""
    plan = PrecisionPlan(precision, {weight.name: _default(weight, precision) for weight in head_weights(spec)})
    _check(plan, ("precision",))
    return plan


def frozen_weights(selectors: Sequence[Selector], spec: ModelSpec) -> frozenset[str]:
    """Return the names of the weights that `model.freeze` selects, and of those that are never trained."""
    frozen = {name for name, weight in weights_of(spec).items() if weight.is_fixed}
    for index, selector in enumerate(selectors):
        with blaming(("model", "freeze", index)):
            frozen |= {weight.name for weight in select_weights(selector, spec)}
    if frozen == set(weights_of(spec)):
        raise SettingError("model.freeze", "this freezes every parameter, so nothing is left to train.")
    return frozenset(frozen)


def _default(weight: Weight, precision: Precision) -> Choice:
    defaults: dict[str, tuple[Format, str]] = {
        "routed": (precision.experts, "experts"),
        "dense": (precision.experts, "experts"),
        "shared": ("bf16", "shared expert"),
        "first_dense": ("bf16", "dense layer"),
        "attention": ("bf16", "not an expert"),
        "other": ("bf16", "not an expert"),
    }
    return Choice(weight, *defaults[weight.part])


def _overridden_experts(override: Override, spec: ModelSpec) -> list[Weight]:
    """Shared experts and the first dense layers are sensitive, so only a name pattern reaches them."""
    selected = select_weights(override, spec)
    experts = [weight for weight in selected if weight.is_main_expert or (weight.is_quantizable and override.match)]
    if not experts and override.format != "bf16":
        if any(weight.part == "first_dense" for weight in selected):
            raise UserError(
                f"'{override}' selects dense layers, which only a pattern such as `match: '*.mlp'` reaches."
            )
        raise UserError(f"only experts can be quantized, and '{override}' selects {selected[0].label}.")
    return experts


def _check(plan: PrecisionPlan, section: Key) -> None:
    precision = plan.precision
    for option in ("hadamard", "stochastic_rounding"):
        if getattr(precision, option) and precision.backward != "quantized":
            raise SettingError((*section, option), "applies only to 'backward: quantized'.")
    _check_combinations(precision, section)
    both_axes = precision.backward == "quantized" or precision.weight_block == "16x16"
    for choice in plan.quantized:
        if choice.format == "fp8" and precision.backward == "quantized":
            raise SettingError((*section, "backward"), f"'quantized' is for NVFP4, and {choice.weight.label} is FP8.")
        for size in choice.weight.shape[1 if both_axes else 2 :]:
            if size % 16:
                problem = f"{choice.weight.label} has a width of {size}, and {choice.format} needs a multiple of 16."
                raise SettingError((*section, "experts"), problem)


def _check_combinations(precision: Precision, section: Key) -> None:
    excluded = {
        ("scale_search", "weights"): {"four_over_six": "none", "backward": "quantized", "weight_block": "16x16"},
        ("activations", "bf16"): {"activation_scale": "tensor", "backward": "quantized", "scale_search": "all"},
    }
    excluded["scale_search", "all"] = excluded["scale_search", "weights"]
    for (key, value), others in excluded.items():
        for other, its_value in others.items():
            if getattr(precision, key) == value and getattr(precision, other) == its_value:
                raise SettingError((*section, key), f"'{value}' does not go with '{other}: {its_value}'.")
    if precision.scale_search != "none" and section[0] in ("pretrain", "sft", "algorithm"):
        raise SettingError(
            (*section, "scale_search"), "it is fitted to the policy's responses in RL. Here, set it to none."
        )
