"""Plans a batch's attention and launches the Triton kernels, without synchronising with the GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice, query_blocks_of
from shoal.kernels.paging import Paging, RecordedRows, pack, unpack
from shoal.kernels.triton.decode import MIN_PART_KEYS, decode_attention, merge_parts
from shoal.kernels.triton.key_weights import sum_key_weights
from shoal.kernels.triton.libraries import AttentionLibrary
from shoal.kernels.triton.pages import gather_pages
from shoal.kernels.triton.peaks import max_key_weights
from shoal.kernels.triton.prefill import build_sparse_tables, prefill_attention
from shoal.kernels.triton.rope import rotate_queries, write_kv
from shoal.kernels.triton.tiling import Tile, Tiling
from shoal.kernels.upload import sent, upload

_MIN_DOT_SIZE = 16
_TARGET_PROGRAMS = 1024  # several for each multiprocessor
_MIN_PARTS, _MAX_PARTS = 8, 64  # even in a large batch, a long sequence needs several programs
_LISTED_AT_ONCE = 256
_FEWEST_LIBRARY_ROWS = 512  # fewer would not repay the gathering of their keys


@dataclass(frozen=True)
class AttentionChoice:
    """How attention of one shape runs on this GPU."""

    tiling: Tiling
    library: AttentionLibrary | None = None  # for long dense chunks, if it beats our kernel


Choose = Callable[[Tensor, Tensor], AttentionChoice]
"""Returns the choice for queries and pages of these shapes and types."""


class _Launcher:
    """Launches the kernels for some rows. It reads `paging` only on the device."""

    def __init__(
        self, paging: Paging, block_size: int, frequencies: Tensor, choose: Choose
    ) -> None:
        self._paging = paging.lengths, paging.starts, paging.tables
        self._block_size = block_size
        self._choose = choose
        self._device = frequencies.device
        self._max_length = len(paging.tables) * block_size
        self._head_dim = 2 * len(frequencies)
        self._padded_dim = max(next_power_of_2(self._head_dim), _MIN_DOT_SIZE)
        angles = (paging.lengths[:, None] - 1) * frequencies
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

    def write(self, kv: Tensor, pages: Tensor) -> None:
        self._write(kv, pages, 1)

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        self._write(kv, layers, len(layers))

    def _write(self, kv: Tensor, pages: Tensor, layers: int) -> None:
        write_kv[len(kv), layers](
            kv, kv.stride(0), self._cos_sin, *self._paging,
            pages, pages.shape[-5] * self._block_size,
            **self._constants(pages), PADDED_HEADS=next_power_of_2(pages.shape[-2]),
        )  # fmt: skip

    def _rotate(self, queries: Tensor) -> Tensor:
        """Applies RoPE to queries, in a new contiguous tensor."""
        rows, heads, _ = queries.shape
        out = queries.new_empty(queries.shape)
        rotate_queries[(rows,)](
            queries, queries.stride(0), self._cos_sin, out,
            heads, self._head_dim, next_power_of_2(heads), self._padded_dim,
        )  # fmt: skip
        return out

    def _attend_singly(
        self,
        queries: Tensor,
        pages: Tensor,
        window: int | None,
        sinks: Tensor | None,
        out: Tensor,
        rows: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """Attends for each of these rows by itself, and returns their base-2 log-sum-exps."""
        count, heads = len(rows), queries.shape[1]
        parts = self._parts(count * pages.shape[3], MIN_PART_KEYS.value)
        partial_out = queries.new_empty((count, heads, parts, self._head_dim), dtype=torch.float32)
        partial_lse = queries.new_empty((count, heads, parts), dtype=torch.float32)
        lse = queries.new_empty((count, heads), dtype=torch.float32)
        decode_attention[pages.shape[3], count, parts](
            queries, queries.stride(0), self._cos_sin, partial_out, partial_lse,
            pages, lengths, *self._paging[1:], rows, window,
            **self._single_row_constants(queries, pages),
        )  # fmt: skip
        merge_parts[heads, count](
            partial_out, partial_lse, out, lse, lengths, rows, window, sinks, parts,
            heads, self._head_dim, self._padded_dim, _MAX_PARTS,
        )  # fmt: skip
        return lse

    def _attend_by_tile(
        self,
        rotated: Tensor,
        pages: Tensor,
        window: int | None,
        sinks: Tensor | None,
        out: Tensor,
        tiles: Tensor,
        tile: Tile,
        kept: Tensor | None = None,
    ) -> None:
        heads, run = rotated.shape[1], math.gcd(self._block_size, SPARSE_BLOCK)
        sparsity: tuple[Tensor | int | None, ...] = (None,) * 4
        if kept is not None:
            flags, key_blocks = kept[:, : len(tiles)].contiguous().view(torch.uint8), kept.shape[2]
            tables = tiles.new_empty((heads, len(tiles), key_blocks * SPARSE_BLOCK // run))
            counts = tiles.new_empty((heads, len(tiles)))
            sparsity = flags, key_blocks, tables, counts
            build_sparse_tables[heads, len(tiles)](
                flags, *self._paging, tiles, window, key_blocks, tables, counts,
                self._block_size, run, _LISTED_AT_ONCE,
            )  # fmt: skip
        prefill_attention[heads, len(tiles)](
            rotated, out, pages, *self._paging, tiles, window, sinks, *sparsity,
            HEADS=heads, **self._constants(pages), RUN=run,
            TILE_ROWS=tile.rows, TILE_KEYS=tile.columns, **tile.launch,
        )  # fmt: skip

    def _weigh(
        self, queries: Tensor, pages: Tensor, lse: Tensor, targets: Tensor, out: Tensor
    ) -> None:
        constants = self._single_row_constants(queries, pages)
        sum_key_weights[len(lse), self._parts(len(lse), constants["TILE_KEYS"])](
            queries, queries.stride(0), self._cos_sin, lse, pages, *self._paging,
            targets, out, out.stride(0), **constants,
        )  # fmt: skip

    def _parts(self, programs: int, fewest_keys: int) -> int:
        """Returns how many ways to cut the keys, so that so many programs fill a GPU."""
        parts = min(max(_TARGET_PROGRAMS // programs, _MIN_PARTS), _MAX_PARTS)
        return min(parts, -(-self._max_length // fewest_keys))

    def _single_row_constants(self, queries: Tensor, pages: Tensor) -> dict[str, int]:
        tile, heads = self._choose(queries, pages).tiling.decode, queries.shape[1]
        group = max(next_power_of_2(heads // pages.shape[3]), tile.rows)
        own = {"HEADS": heads, "PADDED_GROUP": group, "TILE_KEYS": tile.columns}
        return own | self._constants(pages) | tile.launch

    def _constants(self, pages: Tensor) -> dict[str, int]:
        return {
            "KV_HEADS": pages.shape[-2],
            "HEAD_DIM": self._head_dim,
            "PADDED_DIM": self._padded_dim,
            "BLOCK_SIZE": self._block_size,
        }

    def _first_rows(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._device)


class TritonRecordedAttention(_Launcher):
    """Implements `RecordedAttention`, with launches that depend only on the tensors' shapes."""

    def __init__(
        self, rows: RecordedRows, block_size: int, frequencies: Tensor, *, choose: Choose
    ) -> None:
        super().__init__(rows.paging, block_size, frequencies, choose)
        self._rows = rows
        self._singles = self._first_rows(len(rows.single_lengths))
        self._lse: Tensor | None = None

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        out, rows = queries.new_empty(queries.shape), self._rows
        common = pages, window, sinks, out
        if len(self._singles):  # first, since it zeroes the rows that are in tiles
            self._lse = self._attend_singly(queries, *common, self._singles, rows.single_lengths)
        if len(rows.tiles):
            tile = self._choose(queries, pages).tiling.sparse
            self._attend_by_tile(self._rotate(queries), *common, rows.tiles, tile)
        return out

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        assert self._lse is not None
        self._weigh(queries, pages, self._lse, self._rows.weight_rows, out)


class TritonAttention(_Launcher):
    """Implements `PagedAttention` for any mixture of prefill and decode rows."""

    def __init__(
        self,
        batch: Sequence[SequenceSlice],
        block_size: int,
        frequencies: Tensor,
        *,
        choose: Choose,
    ) -> None:
        ends = list(accumulate((len(rows.positions) for rows in batch), initial=0))
        packed = pack([(rows.positions, rows.blocks) for rows in batch], block_size, ends[-1])
        paging = unpack(sent(packed, frequencies.device), ends[-1], ends[-1])
        super().__init__(paging, block_size, frequencies, choose)
        self._batch = batch
        self._max_length = max(rows.positions[-1] for rows in batch) + 1
        self._single_rows = [first for first, end in pairwise(ends) if end == first + 1]
        spans = zip(pairwise(ends), batch, strict=True)
        self._chunks = {range(*span): rows for span, rows in spans if len(rows.positions) > 1}
        self._tiles: dict[tuple[int, tuple[range, ...]], Tensor] = {}
        self._tables: dict[range, Tensor] = {}

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out, choice = queries.new_empty(queries.shape), self._choose(queries, pages)
        common = pages, window, sinks, out
        if kept is not None:
            tiles, tile = self._sparse_tiles, choice.tiling.sparse
            self._attend_by_tile(self._rotate(queries), *common, tiles, tile, kept)
            return out
        if self._chunks:
            rotated, spans, tile = self._rotate(queries), tuple(self._chunks), choice.tiling.dense
            if choice.library is not None and window is None and sinks is None:
                spans = self._attend_by_library(choice.library, rotated, pages, out)
            if spans:
                self._attend_by_tile(rotated, *common, self._dense_tiles(tile.rows, spans), tile)
        if self._single_rows:
            self._attend_singly(queries, *common, self._singles, self._paging[0])
        return out

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        rows, heads, _ = queries.shape
        lengths, _, table = self._paging
        arguments = self._rotate(queries), pages, lengths, table, rows, self._max_length, window
        tile = self._choose(queries, pages).tiling.peaks
        constants = {"HEADS": heads, "TILE_ROWS": tile.rows, "TILE_KEYS": tile.columns}
        constants |= self._constants(pages) | tile.launch
        tiles = cdiv(self._max_length, tile.columns)
        tile_lse = queries.new_empty((heads, tiles, rows), dtype=torch.float32)
        peaks = queries.new_empty((heads, self._max_length), dtype=torch.float32)
        max_key_weights[heads, tiles](*arguments, None, tile_lse, **constants)
        max_key_weights[heads, tiles](*arguments, tile_lse.logsumexp(1), peaks, **constants)
        return peaks

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        rows, unused = self._first_rows(len(queries)), queries.new_empty(queries.shape)
        lse = self._attend_singly(queries, pages, None, None, unused, rows, self._paging[0])
        self._weigh(queries, pages, lse, rows, out)

    def _attend_by_library(
        self, library: AttentionLibrary, rotated: Tensor, pages: Tensor, out: Tensor
    ) -> tuple[range, ...]:
        """Attends for the long chunks that have no gaps, and returns the rows of the others."""
        others = []
        for span, rows in self._chunks.items():
            length = rows.positions[-1] + 1
            is_long = length - rows.positions[0] == len(span) >= _FEWEST_LIBRARY_ROWS
            if not is_long or not library.accepts(len(span), length):
                others.append(span)
                continue
            if span not in self._tables:
                blocks = rows.blocks[: cdiv(length, self._block_size)]
                self._tables[span] = upload(blocks, self._device)
            words = gather_pages(pages.flatten(1).view(torch.int64), self._tables[span])
            kv = words.view(pages.dtype).view(-1, *pages.shape[2:])[:length].to(rotated.dtype)
            own = slice(span.start, span.stop)
            out[own] = library.attend(rotated[own], kv[:, 0], kv[:, 1])
        return tuple(others)

    @cached_property
    def _singles(self) -> Tensor:
        return upload(self._single_rows, self._device, torch.int32)

    @cached_property
    def _sparse_tiles(self) -> Tensor:
        sizes = (len(list(rows)) for _, rows in groupby(query_blocks_of(self._batch)))
        return upload(list(pairwise(accumulate(sizes, initial=0))), self._device, torch.int32)

    def _dense_tiles(self, rows: int, spans: tuple[range, ...]) -> Tensor:
        if (rows, spans) not in self._tiles:
            tiles = [(row, min(row + rows, span.stop)) for span in spans for row in span[::rows]]
            self._tiles[rows, spans] = upload(tiles, self._device, torch.int32)
        return self._tiles[rows, spans]
