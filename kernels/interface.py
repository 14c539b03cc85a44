"""What the engine asks of a device: matrix products, and attention over a paged cache.

One layer's cache, called `pages`, has the shape [blocks, block_size, 2, kv_heads, head_dim].
The axis of length 2 holds keys, then values. Slots that no token has written may hold
anything, NaN included, so a kernel must never read past a sequence's last position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shoal.kernels.paging import Paging
from shoal.kernels.reference import delta
from shoal.kernels.reference import pages as plain

STRETCH = 64  # sparse attention keeps or skips so many keys for so many queries


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalisation."""

    weight: Tensor | None
    eps: float


@dataclass(frozen=True)
class Projection:
    """A matrix product, with the steps around it that a kernel can do in the same pass."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    norm: Norm | None = None  # of the input
    gated: bool = False  # the first half of the outputs, through SiLU, multiplies the second


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, in] -> [rows, out], plus `residual`, in a new tensor of the input's type."""


MakeLinear = Callable[[Projection], Linear]
"""Prepares a projection for repeated use."""

GroupedLinear = Callable[[Tensor, Tensor], Tensor]
"""Rows that are sorted by group, and the groups' edges [groups + 1] -> each row's projection."""


@dataclass(frozen=True)
class SequenceSlice:
    """One sequence's part of a batch."""

    positions: Sequence[int]  # ascending and not empty; gaps are allowed
    blocks: Sequence[int]  # the sequence's block table


class PagedAttention(Protocol):
    """Planned once for a batch, then used by each layer.

    Queries and keys come before RoPE. They may be slices of a wider tensor, so their rows are
    contiguous but may lie apart.
    """

    def write(self, kv: Tensor, pages: Tensor) -> None:
        """Store kv [rows, 2, kv_heads, head_dim] at the rows' positions."""

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        """Likewise for kv [rows, layers, 2, kv_heads, head_dim], and so many layers' pages."""

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None = None, kept: Tensor | None = None
    ) -> Tensor:
        """Let queries [rows, heads, head_dim] see the positions up to their own.

        With `window` they see only so many, their own included, and no stretch is read that
        lies wholly before a sequence's first window. With `kept`, of booleans
        [heads, stretches, stretches of keys], they see their own stretch and those marked.
        `stretches_of` gives each row's place on the middle axis.
        """

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        """The most that any row of a batch of one sequence attends to each key: [heads, keys]."""

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        """Add each row's attention weights, squared and summed over the heads, to `out`.

        It is float32, [rows, keys], and as wide as the batch's longest sequence.
        """


Forward = Callable[[Tensor, PagedAttention], Sequence[Tensor]]
"""Runs rows through a model, and returns its output and whatever else it kept on the way."""

PlanAttention = Callable[[Sequence[SequenceSlice], int, Tensor], PagedAttention]
"""Takes the block size, and RoPE's frequencies [head_dim / 2] in float32 on the device."""


class PlainAttention(Protocol):
    """As much of `PagedAttention` as running a layer needs."""

    def write(self, kv: Tensor, pages: Tensor) -> None: ...

    def attend(self, queries: Tensor, pages: Tensor, window: int | None) -> Tensor: ...


PlanSingles = Callable[[Paging, int, Tensor], PlainAttention]
"""Likewise for one row of each sequence, reading nothing on the host, so it can be recorded."""

Noise = Callable[[Tensor, int], Tensor]
"""Keys [rows] and a width -> exponentially distributed numbers [rows, width]."""

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""The gated delta rule, as `reference/delta.py` gives it. It returns outputs and new matrices.

It takes queries and keys [sequences, rows, key heads, key_dim], which it scales to length 1;
values [sequences, rows, heads, value_dim]; the logarithms of the decays, and the strengths,
[sequences, rows, heads]; and float32 matrices [sequences, heads, key_dim, value_dim].
"""


@dataclass(frozen=True)
class Kernels:
    """The implementations chosen for one device and type."""

    plan_attention: PlanAttention
    linear: MakeLinear
    int8_linear: MakeLinear
    # The same function, for calling again and again. A result lasts until the next call.
    repeatable: Callable[[Forward], Forward] = lambda forward: forward
    # Takes the process's own threads, and those that may run only on cores that are idle.
    use_threads: Callable[[int, int], None] = lambda own, borrowed: torch.set_num_threads(own)
    gather_pages: Callable[[Tensor, Tensor], Tensor] = plain.gather_pages
    scatter_pages: Callable[[Tensor, Tensor, Tensor], None] = plain.scatter_pages
    delta_rule: DeltaRule = delta.delta_rule
    fp8_linear: MakeLinear | None = None  # without it, fp8 is simulated
    # Without it, each group has a Linear of its own, and the host reads the edges.
    grouped_linear: Callable[[Sequence[Projection]], GroupedLinear] | None = None
    plan_singles: PlanSingles | None = None  # with it, decode steps are recorded and run ahead
    exponential_noise: Noise | None = None  # with it, a batch is sampled at once


def stretches_of(batch: Sequence[SequenceSlice]) -> list[int]:
    """Numbers the stretches that have rows, through the whole batch, and gives each row's."""
    numbers: dict[tuple[int, int], int] = {}
    return [
        numbers.setdefault((sequence, position // STRETCH), len(numbers))
        for sequence, rows in enumerate(batch)
        for position in rows.positions
    ]


def slots_of(batch: Sequence[SequenceSlice], block_size: int) -> list[int]:
    """Each row's index into pages whose first two axes are flattened."""
    return [
        rows.blocks[position // block_size] * block_size + position % block_size
        for rows in batch
        for position in rows.positions
    ]
