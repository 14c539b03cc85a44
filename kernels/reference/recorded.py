"""The plain torch twin of the attention that a CUDA graph records. It reads rows on the host."""

import torch
from torch import Tensor

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.paging import RecordedRows
from shoal.kernels.reference.attention import ReferenceAttention


class ReferenceRecordedAttention:
    """Implements `RecordedAttention`. A row that is neither single nor in a tile gets NaN."""

    def __init__(self, rows: RecordedRows, block_size: int, frequencies: Tensor) -> None:
        paging = rows.paging
        self._lengths, self._starts = paging.lengths.tolist(), paging.starts.tolist()
        self._tables = paging.tables.tolist()
        self._block_size = block_size
        self._frequencies = frequencies
        singles = [range(row, row + 1) for row, n in enumerate(rows.single_lengths.tolist()) if n]
        self._spans = singles + [range(*tile) for tile in rows.tiles.tolist() if tile[0] < tile[1]]
        self._attending = [row for span in self._spans for row in span]
        self._weighed = {row: to for row, to in enumerate(rows.weight_rows.tolist()) if to >= 0}
        self._twin = self._plan(self._spans) if self._spans else None

    def write(self, kv: Tensor, pages: Tensor) -> None:
        if self._twin is not None:
            self._twin.write(kv[self._attending], pages)

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        out, rows = torch.full_like(queries, torch.nan), self._attending
        if self._twin is not None:
            out[rows] = self._twin.attend(queries[rows], pages, window, sinks=sinks)
        return out

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        for row, to in self._weighed.items():
            own = self._plan([range(row, row + 1)])
            own.add_key_weights(queries[row : row + 1], pages, out[to : to + 1])

    def _plan(self, spans: list[range]) -> ReferenceAttention:
        batch = [
            SequenceSlice(
                [self._lengths[row] - 1 for row in span], self._tables[self._starts[span[0]] :]
            )
            for span in spans
        ]
        return ReferenceAttention(batch, self._block_size, self._frequencies)
