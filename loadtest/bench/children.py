"""Parts of a service that a benchmark runs in processes of their own."""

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
    """Yields what `serving` yields there, and the process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(serving, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        try:
            ready = ours.recv() if ours.poll(_START_TIMEOUT_S) else None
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
