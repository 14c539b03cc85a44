"""Multi-head latent attention (MLA) in plain torch, over a cache that stays latent.

All the heads read one vector for each token: its latent, and then a key with RoPE. A query has the
same layout, and the value is the latent alone. A page has the usual shape, with one KV head whose
"key" and "value" are only the two halves of that vector.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.reference.attention import ReferenceAttention, gather

_MOST_SCORES = 2**25  # at once, which bounds the memory that a long prompt takes


class LatentAttention(ReferenceAttention):
    """Implements `PagedAttention` with no window, mask or sinks. Its outputs are latents."""

    def __init__(
        self, batch: Sequence[SequenceSlice], block_size: int, frequencies: Tensor
    ) -> None:
        """`frequencies` are those of the channels with RoPE alone."""
        super().__init__(batch, block_size, frequencies)
        self._rope_dim = 2 * len(frequencies)

    def rotate(self, x: Tensor) -> Tensor:
        latent, positional = x.tensor_split([-self._rope_dim], dim=-1)
        return torch.cat([latent, super().rotate(positional)], dim=-1)

    def write(self, kv: Tensor, pages: Tensor) -> None:
        rotated = self.rotate(kv.flatten(1)[:, None]).view(kv.shape)
        pages.flatten(0, 1).index_copy_(0, self._slots, rotated)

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
            raise ValueError("latent attention has no window, mask or sinks")
        out = queries.new_empty(*queries.shape[:2], queries.shape[2] - self._rope_dim)
        for rows, weights, keys in self._tiles(queries, pages):
            out[rows] = weights @ keys[:, : -self._rope_dim]
        return out

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        (sequence,) = self._batch
        out = torch.zeros(queries.shape[1], sequence.positions[-1] + 1, device=queries.device)
        for _, weights, keys in self._tiles(queries, pages):
            out[:, : len(keys)].clamp_min_(weights.amax(0))
        return out

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        for rows, weights, keys in self._tiles(queries, pages):
            out[rows, : len(keys)] += weights.square_().sum(1)

    def _tiles(self, queries: Tensor, pages: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields runs of rows, their weights [rows, heads, keys] and those keys, in float32."""
        scaled, first = self.rotate(queries).float() * queries.shape[2] ** -0.5, 0
        for sequence in self._batch:
            positions = sequence.positions
            keys = gather(pages, sequence.blocks, positions[-1] + 1).flatten(1).float()
            key_positions = torch.arange(len(keys), device=keys.device)
            step = max(_MOST_SCORES // (queries.shape[1] * len(keys)), 1)
            for start in range(0, len(positions), step):
                stop = min(start + step, len(positions))
                rows, seen = slice(first + start, first + stop), positions[stop - 1] + 1
                is_future = key_positions[:seen] > self._positions[rows, None, None]
                scores = (scaled[rows] @ keys[:seen].T).masked_fill_(is_future, -torch.inf)
                yield rows, scores.softmax(2), keys[:seen]
            first += len(positions)
