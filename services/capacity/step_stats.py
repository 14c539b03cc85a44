"""Keeps sums over real steps, and fits their costs to those by least squares.

A kind's tally is the sum of v·vᵀ, where v is (1, rows, pairs, streams, context, seconds). Tallies
add up across workers, and take the same room however many steps they cover.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from shoal.services.capacity.steps import DECODE, MIXED, StepCost, StepSize

_ONE, _ROWS, _PAIRS, _STREAMS, _CONTEXT, _SECONDS = range(6)
_Matrix = NDArray[np.float64]


class StepStats:
    """The tallies of steps, by kind."""

    def __init__(self) -> None:
        self._sums: dict[str, _Matrix] = {}

    def count(self, kind: str, size: StepSize, seconds: float) -> None:
        """Adds one step."""
        vector = np.array([1, *size, seconds], dtype=np.float64)
        self._sums[kind] = self._sums.get(kind, 0) + np.outer(vector, vector)

    def export(self) -> dict[str, list[float]]:
        return {kind: sums.ravel().tolist() for kind, sums in self._sums.items()}

    def add(self, exported: Mapping[str, Sequence[float]]) -> None:
        """Adds the tallies that another worker has exported."""
        for kind, numbers in exported.items():
            self._sums[kind] = self._sums.get(kind, 0) + np.reshape(list(numbers), (6, 6))

    def seconds(self) -> dict[str, float]:
        """Returns the total time of each kind of step."""
        return {kind: float(sums[_ONE, _SECONDS]) for kind, sums in self._sums.items()}

    def stream_seconds(self) -> float:
        """Returns the sum over all steps of their time multiplied by their streams."""
        return float(sum(sums[_STREAMS, _SECONDS] for sums in self._sums.values()))

    def fit(self, depths: Mapping[str, int]) -> dict[str, StepCost]:
        """Returns the cost of each kind of step.

        `depths` gives the layers of the kinds that share one cost of attention. Streams are a small
        part of a mixed step, so their cost is taken from plain ones.
        """
        costs = {}
        known = {kind: np.zeros(5) for kind in self._sums if kind != DECODE}
        if DECODE in self._sums:
            costs[DECODE] = _fit_non_negative(
                self._sums[DECODE], (_ONE, _STREAMS, _CONTEXT), np.zeros(5)
            )
            if MIXED in known:
                known[MIXED][_STREAMS:] = costs[DECODE][_STREAMS:]
        attending = [(self._sums[k], known[k], depth) for k, depth in depths.items() if k in known]
        pair_s = _shared_pair_s(attending)
        for kind, fixed_terms in known.items():
            sums, free = self._sums[kind], [_ONE, _ROWS]
            if pair_s > 0 and kind in depths and (pairs := sums[_ONE, _PAIRS]):
                limit_s = max(_residual_products(sums, fixed_terms)[_ONE], 0) / pairs
                fixed_terms[_PAIRS] = min(pair_s * depths[kind], limit_s)
            else:
                free.append(_PAIRS)
            costs[kind] = _fit_non_negative(sums, free, fixed_terms)
        return {kind: StepCost(*terms.tolist()) for kind, terms in costs.items()}


def _shared_pair_s(kinds: Iterable[tuple[_Matrix, _Matrix, int]]) -> float:
    """Returns the cost of an attention pair in one layer, or 0 if the tallies do not show it.

    Each kind is given as its tally, its known terms and its depth.

    Long prompts turn on this, and one kind alone has too few late chunks to tell it from a change
    in the machine's speed. It is the slope that is left once each kind's other terms are taken out.
    """
    others, total_variance, explained = [_ONE, _ROWS], 0.0, 0.0
    for sums, known, depth in kinds:
        residual, with_pairs = _residual_products(sums, known), sums[others, _PAIRS]
        coefficients = np.linalg.lstsq(sums[np.ix_(others, others)], with_pairs, rcond=1e-12)[0]
        variance = sums[_PAIRS, _PAIRS] - coefficients @ with_pairs
        if variance > 1e-6 * sums[_PAIRS, _PAIRS]:
            total_variance += variance
            explained += (residual[_PAIRS] - coefficients @ residual[others]) / depth
    return explained / total_variance if total_variance else 0.0


def _residual_products(sums: _Matrix, known: _Matrix) -> _Matrix:
    """Returns each term's products with the seconds that the known terms leave."""
    return sums[:_SECONDS, _SECONDS] - sums[:_SECONDS, :_SECONDS] @ known


def _fit_non_negative(sums: _Matrix, free: Sequence[int], known: _Matrix) -> _Matrix:
    """Returns the best fit with no negative term. With three terms, every subset can be tried."""
    products, residual = sums[:_SECONDS, :_SECONDS], _residual_products(sums, known)
    seen = [term for term in free if products[term, term] > 0]
    best, best_explained = known, 0.0
    for terms in (list(c) for count in (3, 2, 1) for c in combinations(seen, count)):
        scale = np.sqrt(products[terms, terms])
        scaled = products[np.ix_(terms, terms)] / np.outer(scale, scale)
        solution = np.linalg.lstsq(scaled, residual[terms] / scale, rcond=1e-9)[0] / scale
        explained = float(solution @ residual[terms])
        if solution.min() >= 0 and explained > best_explained * (1 + 1e-9):
            best, best_explained = known.copy(), explained
            best[terms] = solution
    return best
