"""Searches for the cheapest recipe within a budget, which differs from model to model."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from operator import le, sub

from shoal.services.calibration.pricing import prefill_cost
from shoal.services.engine.spec import ModelSpec
from shoal.services.recipes.recipe import EXACT, Precision, Recipe

_DEPTHS = (1 / 4, 1 / 3, 2 / 5, 1 / 2, 3 / 5, 2 / 3, 11 / 15, 4 / 5)
# Each list goes from the lossiest to the safest.
_TAILS = (64, 128, 256)
_REPAIR_SHARES = (0.05, 0.1, 0.2)
PRECISIONS: tuple[Precision, ...] = ("int8", "full")
# FlashPrefill's threshold, and the share of the layers that stay dense. What sparsity loses in the
# lowest layers reaches all the others, so keeping those dense gains more than a lower threshold.
_SPARSITIES = ((0.3, 0.0), (0.1, 0.0), (0.1, 0.3), None)
# Starting points, as indexes into those lists, tried in turn. The last is for a model that 8 bits
# harm.
_STARTS = ((1, 1, 0, 1), (1, 1, 0, 2), (1, 1, 0, 3), (2, 2, 1, 3))
# Checks find little under a lower split, and are slow to try there. Only further tries go lower.
_LOWEST_START = 2 / 5

_DECODE_REPAIR = 256  # rows for each token, which is more than an answer asks for

_MAX_DISTANCE = 2  # from the best recipe so far, in steps through the lists
_MAX_COST_RATIO = 0.97  # a recipe is tried only if it costs less than this times the best

Point = tuple[int, ...]
"""An index into the list of splits, followed by one into each of the other lists."""


def candidate_splits(spec: ModelSpec) -> list[int]:
    """Returns the splits that a search may try, lowest first."""
    splits = sorted({round(depth * spec.layers) for depth in _DEPTHS})
    return [split for split in splits if split < spec.layers and spec.planes_below(split)]


class RecipeSearch:
    """A search for one budget. It skips recipes that are in every way as lossy as a failed one."""

    def __init__(self, spec: ModelSpec, tokens: int, passes: Callable[[Recipe], bool]) -> None:
        """Recipes are priced for prompts of `tokens`."""
        self._passes = passes
        self._can_check = not (spec.window or spec.recurrence)
        self._can_be_sparse = not spec.latent
        self._attention_layers = spec.planes
        self._failed: list[Point] = []
        self._splits = [*candidate_splits(spec), None]
        self._lowest = bisect_left(candidate_splits(spec), round(_LOWEST_START * spec.layers))
        lists = self._splits, _TAILS, _REPAIR_SHARES, PRECISIONS, _SPARSITIES
        points = product(*(range(len(options)) for options in lists))
        self._costs = {point: prefill_cost(self._recipe(point), spec, tokens) for point in points}

    def cheapest(self, tries: int, has_fp8: bool = False) -> Recipe:
        """Finds the lowest split that passes, and then tries up to `tries` cheaper recipes.

        Each is within a few steps of the best so far. If nothing passes, the result is `exact`.
        On a device that `has_fp8`, that replaces int8 if it passes too: it needs no rotation.
        """
        best = self._lowest_split()
        for _ in range(tries):
            near = [point for point in self._costs if _distance(point, best) <= _MAX_DISTANCE]
            cheaper = [p for p in near if self._costs[p] < _MAX_COST_RATIO * self._costs[best]]
            if not (untried := [point for point in cheaper if not self._is_dominated(point)]):
                break
            point = min(untried, key=lambda p: (_distance(p, best), self._costs[p]))
            best = point if self._try(point) else best
        recipe = self._recipe(best)
        in_fp8 = replace(recipe, precision="fp8")
        return in_fp8 if has_fp8 and recipe.precision == "int8" and self._passes(in_fp8) else recipe

    def _lowest_split(self) -> Point:
        """Returns the first starting point that passes, at the lowest split at which it does.

        Each is tried with no split first, since no check can undo what that loses. The splits then
        go from the bottom, because a recipe that fails does so quickly.
        """
        unsplit, best = len(self._splits) - 1, max(self._costs)
        for others in _STARTS:
            points = [(split, *others) for split in range(self._lowest, unsplit + 1)]
            cheaper = [point for point in points if self._costs[point] < self._costs[best]]
            if not cheaper or not self._try(points[-1]):
                continue
            best = min(best, points[-1], key=self._costs.__getitem__)
            splits = [point for point in points[:-1] if self._costs[point] < self._costs[best]]
            if found := next(filter(self._try, splits), None):
                return found
        return best

    def _try(self, point: Point) -> bool:
        if self._passes(self._recipe(point)):
            return True
        self._failed.append(point)
        return False

    def _is_dominated(self, point: Point) -> bool:
        return any(all(map(le, point, failed)) for failed in self._failed)

    def _recipe(self, point: Point) -> Recipe:
        split, tail, share, precision, sparsity = point
        changes: dict[str, object] = {"precision": PRECISIONS[precision]}
        if self._splits[split] is not None:
            changes |= {"split": self._splits[split], "tail": _TAILS[tail], "repair_min": 128}
            changes["repair_share"] = _REPAIR_SHARES[share]
            changes["decode_repair"] = _DECODE_REPAIR if self._can_check else 0
        if (sparse := _SPARSITIES[sparsity]) and self._can_be_sparse:
            changes |= {"sparsity": "flashprefill", "threshold": sparse[0]}
            changes["dense_layers"] = round(sparse[1] * self._attention_layers)
        return EXACT.changed(changes)


def _distance(point: Point, other: Point) -> int:
    return sum(abs(gap) for gap in map(sub, point, other))
