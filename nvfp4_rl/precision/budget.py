"""Two ways to spend a share of the experts' parameters on BF16: by measured harm, and by the rule of thumb."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from nvfp4_rl.families.weight import Weight


def most_harmed(harms: Mapping[Weight, float], budget: float, whole_layers: bool) -> list[Weight]:
    """The most harm per parameter comes first, since it is the cheapest to remove."""
    units = list(by_layer(harms).values()) if whole_layers else [[weight] for weight in harms]
    units.sort(key=lambda unit: -sum(harms[weight] for weight in unit) / size_of(unit))
    return _as_many_as_fit(units, budget)


def last_layers(weights: Collection[Weight], budget: float) -> list[Weight]:
    """Like `layers: last 15%`, it rounds down, to at least one layer."""
    layers = [layer for _, layer in sorted(by_layer(weights).items(), reverse=True)]
    return _as_many_as_fit(layers, budget) or layers[0]


def by_layer(weights: Iterable[Weight]) -> dict[int, list[Weight]]:
    layers = defaultdict(list)
    for weight in weights:
        assert weight.layer is not None
        layers[weight.layer].append(weight)
    return layers


def size_of(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)


def _as_many_as_fit(units: list[list[Weight]], budget: float) -> list[Weight]:
    room = round(budget * sum(size_of(unit) for unit in units))
    kept = []
    for unit in units:
        if size_of(unit) <= room:
            room -= size_of(unit)
            kept += unit
    return kept
