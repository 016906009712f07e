"""Which weights get a low-rank update `scale * B @ A`, and the shapes of its factors."""

from dataclasses import dataclass
from math import prod

from nvfp4_rl.config.recipe import Lora
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.families.weights import weights_of


@dataclass(frozen=True)
class Factors:
    """Each has a first axis of experts, which is 1 for a factor that they share and for a lone matrix."""

    a: tuple[int, int, int]  # [experts, rank, inputs]
    b: tuple[int, int, int]  # [experts, outputs, rank]
    scale: float

    @property
    def shapes(self) -> dict[str, tuple[int, int, int]]:
        return {"lora_a": self.a, "lora_b": self.b}

    @property
    def size(self) -> int:
        return prod(self.a) + prod(self.b)


def adapters_of(spec: ModelSpec, lora: Lora, frozen: frozenset[str] = frozenset()) -> dict[str, Factors]:
    """By the name of the weight. There are none without a rank."""
    if not lora.rank:
        return {}
    weights = [weight for name, weight in weights_of(spec).items() if weight.part != "other" and name not in frozen]
    return {weight.name: _factors(weight, lora) for weight in weights}


def _factors(weight: Weight, lora: Lora) -> Factors:
    experts = weight.shape[0] if weight.is_routed else 1
    outputs, inputs = weight.shape[-2:]
    on_the_hidden_side = 1 if lora.share_factors else experts
    reads_hidden = ".linear_fc1." in weight.name
    return Factors(
        a=(on_the_hidden_side if reads_hidden else experts, lora.rank, inputs),
        b=(experts if reads_hidden else on_the_hidden_side, outputs, lora.rank),
        scale=(lora.alpha or lora.rank) / lora.rank,
    )
