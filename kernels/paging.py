"""A batch's lengths and block tables as tensors, so that a captured step can run on other rows."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 4  # elements; Triton recompiles a kernel for an unaligned pointer


@dataclass(frozen=True)
class Paging:
    """Locates each row in the cache, in int32. A row of length 0 is padding, and does nothing."""

    lengths: Tensor  # [rows]: one more than the row's position
    starts: Tensor  # [rows]: where its sequence's block table begins in `tables`
    tables: Tensor  # the sequences' block tables, end to end


@dataclass(frozen=True)
class RecordedRows:
    """The rows of a recorded step, in int32 tensors whose shapes stay the same between steps.

    Some of the first rows attend singly, which suits a decode row. The others attend in tiles.
    """

    paging: Paging
    single_lengths: Tensor  # [the most single rows]: the row's length if it is single, or else 0
    weight_rows: Tensor  # likewise: where a single row's key weights go, or -1 if it has none
    # [tiles, 2]: the first and end row of up to `SPARSE_BLOCK` of one sequence, or 0, 0
    tiles: Tensor


def pack(
    batch: Iterable[tuple[Sequence[int], Sequence[int]]], block_size: int, max_rows: int
) -> Tensor:
    """Packs each sequence's positions and blocks into one host tensor, padded to `max_rows`."""
    lengths, starts, tables = array("i"), array("i"), array("i")
    for positions, blocks in batch:
        lengths.extend([position + 1 for position in positions])
        starts.extend([len(tables)] * len(positions))
        tables.extend(blocks[: positions[-1] // block_size + 1])
    padding = array("i", [0]) * (_aligned(max_rows) - len(lengths))
    return torch.frombuffer(lengths + padding + starts + padding + tables, dtype=torch.int32)


def packed_size(max_rows: int, blocks: int) -> int:
    """Returns the most elements that `pack` needs for so many rows and blocks."""
    return 2 * _aligned(max_rows) + blocks


def unpack(packed: Tensor, max_rows: int, rows: int) -> Paging:
    """Returns views of the first `rows` rows of a packed tensor."""
    stride = _aligned(max_rows)
    return Paging(packed[:rows], packed[stride : stride + rows], packed[2 * stride :])


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT
