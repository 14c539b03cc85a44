"""The published methods, as recipes. docs/recipes.md says how each differs from its paper."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.recipe import WINDOW, Recipe

_POP_SPARED = 0.05  # the share of all layers' importance that those above the split may hold


def preset(
    name: str, layers: int, importance: Sequence[float] = (), patterns: Sequence[str] = ()
) -> Recipe:
    """Returns a preset's recipe for a model of so many layers.

    `pop` needs each layer's `importance`, and `minference` each head's sparse pattern.
    """

    def at(depth: float) -> int:
        return min(max(round(depth * layers), 1), layers - 1)

    if name == "pop":
        return Recipe(_pop_split(importance), tail=1, fill="identity")
    if name == "minference":
        return Recipe(sparsity="minference", patterns=tuple(patterns))
    exits = tuple(sorted({at(3 / 5), at(4 / 5)} - {at(1 / 3)}))
    sharp = Recipe(
        at(1 / 10), tail=8, repair_share=0.25, repair_max=2**20, fill="none", choose="sharp"
    )
    return {
        "ridgefill": Recipe(at(2 / 5), tail=64, repair_share=0.15),
        "ridgefill-published": Recipe(
            at(2 / 5), tail=64, repair_share=0.15, fill="layerwise", choose="lower"
        ),
        "speed": Recipe(at(3 / 4), fill="none"),
        "adept": Recipe(at(1 / 3), tail=64, repair_share=0.24, exits=exits, decode_repair=4),
        "mixquant": Recipe(precision="fp4"),
        "mixquant-fp8": Recipe(precision="fp8"),
        "mixquant-int8": Recipe(precision="int8"),
        "flashprefill": Recipe(sparsity="flashprefill"),
        "prune": Recipe(at(1 / 3), tail=64, repair_share=0.2, fill="none", choose="debiased"),
        "sharp": sharp,
        "sharp-spread": replace(sharp, split=at(1 / 15), choose="spread"),
    }[name]


def require_fitting(name: str, spec: ModelSpec) -> None:
    """Raises ShoalError if a preset cannot run on this model, before anything is measured."""
    if name == "pop" and spec.latent:
        raise ShoalError("preset pop: its survey cannot be run on a model with a latent cache")
    patterns = [WINDOW * spec.heads] * spec.layers
    try:
        preset(name, spec.layers, [1] * spec.layers, patterns).check_fit(spec)
    except ValueError as error:
        raise ShoalError(f"preset {name}: {error}") from error


def _pop_split(importance: Sequence[float]) -> int:
    """Returns the lowest split that skips only layers of little importance, as POP does."""
    from_the_top = accumulate(reversed(importance))
    spared = sum(total <= _POP_SPARED * sum(importance) for total in from_the_top)
    return min(max(len(importance) - spared, 1), len(importance) - 1)
