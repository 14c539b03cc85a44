"""Returns to the system the memory that large requests leave behind."""

import asyncio
import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_LARGE_BYTES = 2**20
_USUAL_DELAY_S = 30  # since a sweep pauses every stream for a moment
_WORTH_SWEEPING_BYTES = 2**24  # of failed requests, which then are not left for so long
_URGENT_DELAY_S = 1  # for the error to be sent and dropped


class Sweeper:
    """Collects garbage and trims the heap some time after a large request.

    An error's traceback keeps its request in a cycle. Python's collector counts objects and not
    bytes, so on its own it could leave gigabytes uncollected.
    """

    def __init__(self) -> None:
        self._failed_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def tracking(self, request_bytes: Callable[[], int]) -> Iterator[None]:
        """Surrounds a request, and schedules a sweep if it was large."""
        try:
            yield
        except BaseException:
            self._failed_bytes += request_bytes()
            raise
        finally:
            if self._failed_bytes >= _WORTH_SWEEPING_BYTES:
                self._sweep_within(_URGENT_DELAY_S)
            elif request_bytes() >= _LARGE_BYTES:
                self._sweep_within(_USUAL_DELAY_S)

    def _sweep_within(self, delay_s: float) -> None:
        loop = asyncio.get_running_loop()
        due_s = loop.time() + delay_s
        if self._timer is not None:
            self._timer.cancel()
            due_s = min(due_s, self._timer.when())
        self._timer = loop.call_at(due_s, self._sweep)

    def _sweep(self) -> None:
        self._failed_bytes, self._timer = 0, None
        gc.collect()
        with suppress(AttributeError):  # only glibc has this, and only it keeps so much back
            ctypes.CDLL(None).malloc_trim(0)
