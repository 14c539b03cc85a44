"""Runs paged attention on the native kernels, and validates what they take on trust."""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import c_int32, c_void_p
from functools import cached_property

import torch
from torch import Tensor

from shoal.kernels.cpu.library import TYPES, Library
from shoal.kernels.cpu.torch_attention import TorchAttention
from shoal.kernels.interface import SPARSE_BLOCK, PagedAttention, SequenceSlice, query_blocks_of

_HEAD_DIMS = range(16, 257, 16)
_NO_WINDOW = 2**30


class _Batch(ctypes.Structure):
    """Mirrors `Batch` in native/pages.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("positions", "row_starts", "tables", "table_starts")),
        ("cos_sin", c_void_p),
        *((name, c_int32) for name in ("sequences", "block_size", "head_dim")),
    )


def plan_attention(
    batch: Sequence[SequenceSlice], block_size: int, frequencies: Tensor, *, library: Library
) -> PagedAttention:
    """Plans a batch for the native kernels, or for torch if they do not support its heads."""
    is_supported = frequencies.dtype is torch.float32 and frequencies.is_contiguous()
    if not is_supported or 2 * frequencies.shape[0] not in _HEAD_DIMS:
        return TorchAttention(batch, block_size, frequencies)
    return NativeAttention(batch, block_size, frequencies, library)


class NativeAttention:
    """The `PagedAttention` of the C++ kernels."""

    def __init__(
        self, batch: Sequence[SequenceSlice], block_size: int, frequencies: Tensor, library: Library
    ) -> None:
        positions, row_starts = array("i"), array("i", [0])
        tables, table_starts = array("I"), array("i")
        for rows in batch:
            table_starts.append(len(tables))
            needed = rows.positions[-1] // block_size + 1
            if len(rows.blocks) < needed:
                raise IndexError(f"position {rows.positions[-1]} is past its sequence's blocks")
            tables.extend(rows.blocks[:needed])
            positions.extend(rows.positions)
            row_starts.append(len(positions))
        # Plain arrays, since each call into torch is slow once a step has flushed the caches.
        count, half = len(positions), frequencies.shape[0]
        cos_sin = array("f", [0]) * (count * 2 * half)
        self._arrays = positions, row_starts, tables, table_starts, cos_sin
        addresses = [values.buffer_info()[0] for values in self._arrays]
        library.calls.rope_cos_sin(addresses[0], count, frequencies.data_ptr(), half, addresses[-1])

        self._batch = batch
        self._calls, self._address_of, self._new_output = (
            library.calls,
            library.address,
            library.output,
        )
        self._rows, self._block_size, self._head_dim = count, block_size, 2 * half
        self._last_block, self._pool_blocks = max(tables), 0
        self._struct = _Batch(*addresses, len(batch), block_size, self._head_dim)
        self._address = ctypes.addressof(self._struct)

    def rebind(self, other: "NativeAttention") -> None:
        """Points the calls recorded with this batch at another batch with as many rows."""
        if other._last_block >= self._pool_blocks:
            raise ValueError(f"block {other._last_block} is outside the pool")
        self._arrays = other._arrays
        ctypes.memmove(self._address, other._address, ctypes.sizeof(_Batch))

    def write(self, kv: Tensor, pages: Tensor) -> None:
        kv_heads = pages.shape[3]
        self._calls.write_pages(*self._arguments(kv, pages, 2, kv_heads), kv_heads, 1, 0)

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        count, kv_heads = layers.shape[0], layers.shape[4]
        arguments = self._arguments(kv, layers[0], count, 2, kv_heads)
        self._calls.write_pages(*arguments, kv_heads, count, layers.stride(0))

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        heads, sinks_address = queries.shape[1], None
        if sinks is not None:
            if (sinks.shape, sinks.stride(), sinks.dtype) != ((heads,), (1,), torch.float32):
                raise ValueError(f"{sinks.dtype} sinks {tuple(sinks.shape)} do not fit the heads")
            sinks_address = self._address_of(sinks)
        sparsity: tuple[int | None, ...] = None, None, 0, 0
        if kept is not None:
            kept = self._checked_mask(kept, heads)
            sparsity = self._address_of(kept), self._query_blocks.buffer_info()[0], *kept.shape[1:]
        out = self._new_output(self._rows, heads, self._head_dim, dtype=queries.dtype)
        arguments = self._arguments(queries, pages, heads)
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        self._calls.attend(
            *arguments,
            heads,
            pages.shape[3],
            window,
            *sparsity,
            sinks_address,
            self._address_of(out),
        )
        return out

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        (rows,), heads = self._batch, queries.shape[1]
        out = self._new_output(heads, rows.positions[-1] + 1, dtype=torch.float32)
        arguments = self._arguments(queries, pages, heads)
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        self._calls.peaks(*arguments, heads, pages.shape[3], window, out.data_ptr())
        return out

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        heads, keys = queries.shape[1], max(rows.positions[-1] for rows in self._batch) + 1
        if out.shape != (self._rows, keys) or out.dtype != torch.float32 or not out.is_contiguous():
            raise ValueError(f"{out.dtype} sums {tuple(out.shape)} do not fit the batch")
        arguments = self._arguments(queries, pages, heads)
        self._calls.add_key_weights(*arguments, heads, pages.shape[3], out.data_ptr(), keys)

    @cached_property
    def _query_blocks(self) -> "array[int]":
        return array("i", query_blocks_of(self._batch))

    def _checked_mask(self, kept: Tensor, heads: int) -> Tensor:
        keys = max(rows.positions[-1] for rows in self._batch) // SPARSE_BLOCK + 1
        if kept.shape[:2] != (heads, self._query_blocks[-1] + 1) or kept.shape[2] < keys:
            raise ValueError(f"a mask of {tuple(kept.shape)} does not fit the batch")
        return kept.bool().contiguous()

    def _arguments(self, x: Tensor, pages: Tensor, *row_shape: int) -> tuple[int, ...]:
        """Validates rows and pages, and returns the arguments that every kernel starts with."""
        blocks, block_size, _, _, head_dim = pages.shape
        strides = x.stride()
        if not (
            x.shape == (self._rows, *row_shape, head_dim)
            and (x.is_contiguous() or _rows_are_contiguous(x.shape, strides))
            and x.dtype is pages.dtype
            and pages.is_contiguous()
            and blocks > self._last_block
            and (block_size, head_dim) == (self._block_size, self._head_dim)
        ):
            raise ValueError(
                f"{x.dtype} rows {tuple(x.shape)} and {pages.dtype} pages {tuple(pages.shape)} "
                "do not fit the batch, or are not contiguous"
            )
        self._pool_blocks = blocks
        return (
            self._address,
            TYPES[x.dtype],
            self._address_of(x),
            strides[0],
            self._address_of(pages),
        )


def _rows_are_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
