"""Block arithmetic, and the list of a cache's free blocks."""

from bisect import bisect
from collections.abc import Sequence

from shoal.services.recipes.recipe import SPARSE_GRID


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def out_of_sight(position: int, window: int | None) -> int:
    """Returns the number of leading tokens that a sliding window hides from this position on.

    Kernels read whole sparse blocks, so one that the window has only half passed is still needed.
    """
    return max(position - window + 1, 0) // SPARSE_GRID * SPARSE_GRID if window else 0


class FreeBlocks:
    """Hands out the lowest run of free blocks that fits, and failing that the lowest blocks.

    Consecutive blocks need no gathering for CPU attention and move in fewer pieces. Low ones have
    been used before, so host memory grows only to the busiest moment's need.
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
            index = bisect(self._runs, block, key=lambda run: run.start)
            first, last, start, stop = index, index, block, block + 1
            if index > 0 and block in self._runs[index - 1]:
                raise ValueError(f"block {block} was given back twice")
            if index > 0 and self._runs[index - 1].stop == start:
                first, start = index - 1, self._runs[index - 1].start
            if index < len(self._runs) and self._runs[index].start == stop:
                last, stop = index + 1, self._runs[index].stop
            self._runs[first:last] = [range(start, stop)]
            self.count += 1
