"""Runs parts of a service in processes of their own, for a benchmark."""

import asyncio
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

from shoal.services.infra.errors import ShoalError

T = TypeVar("T")

_START_TIMEOUT_S = 300


@contextmanager
def in_child(
    serving: Callable[[], AbstractAsyncContextManager[T]],
) -> Iterator[tuple[T, psutil.Process]]:
    """Enters `serving` in a new process, and yields its value and that process."""
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    process = context.Process(target=_run, args=(serving, child_end), daemon=True)
    process.start()
    child_end.close()
    try:
        try:
            ready = parent_end.recv() if parent_end.poll(_START_TIMEOUT_S) else None
        except EOFError:
            ready = None
        if ready is None:
            raise ShoalError("the stand-in service did not start")
        yield ready, psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()


def _run(serving: Callable[[], AbstractAsyncContextManager[T]], parent: Connection) -> None:
    async def serve() -> None:
        async with serving() as ready:
            parent.send(ready)
            await asyncio.to_thread(parent.poll, None)  # until the parent has gone

    asyncio.run(serve())
