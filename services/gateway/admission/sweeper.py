"""Frees what large requests leave behind when they fail."""

import asyncio
import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_WORTH_SWEEPING_BYTES = 2**24
_DELAY_S = 1  # for the error to be sent and dropped


class Sweeper:
    """An error's traceback keeps its request in a cycle.

    Python counts objects and not bytes, so on its own it could leave gigabytes uncollected.
    """

    def __init__(self) -> None:
        self._left_bytes = 0
        self._is_due = False

    @contextmanager
    def after_failure(self, request_bytes: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._left_bytes += request_bytes()
            if self._left_bytes >= _WORTH_SWEEPING_BYTES and not self._is_due:
                self._is_due = True
                asyncio.get_running_loop().call_later(_DELAY_S, self._sweep)
            raise

    def _sweep(self) -> None:
        self._left_bytes, self._is_due = 0, False
        gc.collect()
        with suppress(AttributeError):  # only glibc has this, and only it keeps so much back
            ctypes.CDLL(None).malloc_trim(0)
