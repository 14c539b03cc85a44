"""Chooses the rows to repair at prefill: those that the prompt's end attends to sharply."""

import random

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, normalize, pad

from shoal.kernels.interface import PagedAttention
from shoal.services.engine.model import LayerView, Model

RUN = 8  # rows are chosen in runs, since a row alone would still see only filled neighbours

_FIRST_LAYER = 2  # lower layers attend by position or by spelling, whatever the question
# An answer tends to follow the words that the question matches, so scores spread forward:
# far enough for a UUID, since a value that is only partly repaired is copied wrongly.
_SPREAD_BACK, _SPREAD_FORWARD = 4, 44
_MIN_SINK_SCORE = 0.25  # a token that scores less displaces no fact
_TREND_RUNS = 33
_REPEAT_COSINE = 0.9  # the cosine above which a run repeats another
_REPEAT_SEARCH_FACTOR = 2  # this many times the wanted runs are searched for repeats


class Probe:
    """Watches the last rows go through the layers, and scores every position before them.

    A position's score is the most that any of those rows attends to it, squared, and summed
    over heads and layers. Squaring lets the few heads that look things up outvote the many
    that attend a little to everything.

    Some models use a few ordinary tokens as attention sinks. A sink outscores any fact, but draws
    all the heads of a layer alike. No answer follows it, so its score does not spread.
    """

    def __init__(self, model: Model, batch: PagedAttention, positions: range) -> None:
        """`batch` must hold just these positions."""
        self._cache = model.cache
        self._spec = model.spec
        self._group = model.device.group
        self._batch = batch
        self._positions = positions
        self._scores = torch.zeros(positions.start, device=model.device.place)
        self._mean_head_scores = torch.zeros_like(self._scores)  # what the heads' mean alone gives

    def watch(self, view: LayerView) -> None:
        """Adds one layer's attention to the scores. It is a `LayerHook`."""
        spec = self._spec
        if view.index < min(_FIRST_LAYER, spec.layers - 1) or spec.is_recurrent(view.index):
            return
        queries = view.queries[-len(self._positions) :]
        pages = self._cache.layers[spec.planes_below(view.index)]
        window = spec.attention(view.index).window
        peaks = self._batch.peaks(queries, pages, window)[:, : len(self._scores)]
        heads = len(peaks) * self._group.size
        self._mean_head_scores += self._group.all_reduce(peaks.sum(0)).square_() / heads
        self._scores += peaks.square_().sum(0)

    def run_scores(self, candidates: range) -> Tensor:
        """Returns a score for each run of `RUN` rows among the candidates."""
        scores = self._group.all_reduce(self._scores[candidates.start : candidates.stop].clone())
        is_sink = self._mean_head_scores[candidates.start : candidates.stop] > (
            scores / 2
        ).clamp_min(_MIN_SINK_SCORE)
        spread = _max_near_each_run(scores * ~is_sink, _SPREAD_FORWARD, _SPREAD_BACK)
        return spread.maximum(_max_near_each_run(scores, 0, 0))


def _max_near_each_run(scores: Tensor, before: int, after: int) -> Tensor:
    padded = pad(scores[None], (before, after + -len(scores) % RUN))
    return max_pool1d(padded, before + RUN + after, RUN)[0]


def at_random(candidates: range) -> Tensor:
    """Returns random scores for the runs, as a baseline for the other methods."""
    rng = random.Random(candidates.stop)
    return torch.tensor([rng.random() for _ in candidates[::RUN]])


def debiased(scores: Tensor) -> Tensor:
    """Scores each run relative to its neighbours, since attention favours a prompt's ends."""
    logs = scores.clamp_min(1e-30).log()[None]
    return (logs - avg_pool1d(logs, _TREND_RUNS, 1, _TREND_RUNS // 2, count_include_pad=False))[0]


def without_repeats(scores: Tensor, seams: Tensor, count: int) -> Tensor:
    """Demotes each of the best runs whose seams nearly repeat those of a better run."""
    best = _ranked(scores)[: _REPEAT_SEARCH_FACTOR * -(-count // RUN)]
    centred = pad(seams.float() - seams.float().mean(0), (0, 0, 0, -len(seams) % RUN))
    runs = normalize(centred.view(len(scores), RUN, -1).mean(1).index_select(0, best))
    repeats = ((runs @ runs.T).tril_(-1) > _REPEAT_COSINE).any(1)
    return scores.index_copy(0, best, scores[best].masked_fill(repeats, -torch.inf))


def best_runs(scores: Tensor, count: int, candidates: range) -> list[range]:
    """Returns runs of about `count` rows in all, the best first."""
    runs = _ranked(scores)[: -(-count // RUN)].tolist()
    return [candidates[run * RUN : (run + 1) * RUN] for run in runs]


def _ranked(scores: Tensor) -> Tensor:
    """Sorts stably, since neighbouring runs often tie and the choice must be repeatable."""
    return scores.argsort(descending=True, stable=True)
