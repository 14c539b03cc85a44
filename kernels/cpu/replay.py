"""Decode steps of a few rows as one native call, since Python would take a fifth of their time."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.cpu.attention import NativeAttention
from shoal.kernels.cpu.library import Library
from shoal.kernels.interface import Forward, PagedAttention

_MOST_ROWS = 8  # a tape keeps every layer's activations, and larger steps gain little


class _Tape:
    def __init__(
        self, forward: Forward, hidden: Tensor, batch: NativeAttention, library: Library
    ) -> None:
        self._calls, self._batch = library.calls, batch
        self._hidden = torch.full_like(hidden, torch.nan)
        with library.recording() as (self._address, self._tensors):
            weakref.finalize(self, library.calls.discard, self._address)
            self._out = forward(self._hidden, batch)

    def __call__(self, hidden: Tensor, batch: NativeAttention) -> Sequence[Tensor]:
        self._hidden.copy_(hidden)
        self._batch.become(batch)
        self._calls.replay(self._address)
        return self._out


class ReplayedStep:
    """Records `forward` once for each number of rows.

    Only native kernels get on a tape. If `forward` computes in any other way, that is done on NaN,
    so the tape fails its first comparison and is never used.
    """

    def __init__(self, forward: Forward, *, library: Library) -> None:
        self._forward = forward
        self._library = library
        self._tapes: dict[int, _Tape | None] = {}

    def __call__(self, hidden: Tensor, batch: PagedAttention) -> Sequence[Tensor]:
        rows = hidden.shape[0]
        if rows > _MOST_ROWS or not isinstance(batch, NativeAttention):
            return self._forward(hidden, batch)
        if rows not in self._tapes:
            new = _Tape(self._forward, hidden, batch, self._library)
            replayed = new(hidden, batch)
            out = self._forward(hidden, batch)  # last, so that the cache is right either way
            self._tapes[rows] = new if all(map(torch.equal, replayed, out)) else None
            return out
        return (self._tapes[rows] or self._forward)(hidden, batch)
