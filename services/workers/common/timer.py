"""Times a worker's steps, for the cost model."""

import threading
import time
from collections.abc import Mapping

from shoal.services.capacity.step_stats import StepStats
from shoal.services.capacity.steps import StepCost, StepSize


class StepTimer:
    """Times each step from the end of the last, so that the work between the two is counted.

    With `stand_in`, each step is made to take as long as those costs say. A tiny model then stands
    in for a large one, and many workers fit on a few cores.
    """

    def __init__(self, stand_in: Mapping[str, StepCost] | None = None) -> None:
        self._stand_in = stand_in or {}
        self._lock = threading.Lock()
        self._stats = StepStats()
        self.last_s = time.perf_counter()  # when the last step ended

    def wake(self) -> None:
        """Restarts the clock after the worker has been idle."""
        self.last_s = time.perf_counter()

    def did(self, kind: str, size: StepSize) -> None:
        """Records a step that has just ended."""
        if cost := self._stand_in.get(kind):
            time.sleep(max(self.last_s + cost.seconds(size) - time.perf_counter(), 0))
        started_s, self.last_s = self.last_s, time.perf_counter()
        with self._lock:
            self._stats.count(kind, size, self.last_s - started_s)

    def news(self) -> dict[str, list[float]]:
        """Returns the statistics of the steps since the last call, by kind."""
        with self._lock:
            stats, self._stats = self._stats, StepStats()
        return stats.export()
