"""Chooses the rows to repair: those that the prompt's last tokens attend to most sharply."""

import torch
from torch.nn.functional import max_pool1d, pad

from shoal.kernels.interface import PagedAttention
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.model import LayerView

FIRST_ROWS = 4  # always repaired: their activations are outliers, which no map predicts
PROBE_ROWS = 32
_FIRST_LAYER = 2  # those below attend by position or by spelling, whatever the question
_RUN = 8  # rows are chosen in runs, since a row alone would still see only filled neighbours
# An answer tends to follow the words that the question matches, so scores spread forward.
_SPREAD_BACK, _SPREAD_FORWARD = 4, 20


class Probe:
    """Watches the last rows go through the layers, and scores every position before them.

    A position's score is the most that any of those rows attends to it, squared, and summed
    over heads and layers. Squaring lets the few heads that look things up outvote the many
    that attend a little to everything.
    """

    def __init__(self, cache: PagedCache, batch: PagedAttention, positions: range) -> None:
        """`batch` is of just these positions."""
        self._cache = cache
        self._batch = batch
        self._positions = positions
        self._scores = torch.zeros(positions.start, device=cache.layers.device)

    def watch(self, view: LayerView) -> None:
        if view.index < min(_FIRST_LAYER, len(self._cache.layers) - 1):
            return
        queries = view.queries[-len(self._positions) :]
        peaks = self._batch.peaks(queries, self._cache.layers[view.index])
        self._scores += peaks.square_().sum(0)[: len(self._scores)]

    def choose(self, count: int, among: range) -> list[int]:
        """At least `count` rows, in order."""
        if count >= len(among):
            return list(among)
        end = among.stop
        scores = pad(self._scores[None, among.start : end], (_SPREAD_FORWARD, _SPREAD_BACK))
        # One window for each run: the run itself, and the positions that spread into it.
        scores = pad(scores, (0, -len(among) % _RUN))
        best = max_pool1d(scores, _SPREAD_FORWARD + _RUN + _SPREAD_BACK, _RUN)[0]
        # Neighbouring runs often share their peak, so ties must fall the same way every time.
        runs = best.argsort(descending=True, stable=True)[: -(-count // _RUN)].tolist()
        starts = sorted(among.start + run * _RUN for run in runs)
        return [row for start in starts for row in range(start, min(start + _RUN, end))]
