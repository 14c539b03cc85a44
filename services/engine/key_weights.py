"""Finds which cached tokens a step's rows attend to, for checked decoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import RecordedAttention, SequenceSlice
from shoal.kernels.upload import upload
from shoal.services.engine.model import LayerView, Model
from shoal.services.engine.spec import ModelSpec

# Retrieval heads are few, and lie between these depths. Watching only some of the layers there
# misses most of what an answer copies. Those below the split matter too: their keys are computed,
# so they find a row whose filled keys draw no attention.
_WATCHED_DEPTHS = 0.4, 0.87


def watched_layers(spec: ModelSpec) -> list[int]:
    """Returns the layers whose attention a check reads. One with a window retrieves little."""
    lowest, end = (round(depth * spec.layers) for depth in _WATCHED_DEPTHS)
    return [layer for layer in range(min(lowest, end - 1), end) if not spec.attention(layer).window]


class WatchedQueries:
    """A layer hook that keeps the queries of the watched layers, lowest first."""

    def __init__(self, spec: ModelSpec) -> None:
        self._layers = watched_layers(spec)
        self.queries: list[Tensor] = []

    def __call__(self, view: LayerView) -> None:
        if view.index in self._layers:
            self.queries.append(view.queries)


class WeighingAttention:
    """Wraps a recorded step's attention, and adds to `out` the key weights of the watched layers.

    It is also the step's layer hook, by which it knows the layer.
    """

    def __init__(self, spec: ModelSpec, batch: RecordedAttention, out: Tensor) -> None:
        self._layers = watched_layers(spec)
        self._batch = batch
        self._out = out
        self._is_watched = False

    def __call__(self, view: LayerView) -> None:
        self._is_watched = view.index in self._layers

    def write(self, kv: Tensor, pages: Tensor) -> None:
        self._batch.write(kv, pages)

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        attended = self._batch.attend(queries, pages, window, sinks=sinks)
        if self._is_watched:
            self._batch.add_key_weights(queries, pages, self._out)
        return attended


@dataclass(frozen=True)
class CheckedRows:
    """The rows of a batch whose attention is wanted."""

    rows: Sequence[int]  # their indexes in the batch
    slices: Sequence[SequenceSlice]  # where the same rows sit in their sequences


def key_weights(model: Model, checked: CheckedRows, queries: Sequence[Tensor]) -> Tensor:
    """Returns attention weights [rows, keys], squared and summed over heads and watched layers.

    Squaring lets the few heads that look something up outvote the many that attend a little to
    everything. `queries` are the watched layers', for the whole batch.
    """
    place, batch = model.device.place, model.plan(checked.slices)
    keys = max(part.positions[-1] for part in checked.slices) + 1
    sums = torch.zeros(len(checked.rows), keys, device=place)
    rows = upload(checked.rows, place)
    for layer, layer_queries in zip(watched_layers(model.spec), queries, strict=True):
        batch.add_key_weights(layer_queries.index_select(0, rows), model.cache.layers[layer], sums)
    return model.device.group.all_reduce(sums)
