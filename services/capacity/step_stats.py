"""Sums over real steps, from which their costs are fitted by least squares.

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
    def __init__(self) -> None:
        self._sums: dict[str, _Matrix] = {}

    def count(self, kind: str, size: StepSize, seconds: float) -> None:
        vector = np.array([1, *size, seconds], dtype=np.float64)
        self._sums[kind] = self._sums.get(kind, 0) + np.outer(vector, vector)

    def export(self) -> dict[str, list[float]]:
        return {kind: sums.ravel().tolist() for kind, sums in self._sums.items()}

    def add(self, exported: Mapping[str, Sequence[float]]) -> None:
        for kind, numbers in exported.items():
            self._sums[kind] = self._sums.get(kind, 0) + np.reshape(list(numbers), (6, 6))

    def seconds(self) -> dict[str, float]:
        return {kind: float(sums[_ONE, _SECONDS]) for kind, sums in self._sums.items()}

    def stream_seconds(self) -> float:
        return float(sum(sums[_STREAMS, _SECONDS] for sums in self._sums.values()))

    def fit(self, depths: Mapping[str, int]) -> dict[str, StepCost]:
        """`depths` has the layers of the kinds whose attention is the same, and is fitted as one.

        Streams are a small part of a mixed step, so their cost is taken from plain ones.
        """
        costs = {}
        known = {kind: np.zeros(5) for kind in self._sums if kind != DECODE}
        if DECODE in self._sums:
            costs[DECODE] = _fit(self._sums[DECODE], (_ONE, _STREAMS, _CONTEXT), np.zeros(5))
            if MIXED in known:
                known[MIXED][_STREAMS:] = costs[DECODE][_STREAMS:]
        alike = [(self._sums[k], known[k], depth) for k, depth in depths.items() if k in known]
        pair_s = _pair_s(alike)
        for kind, given in known.items():
            sums, free = self._sums[kind], [_ONE, _ROWS]
            if pair_s > 0 and kind in depths and (pairs := sums[_ONE, _PAIRS]):
                most_s = max(_rest(sums, given)[_ONE], 0) / pairs
                given[_PAIRS] = min(pair_s * depths[kind], most_s)
            else:
                free.append(_PAIRS)
            costs[kind] = _fit(sums, free, given)
        return {kind: StepCost(*terms.tolist()) for kind, terms in costs.items()}


def _pair_s(kinds: Iterable[tuple[_Matrix, _Matrix, int]]) -> float:
    """Of one layer, given each kind's tally, known terms and depth. 0 if they do not show it.

    Long prompts turn on this, and one kind alone has too few late chunks to tell it from a change
    in the machine's speed. It is the slope that is left once each kind's other terms are taken out.
    """
    others, varied, explained = [_ONE, _ROWS], 0.0, 0.0
    for sums, known, depth in kinds:
        rest, with_pairs = _rest(sums, known), sums[others, _PAIRS]
        through = np.linalg.lstsq(sums[np.ix_(others, others)], with_pairs, rcond=1e-12)[0]
        left = sums[_PAIRS, _PAIRS] - through @ with_pairs
        if left > 1e-6 * sums[_PAIRS, _PAIRS]:
            varied += left
            explained += (rest[_PAIRS] - through @ rest[others]) / depth
    return explained / varied if varied else 0.0


def _rest(sums: _Matrix, known: _Matrix) -> _Matrix:
    """Each term's products with the seconds that the known terms leave."""
    return sums[:_SECONDS, _SECONDS] - sums[:_SECONDS, :_SECONDS] @ known


def _fit(sums: _Matrix, free: Sequence[int], known: _Matrix) -> _Matrix:
    """The best fit in which nothing is negative. With three terms, every subset can be tried."""
    products, rest = sums[:_SECONDS, :_SECONDS], _rest(sums, known)
    seen = [term for term in free if products[term, term] > 0]
    best, most_explained = known, 0.0
    for terms in (list(c) for count in (3, 2, 1) for c in combinations(seen, count)):
        scale = np.sqrt(products[terms, terms])
        scaled = products[np.ix_(terms, terms)] / np.outer(scale, scale)
        found = np.linalg.lstsq(scaled, rest[terms] / scale, rcond=1e-9)[0] / scale
        explained = float(found @ rest[terms])
        if found.min() >= 0 and explained > most_explained * (1 + 1e-9):
            best, most_explained = known.copy(), explained
            best[terms] = found
    return best
