"""Runs paged attention on torch's flash kernel, where the native one cannot be built.

Queries go in tiles. The keys before a tile's first row need no mask, and the few after it do,
so the two parts run apart and are joined by their log-sum-exps. The heads that share a KV
head are stacked as extra rows, which reads each key once and makes the matmuls larger.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.reference.attention import ReferenceAttention, gather

_TILE_ROWS = 256
# Every row of a tile pays for the keys up to its last, so scattered rows go in smaller tiles.
_TILE_SPAN, _MIN_TILE_ROWS = 384, 32
_flash = torch._scaled_dot_product_flash_attention_for_cpu


@dataclass(frozen=True)
class _Tile:
    rows: int
    unmasked_keys: int  # every row sees this many keys
    mask: Tensor | None  # [rows, further keys], 0 or -inf; None for a single row


@dataclass(frozen=True)
class _Sequence:
    blocks: Sequence[int]
    length: int
    first_slot: int | None  # set where the blocks are consecutive, so that no copy is needed
    tiles: list[_Tile]


class TorchAttention(ReferenceAttention):
    """The `PagedAttention` of torch's CPU flash kernel. Windows and masks use the reference."""

    def __init__(
        self, batch: Sequence[SequenceSlice], block_size: int, frequencies: Tensor
    ) -> None:
        super().__init__(batch, block_size, frequencies)
        self._sequences = [_plan(rows, block_size) for rows in batch]
        self._tile_rows = [tile.rows for sequence in self._sequences for tile in sequence.tiles]

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if window is not None or kept is not None or sinks is not None:
            return super().attend(queries, pages, window, kept, sinks=sinks)
        grouped = self.rotate(queries).unflatten(1, (pages.shape[3], -1))
        tiles = iter(grouped.split(self._tile_rows))
        every_slot = _heads_first(pages.flatten(0, 1))
        outputs = []
        for sequence in self._sequences:
            kv, first_slot = every_slot, sequence.first_slot
            if first_slot is None:
                kv, first_slot = _heads_first(gather(pages, sequence.blocks, sequence.length)), 0
            outputs += [_attend_tile(next(tiles), kv, first_slot, tile) for tile in sequence.tiles]
        return torch.cat(outputs).flatten(1, 2)


def _heads_first(kv: Tensor) -> Sequence[Tensor]:
    """Returns the keys and the values, each [1, kv_heads, slots, head_dim]."""
    return kv.permute(1, 2, 0, 3)[:, None].unbind()


def _plan(rows: SequenceSlice, block_size: int) -> _Sequence:
    length = rows.positions[-1] + 1
    used = list(rows.blocks[: -(-length // block_size)])
    consecutive = used == list(range(used[0], used[0] + len(used)))
    tiles = []
    for positions in _tiled(rows.positions):
        if len(positions) == 1:
            tiles.append(_Tile(1, positions[0] + 1, None))
            continue
        further = torch.arange(positions[0], positions[-1] + 1)
        future = further > torch.tensor(list(positions))[:, None]
        tiles.append(_Tile(len(positions), positions[0], torch.where(future, -torch.inf, 0.0)))
    return _Sequence(used, length, used[0] * block_size if consecutive else None, tiles)


def _tiled(positions: Sequence[int]) -> Iterator[Sequence[int]]:
    start = 0
    while start < len(positions):
        near = bisect_left(positions, positions[start] + _TILE_SPAN) - start
        count = min(max(near, _MIN_TILE_ROWS), _TILE_ROWS)
        yield positions[start : start + count]
        start += count


def _attend_tile(queries: Tensor, kv: Sequence[Tensor], first_slot: int, tile: _Tile) -> Tensor:
    """Attends for one tile. Queries and result are [rows, kv_heads, group, head_dim]."""
    far = [part.narrow(2, first_slot, tile.unmasked_keys) for part in kv]
    if tile.mask is None:
        return _flash(queries, far[0], far[1])[0]
    near = [part.narrow(2, first_slot + tile.unmasked_keys, tile.mask.shape[1]) for part in kv]
    stacked = queries.permute(1, 2, 0, 3).flatten(1, 2)[None]
    mask = tile.mask.to(queries.dtype).repeat(queries.shape[2], 1)
    out, near_lse = _flash(stacked, near[0], near[1], attn_mask=mask)
    if tile.unmasked_keys:
        far_out, far_lse = _flash(stacked, far[0], far[1])
        out.lerp_(far_out, torch.sigmoid(far_lse - near_lse)[..., None].to(out.dtype))
    return torch.unflatten(out[0], 1, (-1, tile.rows)).permute(2, 0, 1, 3)
