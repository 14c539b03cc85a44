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
        first = 0  # of the run of consecutive blocks that is being gathered
        for index, block in enumerate(blocks):
            if index + 1 == len(blocks) or blocks[index + 1] != block + 1:
                self._give_back_run(blocks[first], block + 1)
                first = index + 1

    def _give_back_run(self, start: int, stop: int) -> None:
        runs = self._runs
        first = last = bisect(runs, stop - 1, key=lambda run: run.start)
        if first > 0 and runs[first - 1].stop > start:
            raise ValueError(f"block {max(start, runs[first - 1].start)} was given back twice")
        self.count += stop - start
        if first > 0 and runs[first - 1].stop == start:
            first -= 1
            start = runs[first].start
        if last < len(runs) and runs[last].start == stop:
            stop = runs[last].stop
            last += 1
        runs[first:last] = [range(start, stop)]
