"""The kernels for CUDA: attention in Triton, and products through cuBLAS."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from triton import next_power_of_2

from shoal.kernels.int8 import Int8Linear
from shoal.kernels.interface import Kernels, Rows
from shoal.kernels.reference.attention import ReferenceAttention
from shoal.kernels.reference.products import Stepwise, TorchInt8Product, TorchLinear
from shoal.kernels.triton.cache_write import write_rows
from shoal.kernels.triton.decode import decode_attention, join_parts
from shoal.kernels.triton.prefill import prefill_attention

TILE_ROWS = 64
PARTS = 16
_SMALLEST_DOT = 16


def shape_constants(heads: int, pages: Tensor) -> dict[str, int]:
    """The compile-time arguments that both attention kernels take."""
    _, block_size, _, kv_heads, head_dim = pages.shape
    padded_dim = max(next_power_of_2(head_dim), _SMALLEST_DOT)
    wide = padded_dim * pages.element_size() > 256  # such tiles would not fit in shared memory
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": padded_dim,
        "BLOCK_SIZE": block_size,
        "TILE_KEYS": 32 if wide else 64,
    }


class TritonAttention(ReferenceAttention):
    def __init__(self, batch: Sequence[Rows], block_size: int, frequencies: Tensor) -> None:
        super().__init__(batch, block_size, frequencies)
        device = frequencies.device
        positions: list[int] = []
        tables: list[int] = []
        tiles, singles = [], []
        for rows in batch:
            first, end = len(positions), len(positions) + len(rows.positions)
            if len(rows.positions) == 1:
                singles.append((first, len(tables)))
            else:
                starts = range(first, end, TILE_ROWS)
                tiles += [(start, min(start + TILE_ROWS, end), len(tables)) for start in starts]
            positions += rows.positions
            tables += rows.blocks[: rows.positions[-1] // block_size + 1]
        self._at, self._tables, self._tiles, self._singles = (
            torch.tensor(numbers, dtype=torch.int32, device=device)
            for numbers in (positions, tables, tiles, singles)
        )

    def write(self, kv: Tensor, pages: Tensor) -> None:
        kv = torch.stack([self.rotate(kv[:, 0]), kv[:, 1]], dim=1)
        width = kv[0].numel()
        write_rows[(len(kv),)](kv.contiguous(), self._slots, pages, width, next_power_of_2(width))

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None = None, kept: Tensor | None = None
    ) -> Tensor:
        if window is not None or kept is not None:
            return super().attend(queries, pages, window, kept)
        queries = self.rotate(queries).contiguous()
        out = torch.empty_like(queries)
        _, heads, head_dim = queries.shape
        kv_heads = pages.shape[3]
        shape = shape_constants(heads, pages)
        paging = pages, self._at, self._tables
        if tiles := len(self._tiles):
            prefill_attention[tiles, heads](
                queries, out, *paging, self._tiles, **shape, TILE_ROWS=TILE_ROWS
            )
        if singles := len(self._singles):
            partials = (
                queries.new_empty((singles, heads, PARTS, head_dim), dtype=torch.float32),
                queries.new_empty((singles, heads, PARTS), dtype=torch.float32),
            )
            group = max(next_power_of_2(heads // kv_heads), _SMALLEST_DOT)
            decode_attention[singles, kv_heads, PARTS](
                queries, *partials, *paging, self._singles, **shape, PADDED_GROUP=group, PARTS=PARTS
            )
            join_parts[singles, heads](
                *partials, out, self._singles, heads, head_dim, shape["PADDED_DIM"], PARTS
            )
        return out


CUDA_KERNELS = Kernels(
    TritonAttention,
    partial(Stepwise, product=TorchLinear),
    partial(Stepwise, product=partial(Int8Linear, product=TorchInt8Product, weight_limit=127)),
)
