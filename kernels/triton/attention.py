"""Plans a batch's attention, and launches the kernels. Nothing here waits for the GPU."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal.kernels.interface import STRETCH, SequenceSlice, stretches_of
from shoal.kernels.paging import Paging, pack, unpack
from shoal.kernels.reference.pages import Int8Pages
from shoal.kernels.triton.decode import FEWEST_KEYS, decode_attention, join_parts
from shoal.kernels.triton.key_weights import weigh_keys
from shoal.kernels.triton.peaks import score_keys
from shoal.kernels.triton.prefill import list_kept, prefill_attention
from shoal.kernels.triton.rope import turn_queries, write_rows
from shoal.kernels.triton.tiling import Tiling, tiling_for
from shoal.kernels.upload import sent, upload

_SMALLEST_DOT = 16
_BUSY_PROGRAMS = 1024  # several for each multiprocessor
_FEWEST_PARTS, _MOST_PARTS = 8, 64  # even in a large batch, one long sequence must be shared out
_LISTED_AT_ONCE = 256


class SingleRows:
    """Attention for one row of each sequence. It reads `paging` only on the device."""

    def __init__(
        self, paging: Paging, block_size: int, frequencies: Tensor, *, capability: int
    ) -> None:
        self._paging = paging.lengths, paging.starts, paging.tables
        self._block_size = block_size
        self._capability = capability
        self._device = frequencies.device
        self._longest = len(paging.tables) * block_size
        self._head_dim = 2 * len(frequencies)
        self._padded_dim = max(next_power_of_2(self._head_dim), _SMALLEST_DOT)
        angles = (paging.lengths[:, None] - 1) * frequencies
        self._turns = torch.cat([angles.cos(), angles.sin()], dim=1)

    def write(self, kv: Tensor, pages: Tensor | Int8Pages) -> None:
        self._write(kv, *_split(pages), layers=1)

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        self._write(kv, layers, None, len(layers))

    def attend(
        self, queries: Tensor, pages: Tensor | Int8Pages, window: int | None = None
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        self._attend_singles(queries, pages, window, out)
        return out

    @cached_property
    def _singles(self) -> Tensor:
        return torch.arange(len(self._turns), dtype=torch.int32, device=self._device)

    def _write(self, kv: Tensor, pages: Tensor, scales: Tensor | None, layers: int) -> None:
        write_rows[len(kv), layers](
            kv, kv.stride(0), self._turns, *self._paging,
            pages, scales, pages.shape[-5] * self._block_size,
            **self._shape(pages), PADDED_HEADS=next_power_of_2(pages.shape[-2]),
        )  # fmt: skip

    def _attend_singles(
        self, queries: Tensor, pages: Tensor | Int8Pages, window: int | None, out: Tensor
    ) -> None:
        numbers, scales = _split(pages)
        count, heads, kv_heads = len(self._singles), queries.shape[1], numbers.shape[3]
        parts = min(max(_BUSY_PROGRAMS // (count * kv_heads), _FEWEST_PARTS), _MOST_PARTS)
        parts = min(parts, cdiv(self._longest, FEWEST_KEYS.value))
        partial_out = queries.new_empty((count, heads, parts, self._head_dim), dtype=torch.float32)
        partial_lse = queries.new_empty((count, heads, parts), dtype=torch.float32)
        tile = self._tiling(queries).decode
        decode_attention[kv_heads, count, parts](
            queries, queries.stride(0), self._turns, partial_out, partial_lse,
            numbers, scales, *self._paging, self._singles, window,
            HEADS=heads, **self._shape(numbers), TILE_KEYS=tile.columns,
            PADDED_GROUP=max(next_power_of_2(heads // kv_heads), tile.rows), **tile.launch,
        )  # fmt: skip
        join_parts[heads, count](
            partial_out, partial_lse, out, self._paging[0], self._singles, window, parts,
            heads, self._head_dim, self._padded_dim, _MOST_PARTS,
        )  # fmt: skip

    def _shape(self, pages: Tensor) -> dict[str, int]:
        return {
            "KV_HEADS": pages.shape[-2],
            "HEAD_DIM": self._head_dim,
            "PADDED_DIM": self._padded_dim,
            "BLOCK_SIZE": self._block_size,
        }

    def _tiling(self, queries: Tensor) -> Tiling:
        return tiling_for(self._capability, self._padded_dim, queries.element_size())


class TritonAttention(SingleRows):
    """Attention for any batch."""

    def __init__(
        self,
        batch: Sequence[SequenceSlice],
        block_size: int,
        frequencies: Tensor,
        *,
        capability: int,
    ) -> None:
        ends = list(accumulate((len(rows.positions) for rows in batch), initial=0))
        packed = pack([(rows.positions, rows.blocks) for rows in batch], block_size, ends[-1])
        paging = unpack(sent(packed, frequencies.device), ends[-1], ends[-1])
        super().__init__(paging, block_size, frequencies, capability=capability)
        self._batch = batch
        self._longest = max(rows.positions[-1] for rows in batch) + 1
        self._single_rows = [first for first, end in pairwise(ends) if end == first + 1]
        self._spans = [(first, end) for first, end in pairwise(ends) if end > first + 1]
        self._tiles: Tensor | None = None

    def attend(
        self,
        queries: Tensor,
        pages: Tensor | Int8Pages,
        window: int | None = None,
        kept: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        if self._spans or kept is not None:
            self._attend_tiles(self.rotate(queries), pages, window, kept, out)
        if self._single_rows and kept is None:
            self._attend_singles(queries, pages, window, out)
        return out

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        rows, heads, _ = queries.shape
        lengths, _, table = self._paging
        given = self.rotate(queries), pages, lengths, table, rows, self._longest, window
        tile = self._tiling(queries).peaks
        shape = {"HEADS": heads, "TILE_ROWS": tile.rows, "TILE_KEYS": tile.columns}
        shape |= self._shape(pages) | tile.launch
        tiles = cdiv(self._longest, tile.columns)
        sums = queries.new_empty((heads, tiles, rows), dtype=torch.float32)
        peaks = queries.new_empty((heads, self._longest), dtype=torch.float32)
        score_keys[heads, tiles](*given, None, sums, **shape)
        score_keys[heads, tiles](*given, sums.logsumexp(1), peaks, **shape)
        return peaks

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        rows, heads, _ = queries.shape
        given = self.rotate(queries), pages, *self._paging, self._longest
        tile = self._tiling(queries).decode
        group = max(next_power_of_2(heads // pages.shape[3]), tile.rows)
        shape = {"HEADS": heads, "PADDED_GROUP": group, "TILE_KEYS": tile.columns}
        shape |= self._shape(pages) | tile.launch
        tiles = cdiv(self._longest, tile.columns)
        sums = queries.new_empty((rows, tiles, heads), dtype=torch.float32)
        weigh_keys[rows, tiles](*given, None, sums, **shape)
        weigh_keys[rows, tiles](*given, sums.logsumexp(1), out, **shape)

    def rotate(self, queries: Tensor) -> Tensor:
        rows, heads, _ = queries.shape
        out = queries.new_empty(queries.shape)
        turn_queries[(rows,)](
            queries, queries.stride(0), self._turns, out,
            heads, self._head_dim, next_power_of_2(heads), self._padded_dim,
        )  # fmt: skip
        return out

    @cached_property
    def _singles(self) -> Tensor:
        return upload(self._single_rows, self._device, torch.int32)

    @cached_property
    def _stretch_tiles(self) -> Tensor:
        sizes = (len(list(rows)) for _, rows in groupby(stretches_of(self._batch)))
        return upload(list(pairwise(accumulate(sizes, initial=0))), self._device, torch.int32)

    def _dense_tiles(self, rows: int) -> Tensor:
        if self._tiles is None:
            tiles = [
                (start, min(start + rows, end))
                for first, end in self._spans
                for start in range(first, end, rows)
            ]
            self._tiles = upload(tiles, self._device, torch.int32)
        return self._tiles

    def _attend_tiles(
        self,
        turned: Tensor,
        pages: Tensor | Int8Pages,
        window: int | None,
        kept: Tensor | None,
        out: Tensor,
    ) -> None:
        numbers, scales = _split(pages)
        heads, run = turned.shape[1], math.gcd(self._block_size, STRETCH)
        sparsity: tuple[Tensor | int | None, ...] = (None,) * 4
        if kept is None:
            tile = self._tiling(turned).dense
            tiles = self._dense_tiles(tile.rows)
        else:
            tile, tiles = self._tiling(turned).sparse, self._stretch_tiles
            flags, stretches = kept[:, : len(tiles)].contiguous().view(torch.uint8), kept.shape[2]
            tables = tiles.new_empty((heads, len(tiles), stretches * STRETCH // run))
            counts = tiles.new_empty((heads, len(tiles)))
            sparsity = flags, stretches, tables, counts
            list_kept[heads, len(tiles)](
                flags, *self._paging, tiles, window, stretches, tables, counts,
                self._block_size, run, _LISTED_AT_ONCE,
            )  # fmt: skip
        prefill_attention[heads, len(tiles)](
            turned, out, numbers, scales, *self._paging, tiles, window, *sparsity,
            HEADS=heads, **self._shape(numbers), RUN=run,
            TILE_ROWS=tile.rows, TILE_KEYS=tile.columns, **tile.launch,
        )  # fmt: skip


def _split(pages: Tensor | Int8Pages) -> tuple[Tensor, Tensor | None]:
    return (pages.numbers, pages.scales) if isinstance(pages, Int8Pages) else (pages, None)
