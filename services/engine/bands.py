"""Sequences whose upper layers have no cache for some of the prompt.

The tokens that remain there lie side by side, so attention does no work for the others. Those
after the last gap are all moved by the same distance. RoPE sees only distances, so they are simply
treated as being where they lie, and only the earlier ones have to be turned to match.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil


@dataclass(frozen=True)
class Band:
    """Layers that share a block table.

    An entry past the pool's last block stands for a page of a higher layer: one pool further
    for each layer higher.
    """

    layers: range
    blocks: Sequence[int]
    dropped: int = 0  # tokens that have no slot
    first: int = 0  # leading tokens, which lie before every gap

    def slots(self, positions: range) -> range:
        """For tokens that are all among the first, or all after the last gap."""
        shift = 0 if positions.start < self.first else self.dropped
        return range(positions.start - shift, positions.stop - shift)


@dataclass(frozen=True)
class Fold:
    """Fits such a prompt into fewer blocks, by keeping lower layers where upper ones are unused.

    The lower layers go in groups, each as many as fit the upper part of a block, or all of them.
    """

    layers: int
    split: int
    lower_blocks: int
    upper_blocks: int

    @classmethod
    def of(cls, layers: int, split: int, tokens: int, most_kept: int, block_size: int) -> "Fold":
        """The upper layers get as much room for an answer as the last lower block has."""
        lower = ceil(tokens / block_size)
        upper = ceil((most_kept + lower * block_size - tokens) / block_size)
        return cls(layers, split, lower, min(upper, lower))

    @property
    def blocks(self) -> int:
        """The least for which the blocks without upper layers hold the lower ones that remain."""
        groups, places = len(self._groups), self._places
        return -(-(self.lower_blocks * groups + self.upper_blocks * places) // (groups + places))

    def bands(self, held: Sequence[int], pool_blocks: int, dropped: int, first: int) -> list[Band]:
        """Blocks held beyond the prompt's are the answer's, in every layer."""
        own, answer = held[: self.blocks], held[self.blocks :]
        places = (
            (block, self.split + place * self._width)
            for block in own[self.upper_blocks :]
            for place in range(self._places)
        )
        bands = []
        for group in self._groups:
            homes = [next(places) for _ in range(self.lower_blocks - self.blocks)]
            moved = [block + (layer - group.start) * pool_blocks for block, layer in homes]
            bands.append(Band(group, [*own, *moved, *answer]))
        upper = range(self.split, self.layers)
        return [*bands, Band(upper, [*own[: self.upper_blocks], *answer], dropped, first)]

    @property
    def _width(self) -> int:
        return min(self.split, self.layers - self.split)

    @property
    def _places(self) -> int:
        """For a group, in one block."""
        return (self.layers - self.split) // self._width

    @property
    def _groups(self) -> list[range]:
        starts = range(0, self.split, self._width)
        return [range(start, min(start + self._width, self.split)) for start in starts]
