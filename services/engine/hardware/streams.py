"""Asynchronous copies and CUDA graphs. On other devices the same calls run synchronously."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class Fence:
    """Marks the work queued so far. Work queued later does not delay a wait for it."""

    def __init__(self, place: torch.device) -> None:
        self._event = torch.cuda.current_stream().record_event() if place.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class CopyStream:
    """A CUDA stream that copies pages while steps compute, with neither waiting for the other.

    The host orders the two. A step's blocks are announced or freed only once its work has ended,
    and `copying` returns only once its copies have. So neither ever touches a page that the other
    may still write.
    """

    def __init__(self, place: torch.device) -> None:
        self._stream = torch.cuda.Stream(place) if place.type == "cuda" else None

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Runs the body's GPU work on this stream, and waits for it on exit."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.record_event().synchronize()


class GraphRecorder:
    """Captures functions as CUDA graphs. They share memory, so only one may run at a time."""

    def __init__(self, place: torch.device) -> None:
        self._stream = torch.cuda.Stream(place) if place.type == "cuda" else None
        self._memory = torch.cuda.graph_pool_handle() if place.type == "cuda" else None

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Captures `work`, which may run once now, and returns a function that replays it.

        `work` must take its inputs from tensors that stay in place.
        """
        if self._stream is None:
            return work
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # compiles kernels and sets up cuBLAS, which cannot happen during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
            work()
        return graph.replay
