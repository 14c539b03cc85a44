"""Ways to keep page copies and long computations off a worker's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from shoal.services.engine.hardware.streams import CopyStream

T = TypeVar("T")

_INLINE_ITEMS = 2048  # less work than this is over sooner than a switch of threads


class CopyThread:
    """Runs page copies one after another on a thread of its own."""

    def __init__(self, name: str, stream_on: torch.device | None) -> None:
        """On the GPU `stream_on`, copies get a CUDA stream of their own, and so overlap with steps.

        Without one they use the default stream, and so follow whatever a step has queued.
        """
        self._thread = ThreadPoolExecutor(1, name)
        self._stream = CopyStream(stream_on or torch.device("cpu"))

    def submit(self, copy: Callable[[], T]) -> Future[T]:
        return self._thread.submit(self._run, copy)

    def _run(self, copy: Callable[[], T]) -> T:
        with torch.inference_mode(), self._stream.copying():
            return copy()


async def off_event_loop(items: int, compute: Callable[[], T]) -> T:
    """Runs a computation over so many tokens or pages, on another thread if they are many."""
    return compute() if items < _INLINE_ITEMS else await asyncio.to_thread(compute)
