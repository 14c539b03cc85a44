"""Block tables for sequences whose upper layers have dropped some of the prompt's tokens.

The tokens that remain in those layers are stored contiguously, so attention does no work for the
dropped ones. All tokens after the last gap shift by the same distance. RoPE sees only relative
positions, so these simply take their slots as positions, and only the earlier tokens have to be
rotated to match.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil


@dataclass(frozen=True)
class Band:
    """A range of layers that share one block table.

    An entry past the pool's last block addresses a page of a higher layer: adding the pool's size
    to an entry moves it up one layer.
    """

    layers: range
    blocks: Sequence[int]
    dropped: int = 0  # tokens that have no slot
    first: int = 0  # leading tokens, which lie before every gap

    def slots(self, positions: range) -> range:
        """Returns the slots of positions that all lie before every gap, or all after them."""
        shift = 0 if positions.start < self.first else self.dropped
        return range(positions.start - shift, positions.stop - shift)


@dataclass(frozen=True)
class Fold:
    """Fits a prompt with dropped tokens into fewer blocks.

    The upper layers' pages of most blocks would go unused, so they hold lower layers' pages. The
    lower layers move in groups, each of as many layers as fit above the split, or of all of them.
    """

    layers: int
    split: int
    lower_blocks: int
    upper_blocks: int

    @classmethod
    def of(cls, layers: int, split: int, tokens: int, most_kept: int, block_size: int) -> "Fold":
        """Sizes a fold. The upper layers get as many spare slots as the last lower block has."""
        lower = ceil(tokens / block_size)
        upper = ceil((most_kept + lower * block_size - tokens) / block_size)
        return cls(layers, split, lower, min(upper, lower))

    @property
    def blocks(self) -> int:
        """The fewest blocks whose unused upper pages can hold the remaining lower ones."""
        groups, per_block = len(self._groups), self._groups_per_block
        needed = self.lower_blocks * groups + self.upper_blocks * per_block
        return -(-needed // (groups + per_block))

    def bands(self, held: Sequence[int], pool_blocks: int, dropped: int, first: int) -> list[Band]:
        """Returns the block tables. Held blocks beyond the prompt's are for the answer."""
        prompt, answer = held[: self.blocks], held[self.blocks :]
        vacancies = (
            (block, self.split + index * self._group_layers)
            for block in prompt[self.upper_blocks :]
            for index in range(self._groups_per_block)
        )
        bands = []
        for group in self._groups:
            hosts = [next(vacancies) for _ in range(self.lower_blocks - self.blocks)]
            moved = [block + (layer - group.start) * pool_blocks for block, layer in hosts]
            bands.append(Band(group, [*prompt, *moved, *answer]))
        upper = range(self.split, self.layers)
        return [*bands, Band(upper, [*prompt[: self.upper_blocks], *answer], dropped, first)]

    @property
    def _group_layers(self) -> int:
        return min(self.split, self.layers - self.split)

    @property
    def _groups_per_block(self) -> int:
        """How many groups of lower layers fit in one block's upper pages."""
        return (self.layers - self.split) // self._group_layers

    @property
    def _groups(self) -> list[range]:
        starts = range(0, self.split, self._group_layers)
        return [range(start, min(start + self._group_layers, self.split)) for start in starts]
