"""Which blocks of one worker's cache are free."""

from bisect import bisect
from collections.abc import Sequence

from shoal.services.recipes.recipe import SPARSE_GRID


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def out_of_sight(position: int, window: int | None) -> int:
    """The leading tokens that attention reads for no position from this one on.

    Kernels read whole stretches, so the one that the window has half passed still counts.
    """
    return max(position - window + 1, 0) // SPARSE_GRID * SPARSE_GRID if window else 0


class FreeBlocks:
    """Hands out the lowest run that fits, and failing that the lowest blocks.

    Consecutive blocks need no gathering for CPU attention and move in fewer pieces. Low ones
    have been used before, so host memory grows only to the busiest moment's need.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.count = total
        self._runs = [range(total)]  # ascending, and never adjacent

    def take(self, count: int) -> list[int]:
        if count > self.count:
            raise ValueError(f"{count} blocks were asked for, and {self.count} are free")
        index = next((i for i, run in enumerate(self._runs) if len(run) >= count), 0)
        taken: list[int] = []
        while missing := count - len(taken):
            run = self._runs[index]
            taken += run[:missing]
            self._runs[index : index + 1] = [run[missing:]] if len(run) > missing else []
        self.count -= count
        return taken

    def give_back(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            at = bisect(self._runs, block, key=lambda run: run.start)
            first, last, start, stop = at, at, block, block + 1
            if at > 0 and block in self._runs[at - 1]:
                raise ValueError(f"block {block} was given back twice")
            if at > 0 and self._runs[at - 1].stop == start:
                first, start = at - 1, self._runs[at - 1].start
            if at < len(self._runs) and self._runs[at].start == stop:
                last, stop = at + 1, self._runs[at].stop
            self._runs[first:last] = [range(start, stop)]
            self.count += 1
