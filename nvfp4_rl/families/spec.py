"""What a model computes, apart from its weights' values."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from nvfp4_rl.errors import UserError
from nvfp4_rl.families.mixers import GatedDeltaNet, MixerSpec, State

LANGUAGE_MODEL = "model.language_model."
VISION = "model.visual."
TEXT_CONFIG = "text_config"


@dataclass(frozen=True)
class DenseMLP:
    """It counts as one expert, which every token chooses."""

    expert_size: int

    experts: ClassVar[int] = 1
    top_k: ClassVar[int] = 1
    clamp: ClassVar[None] = None


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes through, beside its routed experts."""

    size: int
    gated: bool


@dataclass(frozen=True)
class SigmoidRouter:
    """Scores are sigmoids. A frozen bias is added to them for choosing, and not for weighing."""

    groups: int  # of neighbouring experts. A group's score is the sum of its two best
    kept_groups: int  # only the best groups' experts can be chosen
    scale: float  # of the chosen experts' weights


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's activation, `gate * sigmoid(sharpness * gate) * (up + 1)`. Gate and |up| are first cut to the limit."""

    limit: float
    sharpness: float


@dataclass(frozen=True)
class MoE:
    experts: int
    top_k: int
    expert_size: int
    normalize_top_k: bool
    shared: SharedExpert | None = None
    sigmoid: SigmoidRouter | None = None  # or else the scores are a softmax
    biased: bool = False  # the router and both of each expert's projections
    clamp: Clamp | None = None  # or else the activation is `silu(gate) * up`

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise UserError("num_experts_per_tok is larger than the number of experts.")
        if router := self.sigmoid:
            size, left_over = divmod(self.experts, router.groups)
            if left_over or size < 2:
                raise UserError(f"n_group, {router.groups}, must divide the experts into groups of two or more.")
            if not self.top_k / size <= router.kept_groups <= router.groups:
                raise UserError("topk_group must be at most n_group, and leave num_experts_per_tok experts to choose.")


@dataclass(frozen=True)
class Rope:
    theta: float
    share: float = 1.0  # of each head, from its start, that is rotated
    scaled_frequencies: tuple[float, ...] | None = None  # in place of those that follow from `theta`
    amplitude: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    ffn: DenseMLP | MoE


@dataclass(frozen=True)
class Spelling:
    """How a family's published checkpoints differ from Qwen3-MoE's."""

    renames: tuple[tuple[str, str], ...] = ()  # (a part of Qwen's name for a tensor, this family's), applied in order
    stacked_experts: bool = False  # a projection of all experts is one tensor
    transposed_experts: bool = False  # such a tensor is [experts, inputs, outputs], and its gate and up alternate
    shared_module: str = "shared_expert"
    head: Literal["last_layers", "mtp"] | None = None  # where one for multi-token prediction lies: see `mtp.py`
    is_multimodal: bool = False  # then the policy is the `LANGUAGE_MODEL`, beside a `VISION` encoder
    implied_keys: tuple[tuple[str, str], ...] = ()  # of the config: transformers assumes them, and vLLM must be told
    unstacked: "Spelling | None" = None  # of NVFP4 files, which have no form for `stacked_experts`

    @property
    def in_nvfp4(self) -> "Spelling":
        return self.unstacked or self

    def of(self, name: str) -> str:
        name = name.replace(".shared_expert.", f".{self.shared_module}.")
        for qwens, own in self.renames:
            name = name.replace(qwens, own)
        return LANGUAGE_MODEL + name.removeprefix("model.") if self.is_multimodal and name[:6] == "model." else name


@dataclass(frozen=True)
class ModelSpec:
    family: str
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocabulary: int
    max_positions: int
    rope: Rope
    norm_eps: float
    tied_embeddings: bool
    init_std: float
    norm_offset: float = 0.0  # is added to the weights of norms, in FP32
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    spelling: Spelling = Spelling()
    config: dict[str, Any] = field(default_factory=dict, compare=False)  # `config.json` as it was given

    @property
    def text_config(self) -> dict[str, Any]:
        """The part of `config` that describes the policy."""
        return self.config[TEXT_CONFIG] if self.spelling.is_multimodal else self.config

    @property
    def quantized_as(self) -> str | None:
        """The method that the checkpoint names, unless it is one that loading decodes."""
        quantization = self.config.get("quantization_config")
        return str(quantization.get("quant_method")) if quantization else None

    @property
    def mixers(self) -> list[MixerSpec]:
        """Each distinct one, in the order of the layers."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers))

    def can_be_shared_by(self, context_ranks: int) -> bool:
        """Each takes a share of a recurrent layer's heads."""
        return all(mixer.key_heads % context_ranks == 0 for mixer in self.mixers if isinstance(mixer, GatedDeltaNet))

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer is."""
        return any(isinstance(mixer, GatedDeltaNet) for mixer in self.mixers)

    @property
    def states(self) -> list[State]:
        """What a sampler keeps for each layer."""
        return [layer.mixer.state() for layer in self.layers]

    @property
    def ffn(self) -> DenseMLP | MoE:
        """That of every layer, but for any dense ones among a model's experts."""
        return self.layers[self.routed_layers[0] if self.routed_layers else 0].ffn

    @property
    def moe(self) -> MoE | None:
        return self.ffn if isinstance(self.ffn, MoE) else None

    @property
    def is_uniform(self) -> bool:
        """Whether all layers are alike. Megatron's checkpoints then stack them, and else give each its own keys."""
        return len(set(self.layers)) == 1

    @cached_property
    def routed_layers(self) -> list[int]:
        return [number for number, layer in enumerate(self.layers) if isinstance(layer.ffn, MoE)]
