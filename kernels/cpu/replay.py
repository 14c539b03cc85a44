"""Replays a small decode step as one native call, since Python takes a fifth of its time.

This is the CPU's counterpart of a CUDA graph. A *tape* is a recorded list of kernel calls.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.cpu.attention import NativeAttention
from shoal.kernels.cpu.library import Library
from shoal.kernels.interface import Forward, PagedAttention

_MAX_ROWS = 8  # a tape keeps every layer's activations, and larger steps gain little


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
        self._batch.rebind(batch)
        self._calls.replay(self._address)
        return self._out


class ReplayedStep:
    """Records `forward` once for each number of rows, and replays it from then on.

    Only native kernels get on a tape. If `forward` computes in any other way, that is done on NaN,
    so the tape fails its first comparison and is never used.
    """

    def __init__(self, forward: Forward, *, library: Library) -> None:
        self._forward = forward
        self._library = library
        self._tapes: dict[int, _Tape | None] = {}

    def __call__(self, hidden: Tensor, batch: PagedAttention) -> Sequence[Tensor]:
        rows = hidden.shape[0]
        if rows > _MAX_ROWS or not isinstance(batch, NativeAttention):
            return self._forward(hidden, batch)
        if rows not in self._tapes:
            tape = _Tape(self._forward, hidden, batch, self._library)
            replayed = tape(hidden, batch)
            out = self._forward(hidden, batch)  # last, so that the cache is right either way
            self._tapes[rows] = tape if all(map(torch.equal, replayed, out)) else None
            return out
        return (self._tapes[rows] or self._forward)(hidden, batch)
