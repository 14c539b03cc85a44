"""Chooses the rows that go on past the split: those that the prompt's end attends to sharply."""

import random

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, normalize, pad

from shoal.kernels.interface import PagedAttention
from shoal.services.engine.model import LayerView, Model

RUN = 8  # rows are chosen in runs, since a row alone would still see only filled neighbours

_FIRST_LAYER = 2  # those below attend by position or by spelling, whatever the question
# An answer tends to follow the words that the question matches, so scores spread forward:
# far enough for a UUID, since a value that is only partly repaired is copied wrongly.
_SPREAD_BACK, _SPREAD_FORWARD = 4, 44
_FAINTEST_SINK = 0.25  # a score; what lies below it pushes no fact out
_TREND_RUNS = 33
_ALIKE = 0.9  # the cosine above which a run repeats another
_RIVALS = 2  # times as many runs as are wanted, to be searched for repeats


class Probe:
    """Watches the last rows go through the layers, and scores every position before them.

    A position's score is the most that any of those rows attends to it, squared, and summed
    over heads and layers. Squaring lets the few heads that look things up outvote the many
    that attend a little to everything.

    Some models park their attention on a few ordinary tokens. Such a *sink* outscores any fact,
    but draws all the heads of a layer alike. Nothing follows from it, so its score does not spread.
    """

    def __init__(self, model: Model, batch: PagedAttention, positions: range) -> None:
        """`batch` is of just these positions."""
        self._cache = model.cache
        self._spec = model.spec
        self._group = model.device.group
        self._batch = batch
        self._positions = positions
        self._scores = torch.zeros(positions.start, device=model.device.place)
        self._shared = torch.zeros_like(self._scores)  # the part of them that the heads' mean gives

    def watch(self, view: LayerView) -> None:
        spec = self._spec
        if view.index < min(_FIRST_LAYER, spec.layers - 1) or spec.is_recurrent(view.index):
            return
        queries = view.queries[-len(self._positions) :]
        pages = self._cache.layers[spec.planes_below(view.index)]
        peaks = self._batch.peaks(queries, pages, spec.window)[:, : len(self._scores)]
        heads = len(peaks) * self._group.size
        self._shared += self._group.all_reduce(peaks.sum(0)).square_() / heads
        self._scores += peaks.square_().sum(0)

    def run_scores(self, among: range) -> Tensor:
        scores = self._group.all_reduce(self._scores[among.start : among.stop].clone())
        is_sink = self._shared[among.start : among.stop] > (scores / 2).clamp_min(_FAINTEST_SINK)
        spread = _best_near_each_run(scores * ~is_sink, _SPREAD_FORWARD, _SPREAD_BACK)
        return spread.maximum(_best_near_each_run(scores, 0, 0))


def _best_near_each_run(scores: Tensor, before: int, after: int) -> Tensor:
    padded = pad(scores[None], (before, after + -len(scores) % RUN))
    return max_pool1d(padded, before + RUN + after, RUN)[0]


def at_random(among: range) -> Tensor:
    """Scores that know nothing, to measure the others against."""
    rng = random.Random(among.stop)
    return torch.tensor([rng.random() for _ in among[::RUN]])


def debiased(scores: Tensor) -> Tensor:
    """Each run's score against its surroundings', since attention favours a prompt's two ends."""
    logs = scores.clamp_min(1e-30).log()[None]
    return (logs - avg_pool1d(logs, _TREND_RUNS, 1, _TREND_RUNS // 2, count_include_pad=False))[0]


def without_repeats(scores: Tensor, seams: Tensor, count: int) -> Tensor:
    """Puts last each of the best runs whose seams are nearly those of a better one."""
    rivals = _ranked(scores)[: _RIVALS * -(-count // RUN)]
    centred = pad(seams.float() - seams.float().mean(0), (0, 0, 0, -len(seams) % RUN))
    runs = normalize(centred.view(len(scores), RUN, -1).mean(1).index_select(0, rivals))
    repeats = ((runs @ runs.T).tril_(-1) > _ALIKE).any(1)
    return scores.index_copy(0, rivals, scores[rivals].masked_fill(repeats, -torch.inf))


def best_runs(scores: Tensor, count: int, among: range) -> list[range]:
    """Runs of about `count` rows in all, the best first."""
    runs = _ranked(scores)[: -(-count // RUN)].tolist()
    return [among[run * RUN : (run + 1) * RUN] for run in runs]


def _ranked(scores: Tensor) -> Tensor:
    """Neighbouring runs often share their peak, so ties must fall the same way every time."""
    return scores.argsort(descending=True, stable=True)
