"""The one device buffer from which every CUDA graph reads its batch, filled by a single copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice
from shoal.kernels.paging import RecordedRows, pack, packed_size, unpack
from shoal.kernels.upload import staged

_SPARE_TILES = 8  # since each sequence's last tile is only partly full


@dataclass(frozen=True)
class GraphShape:
    """How much a graph has room for. Whatever a batch leaves of that is padding."""

    rows: int
    singles: int  # of those rows, the ones that may attend singly
    has_tiles: bool
    first_layer: int = 0  # above 0 it is a repair, whose inputs are slots of seams
    has_adapters: bool = False  # whether rows may have LoRA adapters, which cost every row time

    @property
    def tiles(self) -> int:
        return self.rows // SPARSE_BLOCK + _SPARE_TILES if self.has_tiles else 0

    def holds(self, rows: int, singles: int, tiles: int) -> bool:
        return rows <= self.rows and singles <= self.singles and tiles <= self.tiles


@dataclass(frozen=True)
class GraphBatch:
    """A batch on the host. Its rows are those of `singles`, and then those of `tiled`."""

    inputs: Sequence[int]  # a token for each row, or the slot of its seam
    singles: Sequence[SequenceSlice]
    tiled: Sequence[SequenceSlice]
    follows: Mapping[int, int] = field(default_factory=dict)  # rows that take a sampled token
    checked: Sequence[int] = ()  # rows whose key weights are wanted
    state_rows: Sequence[tuple[int, int]] = ()  # where each row reads and writes recurrent state
    adapters: Sequence[int] = ()  # of each row, if any has one

    @property
    def single_rows(self) -> int:
        return sum(len(rows.positions) for rows in self.singles)

    @property
    def tiles(self) -> list[tuple[int, int]]:
        tiles, end = [], self.single_rows
        for rows in self.tiled:
            span = range(end, end := end + len(rows.positions))
            tiles += [(row, min(row + SPARSE_BLOCK, end)) for row in span[::SPARSE_BLOCK]]
        return tiles


class GraphInputs:
    """Holds the batch in int32. Each part has a fixed place, and the block tables come last."""

    def __init__(
        self, largest: GraphShape, block_size: int, table_blocks: int, place: torch.device
    ) -> None:
        """`table_blocks` bounds the length of a batch's block tables together."""
        rows, singles = largest.rows, largest.singles
        sizes = {
            "sampled": singles,  # the tokens of the last step, which the host has not seen
            "given": rows,
            "sources": rows,  # the index of each row's input among those two
            "adapters": rows,
            "single_lengths": singles,
            "weight_rows": singles,
            "state_rows": 2 * singles,
            "tiles": 2 * largest.tiles,
        }
        aligned = [size + -size % 4 for size in sizes.values()]  # or Triton would compile again
        *starts, self._paging_start = accumulate(aligned, initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self._rows, self._singles, self._block_size = rows, singles, block_size
        size = self._paging_start + packed_size(rows, table_blocks)
        self.buffer = torch.zeros(size, dtype=torch.int32, device=place)
        self._part("weight_rows", singles).fill_(-1)

    def keep_sampled(self, tokens: Tensor) -> None:
        """Keeps a step's tokens on the device, for the rows of the next that follow them."""
        self._part("sampled", len(tokens)).copy_(tokens)

    def send(self, batch: GraphBatch) -> int:
        """Queues the batch's copy to the device, and returns how much of the buffer is in use."""
        head, given = np.zeros(self._paging_start, np.int32), self._starts["given"]
        parts = {name: head[start:] for name, start in self._starts.items()}
        parts["sources"][: self._rows] = np.arange(given, given + self._rows)
        parts["sources"][list(batch.follows)] = list(batch.follows.values())
        parts["weight_rows"][: self._singles] = -1
        parts["weight_rows"][list(batch.checked)] = np.arange(len(batch.checked))
        for name, numbers in {
            "given": batch.inputs,
            "adapters": batch.adapters,
            "single_lengths": [at + 1 for rows in batch.singles for at in rows.positions],
            "state_rows": [row for pair in batch.state_rows for row in pair],
            "tiles": [row for tile in batch.tiles for row in tile],
        }.items():
            parts[name][: len(numbers)] = numbers
        slices = [(rows.positions, rows.blocks) for rows in (*batch.singles, *batch.tiled)]
        host = torch.cat(
            [torch.from_numpy(head[given:]), pack(slices, self._block_size, self._rows)]
        )
        target = self.buffer[given : given + len(host)]
        target.copy_(staged(host, target.device), non_blocking=True)
        return given + len(host)

    def inputs(self, shape: GraphShape) -> Tensor:
        """Returns each row's token or slot. This and what follows are for a graph to record."""
        return self.buffer.index_select(0, self._part("sources", shape.rows))

    def rows(self, shape: GraphShape) -> RecordedRows:
        return RecordedRows(
            unpack(self.buffer[self._paging_start :], self._rows, shape.rows),
            self._part("single_lengths", shape.singles),
            self._part("weight_rows", shape.singles),
            self._part("tiles", 2 * shape.tiles).view(shape.tiles, 2),
        )

    def adapters(self, shape: GraphShape) -> Tensor | None:
        return self._part("adapters", shape.rows) if shape.has_adapters else None

    def state_rows(self, shape: GraphShape) -> Tensor:
        return self._part("state_rows", 2 * shape.rows).view(-1, 2).long()

    def _part(self, name: str, count: int) -> Tensor:
        return self.buffer[self._starts[name] :][:count]
