"""Where a batch's rows sit, as tensors, so that a recorded step can be given other rows."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 4  # numbers; Triton compiles a kernel anew for a pointer that is not aligned


@dataclass(frozen=True)
class Paging:
    """In int32. A row of length 0 is padding: it stores nothing and sees nothing."""

    lengths: Tensor  # [rows]: one more than the row's position
    starts: Tensor  # [rows]: of its sequence's table
    tables: Tensor  # the sequences' block tables, end to end


def pack(
    batch: Iterable[tuple[Sequence[int], Sequence[int]]], block_size: int, room: int
) -> Tensor:
    """Each sequence's positions and blocks, in one tensor on the host, padded to `room` rows."""
    lengths, starts, tables = array("i"), array("i"), array("i")
    for positions, blocks in batch:
        lengths.extend([position + 1 for position in positions])
        starts.extend([len(tables)] * len(positions))
        tables.extend(blocks[: positions[-1] // block_size + 1])
    padding = array("i", [0]) * (_aligned(room) - len(lengths))
    return torch.frombuffer(lengths + padding + starts + padding + tables, dtype=torch.int32)


def packed_size(room: int, blocks: int) -> int:
    return 2 * _aligned(room) + blocks


def unpack(packed: Tensor, room: int, rows: int) -> Paging:
    """Views of the first `rows`."""
    step = _aligned(room)
    return Paging(packed[:rows], packed[step : step + rows], packed[2 * step :])


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT
