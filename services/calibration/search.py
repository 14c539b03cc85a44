"""Looks for the cheapest recipe within a budget. Where fill stops working differs by model."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import product
from operator import le, sub

from shoal.services.engine.spec import ModelSpec
from shoal.services.recipes.recipe import EXACT, SPARSE_GRID, Precision, Recipe

_DEPTHS = (1 / 4, 1 / 3, 2 / 5, 1 / 2, 3 / 5, 2 / 3, 11 / 15, 4 / 5)
# Each list goes from the lossiest to the safest.
_TAILS = (64, 128, 256)
_REPAIR_SHARES = (0.05, 0.1, 0.2)
PRECISIONS: tuple[Precision, ...] = ("int8", "full")
_THRESHOLDS = (0.3, 0.1, 0.03, 0.0)  # the last is dense
# Places in those lists, tried in turn. The last is for a model that 8 bits harm.
_STARTS = ((1, 1, 0, 1), (1, 1, 0, 2), (1, 1, 0, 3), (2, 2, 1, 3))
# Checks find little under a lower split, and are slow to try there. Only further tries go lower.
_LOWEST_START = 2 / 5

_DECODE_REPAIR = 256  # rows for each token, which is more than an answer asks for

_KEPT_SHARES = {0.3: 0.1, 0.1: 0.2, 0.03: 0.35}  # of the far keys, with the cost of choosing
_NEAR_TOKENS = 5 * SPARSE_GRID
_PROBE_ROWS = 64
_REACH = 2  # steps through the lists
_WORTH_A_TRY = 0.97  # of the cost so far

Point = tuple[int, ...]
"""A place in the list of splits, and in each of the other lists."""


def candidate_splits(spec: ModelSpec) -> list[int]:
    splits = sorted({round(depth * spec.layers) for depth in _DEPTHS})
    return [split for split in splits if split < spec.layers and spec.planes_below(split)]


def arithmetic(recipe: Recipe, spec: ModelSpec, tokens: int) -> float:
    """A prefill's multiplications, with one in 8 bits as half. No device's speed comes into it."""
    weight = 1 if recipe.precision == "full" else 0.5
    row, attending = weight * spec.active_parameters / spec.layers, spec.planes / spec.layers
    pair = 2 * spec.heads * spec.head_dim * attending
    seen = min(tokens, spec.window or tokens)  # by the last token
    keys = mean_seen = seen - seen**2 / (2 * tokens)
    if recipe.sparsity != "none":
        keys -= (1 - _KEPT_SHARES[recipe.threshold]) * max(keys - _NEAR_TOKENS, 0)
    lower = recipe.split or spec.layers
    ends = recipe.tail + _PROBE_ROWS
    upper = ends * (row + pair * seen) + recipe.repair_rows(seen) * (row + pair * mean_seen)
    scanned = spec.hidden + spec.recurrence.channels if spec.recurrence else 0
    fill = tokens * weight * spec.hidden * (attending * spec.kv_width + (1 - attending) * scanned)
    return lower * tokens * (row + pair * keys) + (spec.layers - lower) * (upper + fill)


class RecipeSearch:
    """For one budget. No recipe is tried that is in every way as lossy as one that failed."""

    def __init__(self, spec: ModelSpec, tokens: int, passes: Callable[[Recipe], bool]) -> None:
        """Recipes are priced for prompts of `tokens`."""
        self._passes = passes
        self._can_check = not (spec.window or spec.recurrence)
        self._failed: list[Point] = []
        self._splits = [*candidate_splits(spec), None]
        self._lowest = bisect_left(candidate_splits(spec), round(_LOWEST_START * spec.layers))
        lists = self._splits, _TAILS, _REPAIR_SHARES, PRECISIONS, _THRESHOLDS
        points = product(*(range(len(one)) for one in lists))
        self._costs = {point: arithmetic(self._recipe(point), spec, tokens) for point in points}

    def cheapest(self, tries: int) -> Recipe:
        """Finds the lowest split that passes, and then tries so many cheaper recipes.

        Each is within a few steps of the best so far. Where nothing passes, gives `exact`.
        """
        best = self._lowest_split()
        for _ in range(tries):
            near = [point for point in self._costs if _steps(point, best) <= _REACH]
            cheaper = [p for p in near if self._costs[p] < _WORTH_A_TRY * self._costs[best]]
            if not (untried := [point for point in cheaper if not self._is_hopeless(point)]):
                break
            point = min(untried, key=lambda p: (_steps(p, best), self._costs[p]))
            best = point if self._holds(point) else best
        return self._recipe(best)

    def _lowest_split(self) -> Point:
        """Tries each start with no split first, since no check can undo what that loses.

        The splits then go from the bottom, as a recipe that fails is quickly done with.
        """
        unsplit, best = len(self._splits) - 1, max(self._costs)
        for others in _STARTS:
            points = [(split, *others) for split in range(self._lowest, unsplit + 1)]
            cheaper = [point for point in points if self._costs[point] < self._costs[best]]
            if not cheaper or not self._holds(points[-1]):
                continue
            best = min(best, points[-1], key=self._costs.__getitem__)
            splits = [point for point in points[:-1] if self._costs[point] < self._costs[best]]
            if found := next(filter(self._holds, splits), None):
                return found
        return best

    def _holds(self, point: Point) -> bool:
        if self._passes(self._recipe(point)):
            return True
        self._failed.append(point)
        return False

    def _is_hopeless(self, point: Point) -> bool:
        return any(all(map(le, point, failed)) for failed in self._failed)

    def _recipe(self, point: Point) -> Recipe:
        split, tail, share, precision, threshold = point
        changes: dict[str, object] = {"precision": PRECISIONS[precision]}
        if self._splits[split] is not None:
            changes |= {"split": self._splits[split], "tail": _TAILS[tail], "repair_min": 128}
            changes["repair_share"] = _REPAIR_SHARES[share]
            changes["decode_repair"] = _DECODE_REPAIR if self._can_check else 0
        if _THRESHOLDS[threshold]:
            changes |= {"sparsity": "flashprefill", "threshold": _THRESHOLDS[threshold]}
        return EXACT.changed(changes)


def _steps(point: Point, other: Point) -> int:
    return sum(abs(gap) for gap in map(sub, point, other))
