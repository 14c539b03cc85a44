"""The kernels that the engine needs of a device: matmuls, and attention over a paged KV cache.

One layer's cache, called `pages`, has the shape [blocks, block_size, 2, kv_heads, head_dim]. The
axis of length 2 holds keys, then values. Slots that no token has written may hold anything, NaN
included, so a kernel must never read past a sequence's last position.

Pages have the queries' dtype, or are fp8, which is written unscaled and saturates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shoal.kernels.packed import PackedWeight
from shoal.kernels.paging import RecordedRows
from shoal.kernels.reference import delta
from shoal.kernels.reference import pages as reference_pages

SPARSE_BLOCK = 64  # positions; sparse attention keeps or skips square blocks of this size


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm."""

    weight: Tensor | None
    eps: float


@dataclass(frozen=True)
class Projection:
    """A matmul's weights, with the steps around it that a kernel can fuse into the same pass."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    norm: Norm | None = None  # applied to the input
    gated: bool = False  # the first half of the outputs, through SiLU, multiplies the second


@dataclass(frozen=True)
class PackedProjection:
    """A `Projection` from a quantised checkpoint. Its weight has no `input_order`."""

    weight: PackedWeight
    dtype: torch.dtype  # of the inputs and outputs, which are not quantised
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False


class Linear(Protocol):
    """A projection that has been prepared for one device and precision."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Maps [rows, in] to [rows, out] and adds `residual`, in a new tensor of the same dtype."""


MakeLinear = Callable[[Projection], Linear]
"""Prepares a projection for repeated use."""

GroupedLinear = Callable[[Tensor, Tensor], Tensor]
"""A grouped matmul. It takes rows sorted by group, and the groups' offsets [groups + 1]."""

MakeGroupedLinear = Callable[[Sequence[Projection]], GroupedLinear]
"""Prepares a projection for each group."""


@dataclass(frozen=True)
class SequenceSlice:
    """One sequence's rows in a batch."""

    positions: Sequence[int]  # ascending and not empty; gaps are allowed
    blocks: Sequence[int]  # the sequence's block table


class PagedAttention(Protocol):
    """Attention over the paged cache, planned once for a batch and then used by each layer.

    Queries and keys are passed before RoPE. They may be slices of a wider tensor, so each row is
    contiguous but the rows may be strided.
    """

    def write(self, kv: Tensor, pages: Tensor) -> None:
        """Stores kv [rows, 2, kv_heads, head_dim] at the rows' positions."""

    def fill(self, kv: Tensor, layers: Tensor) -> None:
        """Stores kv [rows, layers, 2, kv_heads, head_dim] in several layers' pages at once."""

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        window: int | None = None,
        kept: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Computes causal attention for queries [rows, heads, head_dim].

        With a sliding `window` a query sees only that many positions, its own included, and no
        sparse block is read that lies wholly before a sequence's first window. With `kept`, a
        boolean mask [heads, query blocks, key blocks], it sees its own sparse block and the marked
        ones. `query_blocks_of` gives each row's query block.

        Scores are scaled by head_dim ** -0.5; a model with another scale folds the rest into its
        queries. `sinks`, float32 [heads], adds a logit with no value to each head's softmax.
        """

    def peaks(self, queries: Tensor, pages: Tensor, window: int | None = None) -> Tensor:
        """Returns each key's highest attention weight [heads, keys] in a batch of one sequence."""

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        """Adds each row's attention weights, squared and summed over the heads, to `out`.

        `out` is float32, [rows, keys], and as wide as the batch's longest sequence.
        """


Forward = Callable[[Tensor, PagedAttention], Sequence[Tensor]]
"""Runs rows through a model, and returns its output and whatever else it kept on the way."""

PlanAttention = Callable[[Sequence[SequenceSlice], int, Tensor], PagedAttention]
"""Plans a batch, given the block size and RoPE's float32 frequencies [head_dim / 2] on device."""


class PlainAttention(Protocol):
    """The part of `PagedAttention` that a layer's forward pass needs."""

    def write(self, kv: Tensor, pages: Tensor) -> None: ...

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor: ...


class RecordedAttention(PlainAttention, Protocol):
    """Attention that reads its rows only on the device, so that a CUDA graph can capture it."""

    def add_key_weights(self, queries: Tensor, pages: Tensor, out: Tensor) -> None:
        """Does as in `PagedAttention`, for `weight_rows`, right after `attend` with no window."""


PlanRecorded = Callable[[RecordedRows, int, Tensor], RecordedAttention]
"""Plans a recorded step's rows, given what `PlanAttention` is."""

Noise = Callable[[Tensor, int], Tensor]
"""Draws exponentially distributed noise [rows, width], given a seed for each row."""

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""The gated delta rule, as `reference/delta.py` gives it. It returns outputs and new matrices.

It takes queries and keys [sequences, rows, key heads, key_dim], which it L2-normalises;
values [sequences, rows, heads, value_dim]; the log decays and the write strengths (beta),
[sequences, rows, heads]; and float32 matrices [sequences, heads, key_dim, value_dim].
"""


@dataclass(frozen=True)
class Kernels:
    """The kernels chosen for one device and dtype."""

    plan_attention: PlanAttention
    linear: MakeLinear
    int8_linear: MakeLinear
    # Wraps a forward pass so that it can be replayed. A result is valid until the next call.
    repeatable: Callable[[Forward], Forward] = lambda forward: forward
    # Takes the process's own threads, and those that may run only on cores that are idle.
    use_threads: Callable[[int, int], None] = lambda owned, borrowed: torch.set_num_threads(owned)
    gather_pages: Callable[[Tensor, Tensor], Tensor] = reference_pages.gather_pages
    scatter_pages: Callable[[Tensor, Tensor, Tensor], None] = reference_pages.scatter_pages
    delta_rule: DeltaRule = delta.delta_rule
    fp8_linear: MakeLinear | None = None  # without it, fp8 is simulated
    # Without it, each group has a Linear of its own, and the host reads the offsets.
    # Without these two, a quantised weight is unpacked by torch at every call.
    packed_linear: Callable[[PackedProjection], Linear] | None = None
    packed_grouped_linear: Callable[[Sequence[PackedProjection]], GroupedLinear] | None = None
    grouped_linear: MakeGroupedLinear | None = None
    grouped_int8_linear: MakeGroupedLinear | None = None
    grouped_fp8_linear: MakeGroupedLinear | None = None
    plan_recorded: PlanRecorded | None = None  # with it, steps run ahead, and in CUDA graphs
    exponential_noise: Noise | None = None  # with it, a batch is sampled at once

    def grouped(self, make: MakeLinear) -> MakeGroupedLinear | None:
        """Returns the grouped matmul in the precision of `make`, or failing that unquantised."""
        if make is self.int8_linear:
            return self.grouped_int8_linear
        return self.grouped_fp8_linear if make is self.fp8_linear else self.grouped_linear


def query_blocks_of(batch: Sequence[SequenceSlice]) -> list[int]:
    """Returns each row's query block. Only blocks with rows are numbered, across the batch."""
    indexes: dict[tuple[int, int], int] = {}
    return [
        indexes.setdefault((sequence, position // SPARSE_BLOCK), len(indexes))
        for sequence, rows in enumerate(batch)
        for position in rows.positions
    ]


def slots_of(batch: Sequence[SequenceSlice], block_size: int) -> list[int]:
    """Returns the slot mapping: each row's index into pages whose first two axes are flattened."""
    return [
        rows.blocks[position // block_size] * block_size + position % block_size
        for rows in batch
        for position in rows.positions
    ]
