"""Provides waits that a cancellation always ends, unlike `asyncio.wait_for` in Python 3.11."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> None:
    """Waits for an event, and returns quietly if the time runs out."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels the tasks, and waits until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def until_one_ends(*works: Awaitable[T]) -> T:
    """Returns the result of the first to end, or raises its error, once the rest are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_all(tasks)


async def all_to_the_end(works: Iterable[Awaitable[Any]]) -> None:
    """Waits until every one has ended, and only then raises the first error."""
    first, *others = works
    if not others:
        await first
        return
    for outcome in await asyncio.gather(first, *others, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def in_background(call: Callable[[], T]) -> T:
    """Runs a call on a daemon thread, so that one which hangs cannot keep the process alive."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
