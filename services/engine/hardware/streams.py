"""Asynchronous copies and CUDA graphs. On other devices the same calls run synchronously."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Download:
    """An asynchronous copy of a small tensor to the host. Work queued later does not delay it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True, copy=True)
        self._arrived = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> list[int]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.tolist()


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
