"""Plans a batch's attention and launches the Triton kernels, without synchronising with the GPU."""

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
from shoal.kernels.triton.decode import MIN_PART_KEYS, decode_attention, merge_parts
from shoal.kernels.triton.key_weights import sum_key_weights
from shoal.kernels.triton.peaks import max_key_weights
from shoal.kernels.triton.prefill import build_sparse_tables, prefill_attention
from shoal.kernels.triton.rope import rotate_queries, write_kv
from shoal.kernels.triton.tiling import Tiling, tiling_for
from shoal.kernels.upload import sent, upload

_MIN_DOT_SIZE = 16
_TARGET_PROGRAMS = 1024  # several for each multiprocessor
_MIN_PARTS, _MAX_PARTS = 8, 64  # even in a large batch, a long sequence needs several programs
_LISTED_AT_ONCE = 256


class DecodeAttention:
    """Runs attention for one row of each sequence. It reads `paging` only on the device."""

    def __init__(
        self, paging: Paging, block_size: int, frequencies: Tensor, *, capability: int
    ) -> None:
        self._paging = paging.lengths, paging.starts, paging.tables
        self._block_size = block_size
        self._capability = capability
        self._device = frequencies.device
        self._max_length = len(paging.tables) * block_size
        self._head_dim = 2 * len(frequencies)
        self._padded_dim = max(next_power_of_2(self._head_dim), _MIN_DOT_SIZE)
        angles = (paging.lengths[:, None] - 1) * frequencies
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

    def write(self, kv: Tensor, pages: Tensor | Int8Pages) -> None:
        self._write(kv, *_split(pages), layers=1)

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        self._write(kv, layers, None, len(layers))

    def attend(
        self,
        queries: Tensor,
        pages: Tensor | Int8Pages,
        window: int | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        self._attend_decode(queries, pages, window, sinks, out)
        return out

    @cached_property
    def _decode_rows(self) -> Tensor:
        return torch.arange(len(self._cos_sin), dtype=torch.int32, device=self._device)

    def _write(self, kv: Tensor, pages: Tensor, scales: Tensor | None, layers: int) -> None:
        write_kv[len(kv), layers](
            kv, kv.stride(0), self._cos_sin, *self._paging,
            pages, scales, pages.shape[-5] * self._block_size,
            **self._constants(pages), PADDED_HEADS=next_power_of_2(pages.shape[-2]),
        )  # fmt: skip

    def _attend_decode(
        self,
        queries: Tensor,
        pages: Tensor | Int8Pages,
        window: int | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        numbers, scales = _split(pages)
        count, heads, kv_heads = len(self._decode_rows), queries.shape[1], numbers.shape[3]
        parts = min(max(_TARGET_PROGRAMS // (count * kv_heads), _MIN_PARTS), _MAX_PARTS)
        parts = min(parts, cdiv(self._max_length, MIN_PART_KEYS.value))
        partial_out = queries.new_empty((count, heads, parts, self._head_dim), dtype=torch.float32)
        partial_lse = queries.new_empty((count, heads, parts), dtype=torch.float32)
        tile = self._tiling(queries).decode
        decode_attention[kv_heads, count, parts](
            queries, queries.stride(0), self._cos_sin, partial_out, partial_lse,
            numbers, scales, *self._paging, self._decode_rows, window,
            HEADS=heads, **self._constants(numbers), TILE_KEYS=tile.columns,
            PADDED_GROUP=max(next_power_of_2(heads // kv_heads), tile.rows), **tile.launch,
        )  # fmt: skip
        merge_parts[heads, count](
            partial_out, partial_lse, out, self._paging[0], self._decode_rows, window, sinks, parts,
            heads, self._head_dim, self._padded_dim, _MAX_PARTS,
        )  # fmt: skip

    def _constants(self, pages: Tensor) -> dict[str, int]:
        return {
            "KV_HEADS": pages.shape[-2],
            "HEAD_DIM": self._head_dim,
            "PADDED_DIM": self._padded_dim,
            "BLOCK_SIZE": self._block_size,
        }

    def _tiling(self, queries: Tensor) -> Tiling:
        return tiling_for(self._capability, self._padded_dim, queries.element_size())


class TritonAttention(DecodeAttention):
    """Implements `PagedAttention` for any mixture of prefill and decode rows."""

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
        self._max_length = max(rows.positions[-1] for rows in batch) + 1
        self._decode_row_list = [first for first, end in pairwise(ends) if end == first + 1]
        self._prefill_spans = [(first, end) for first, end in pairwise(ends) if end > first + 1]
        self._tiles: Tensor | None = None

    def attend(
        self,
        queries: Tensor,
        pages: Tensor | Int8Pages,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        if self._prefill_spans or kept is not None:
            self._attend_prefill(self.rotate(queries), pages, window, kept, sinks, out)
        if self._decode_row_list and kept is None:
            self._attend_decode(queries, pages, window, sinks, out)
        return out

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        rows, heads, _ = queries.shape
        lengths, _, table = self._paging
        arguments = self.rotate(queries), pages, lengths, table, rows, self._max_length, window
        tile = self._tiling(queries).peaks
        constants = {"HEADS": heads, "TILE_ROWS": tile.rows, "TILE_KEYS": tile.columns}
        constants |= self._constants(pages) | tile.launch
        tiles = cdiv(self._max_length, tile.columns)
        tile_lse = queries.new_empty((heads, tiles, rows), dtype=torch.float32)
        peaks = queries.new_empty((heads, self._max_length), dtype=torch.float32)
        max_key_weights[heads, tiles](*arguments, None, tile_lse, **constants)
        max_key_weights[heads, tiles](*arguments, tile_lse.logsumexp(1), peaks, **constants)
        return peaks

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        rows, heads, _ = queries.shape
        arguments = self.rotate(queries), pages, *self._paging, self._max_length
        tile = self._tiling(queries).decode
        group = max(next_power_of_2(heads // pages.shape[3]), tile.rows)
        constants = {"HEADS": heads, "PADDED_GROUP": group, "TILE_KEYS": tile.columns}
        constants |= self._constants(pages) | tile.launch
        tiles = cdiv(self._max_length, tile.columns)
        tile_lse = queries.new_empty((rows, tiles, heads), dtype=torch.float32)
        sum_key_weights[rows, tiles](*arguments, None, tile_lse, **constants)
        sum_key_weights[rows, tiles](*arguments, tile_lse.logsumexp(1), out, **constants)

    def rotate(self, queries: Tensor) -> Tensor:
        """Applies RoPE to queries, in a new contiguous tensor."""
        rows, heads, _ = queries.shape
        out = queries.new_empty(queries.shape)
        rotate_queries[(rows,)](
            queries, queries.stride(0), self._cos_sin, out,
            heads, self._head_dim, next_power_of_2(heads), self._padded_dim,
        )  # fmt: skip
        return out

    @cached_property
    def _decode_rows(self) -> Tensor:
        return upload(self._decode_row_list, self._device, torch.int32)

    @cached_property
    def _sparse_tiles(self) -> Tensor:
        sizes = (len(list(rows)) for _, rows in groupby(stretches_of(self._batch)))
        return upload(list(pairwise(accumulate(sizes, initial=0))), self._device, torch.int32)

    def _dense_tiles(self, rows: int) -> Tensor:
        if self._tiles is None:
            tiles = [
                (start, min(start + rows, end))
                for first, end in self._prefill_spans
                for start in range(first, end, rows)
            ]
            self._tiles = upload(tiles, self._device, torch.int32)
        return self._tiles

    def _attend_prefill(
        self,
        rotated: Tensor,
        pages: Tensor | Int8Pages,
        window: int | None,
        kept: Tensor | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        numbers, scales = _split(pages)
        heads, run = rotated.shape[1], math.gcd(self._block_size, STRETCH)
        sparsity: tuple[Tensor | int | None, ...] = (None,) * 4
        if kept is None:
            tile = self._tiling(rotated).dense
            tiles = self._dense_tiles(tile.rows)
        else:
            tile, tiles = self._tiling(rotated).sparse, self._sparse_tiles
            flags, key_blocks = kept[:, : len(tiles)].contiguous().view(torch.uint8), kept.shape[2]
            tables = tiles.new_empty((heads, len(tiles), key_blocks * STRETCH // run))
            counts = tiles.new_empty((heads, len(tiles)))
            sparsity = flags, key_blocks, tables, counts
            build_sparse_tables[heads, len(tiles)](
                flags, *self._paging, tiles, window, key_blocks, tables, counts,
                self._block_size, run, _LISTED_AT_ONCE,
            )  # fmt: skip
        prefill_attention[heads, len(tiles)](
            rotated, out, numbers, scales, *self._paging, tiles, window, sinks, *sparsity,
            HEADS=heads, **self._constants(numbers), RUN=run,
            TILE_ROWS=tile.rows, TILE_KEYS=tile.columns, **tile.launch,
        )  # fmt: skip


def _split(pages: Tensor | Int8Pages) -> tuple[Tensor, Tensor | None]:
    return (pages.numbers, pages.scales) if isinstance(pages, Int8Pages) else (pages, None)
