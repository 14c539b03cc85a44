"""Paged attention in plain torch: the reference that every faster kernel is tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice, query_blocks_of, slots_of
from shoal.kernels.reference.fp8 import FP8, FP8_LIMIT


def gather(pages: Tensor, blocks: Sequence[int], end: int, start: int = 0) -> Tensor:
    """Returns a range of a sequence's keys and values: [end - start, 2, kv_heads, head_dim]."""
    block_size = pages.shape[1]
    used = list(blocks[start // block_size : -(-end // block_size)])
    block_ids = torch.tensor(used, device=pages.device)
    return pages.index_select(0, block_ids).flatten(0, 1)[start % block_size :][: end - start]


class ReferenceAttention:
    """Implements `PagedAttention` one sequence at a time, in float32."""

    def __init__(
        self, batch: Sequence[SequenceSlice], block_size: int, frequencies: Tensor
    ) -> None:
        self._batch = batch
        self._slots = torch.tensor(slots_of(batch, block_size), device=frequencies.device)
        positions = [position for rows in batch for position in rows.positions]
        self._positions = torch.tensor(positions, device=frequencies.device)
        angles = self._positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        self._cos, self._signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def rotate(self, x: Tensor) -> Tensor:
        """Applies RoPE to [rows, heads, head_dim]."""
        return (x * self._cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self._signed_sin).to(x.dtype)

    def write(self, kv: Tensor, pages: Tensor) -> None:
        rotated = torch.stack([self.rotate(kv[:, 0]), kv[:, 1]], dim=1)
        if pages.dtype == FP8:  # which torch can copy by index only as bytes
            rotated = rotated.clamp_(-FP8_LIMIT, FP8_LIMIT).to(FP8).view(torch.uint8)
            pages = pages.view(torch.uint8)
        pages.flatten(0, 1).index_copy_(0, self._slots, rotated)

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        for layer_kv, pages in zip(kv.unbind(1), layers, strict=True):
            self.write(layer_kv, pages)

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        outputs, first = [], 0
        rotated = self.rotate(queries)
        for rows in self._batch:
            span = slice(first, first := first + len(rows.positions))
            start = max(rows.positions[0] - window + 1, 0) if window else 0
            keys, values = gather(pages, rows.blocks, rows.positions[-1] + 1, start).unbind(1)
            span_kept = None if kept is None else kept[:, query_blocks_of(self._batch)[span]]
            weights = _weights(
                rotated[span], keys, self._positions[span], start, window, span_kept, sinks
            )
            grouped = weights.unflatten(0, (keys.shape[1], -1))
            outputs.append(torch.einsum("hgrk,khd->rhgd", grouped, values.float()).flatten(1, 2))
        return torch.cat(outputs).to(queries.dtype)

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        (rows,) = self._batch
        keys = gather(pages, rows.blocks, rows.positions[-1] + 1)[:, 0]
        return _weights(self.rotate(queries), keys, self._positions, 0, window, None).amax(1)

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        rotated, first = self.rotate(queries), 0
        for rows in self._batch:
            span = slice(first, first := first + len(rows.positions))
            keys = gather(pages, rows.blocks, rows.positions[-1] + 1)[:, 0]
            weights = _weights(rotated[span], keys, self._positions[span], 0, None, None)
            out[span, : len(keys)] += weights.square_().sum(0)


def _weights(
    queries: Tensor,
    keys: Tensor,
    positions: Tensor,
    first_key: int,
    window: int | None,
    kept: Tensor | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns float32 softmax weights [heads, rows, keys]. `kept` has an entry for each row."""
    grouped = queries.float().unflatten(1, (keys.shape[1], -1)) * queries.shape[-1] ** -0.5
    scores = torch.einsum("rhgd,khd->hgrk", grouped, keys.float()).flatten(0, 1)
    key_pos, query_pos = first_key + torch.arange(len(keys), device=keys.device), positions[:, None]
    visible = key_pos <= query_pos
    if window is not None:
        visible &= key_pos > query_pos - window
    if kept is not None:
        key_blocks = key_pos // SPARSE_BLOCK
        visible = visible & (kept[:, :, key_blocks] | (key_blocks == query_pos // SPARSE_BLOCK))
    scores.masked_fill_(~visible, -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks[:, None, None])).exp_()
