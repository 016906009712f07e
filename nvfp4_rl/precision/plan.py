"""The precision plan: one table from parameter to format, which trainer and sampler both read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nvfp4_rl.config.precision import BF16, Format, Override, Precision, Selector
from nvfp4_rl.errors import Key, SettingError, UserError, blaming
from nvfp4_rl.families.mixers import LatentAttention, Paged, State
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

    @property
    def stored_format(self) -> Format:
        """That in which it travels and is exported. Attention's FP8 values are exact in BF16."""
        return self.format if self.weight.is_stacked else "bf16"


@dataclass(frozen=True)
class PrecisionPlan:
    precision: Precision
    choices: dict[str, Choice]  # by the parameter's name

    @property
    def quantized(self) -> list[Choice]:
        return [choice for choice in self.choices.values() if choice.format != "bf16"]

    @property
    def quantized_experts(self) -> list[Choice]:
        return [choice for choice in self.quantized if choice.weight.is_stacked]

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
            reached = _overridden(override, precision, spec)
        for weight in reached:
            overridden.setdefault(weight.name, Choice(weight, override.format, f"overrides[{index}]: {override}"))
    choices = {name: overridden.get(name) or _default(weight, precision) for name, weight in weights_of(spec).items()}
    plan = PrecisionPlan(precision, choices)
    _check(plan, section)
    if precision.cache == "fp8" and not can_cache_in_fp8(spec):
        raise SettingError((*section, "cache"), "latent attention has no FP8 cache. Set it to bf16.")
    return plan


def resolve_head(precision: Precision, spec: ModelSpec) -> PrecisionPlan:
    """The same for a head for multi-token prediction. Only `experts` reaches it, and no override."""
    precision = precision.model_copy(update={"attention": "bf16", "cache": "bf16"})
    plan = PrecisionPlan(precision, {weight.name: _default(weight, precision) for weight in head_weights(spec)})
    _check(plan, ("precision",))
    return plan


def can_cache_in_fp8(spec: ModelSpec) -> bool:
    return not any(isinstance(mixer, LatentAttention) for mixer in spec.mixers)


def cached_states(precision: Precision, spec: ModelSpec) -> list[State]:
    """Return what each layer keeps of earlier tokens, in the format that it has there."""
    is_fp8 = precision.cache == "fp8"
    return [replace(state, is_fp8=is_fp8) if isinstance(state, Paged) else state for state in spec.states]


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
    if _is_fp8_attention(weight, precision):
        return Choice(weight, "fp8", "attention")
    defaults: dict[str, tuple[Format, str]] = {
        "routed": (precision.experts, "experts"),
        "dense": (precision.experts, "experts"),
        "shared": ("bf16", "shared expert"),
        "first_dense": ("bf16", "dense layer"),
        "attention": ("bf16", "not an expert"),
        "other": ("bf16", "not an expert"),
    }
    return Choice(weight, *defaults[weight.part])


def _is_fp8_attention(weight: Weight, precision: Precision) -> bool:
    return precision.attention == "fp8" and weight.part == "attention" and weight.is_quantizable


def _overridden(override: Override, precision: Precision, spec: ModelSpec) -> list[Weight]:
    """Only a name pattern reaches shared experts and the first dense layers, or keeps attention in BF16."""
    selected = select_weights(override, spec)
    experts = [weight for weight in selected if weight.is_main_expert or (weight.is_stacked and override.match)]
    if override.match and override.format == "bf16":
        return experts + [weight for weight in selected if _is_fp8_attention(weight, precision)]
    if not experts and override.format != "bf16":
        if any(weight.part == "first_dense" for weight in selected):
            raise UserError(
                f"'{override}' selects dense layers, which only a pattern such as `match: '*.mlp'` reaches."
            )
        hint = " `attention: fp8` is what quantizes attention." if selected[0].part == "attention" else ""
        raise UserError(f"an override can quantize only experts, and '{override}' selects {selected[0].label}.{hint}")
    return experts


def _check(plan: PrecisionPlan, section: Key) -> None:
    precision = plan.precision
    for option in ("hadamard", "stochastic_rounding"):
        if getattr(precision, option) and precision.backward != "quantized":
            raise SettingError((*section, option), "applies only to 'backward: quantized'.")
    _check_combinations(precision, section)
    both_axes = precision.backward == "quantized" or precision.weight_block == "16x16"
    for choice in plan.quantized:
        if not choice.weight.is_stacked and (width := choice.weight.shape[1]) % 8:
            problem = f"{choice.weight.label} has a width of {width}, and fp8 needs a multiple of 8."
            raise SettingError((*section, "attention"), problem)
    for choice in plan.quantized_experts:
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
