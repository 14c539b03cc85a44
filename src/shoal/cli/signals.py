"""Runs a service until it is signalled."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shoal.services.infra.garbage import settle_collector

if TYPE_CHECKING:
    from shoal.services.gateway.server import Gateway

_Until = Callable[["Gateway"], Awaitable[None]]


async def until_signalled(service: Callable[[_Until], Coroutine[Any, Any, None]]) -> None:
    """Runs a service. SIGTERM lets open requests finish, and Ctrl-C or a second signal does not."""
    terminated = asyncio.Event()
    serving = ended = False

    async def serve(gateway: "Gateway") -> None:
        nonlocal serving, ended
        settle_collector()
        print(f"Ready: gRPC {gateway.grpc}, HTTP {gateway.http}", flush=True)
        serving = True
        await terminated.wait()
        await gateway.drain()
        ended = True

    def stop(number: int) -> None:
        if number == signal.SIGTERM and serving and not terminated.is_set():
            terminated.set()
        elif not ended and not task.cancelling():  # nothing may interrupt the cleaning up
            task.cancel()

    task = asyncio.create_task(service(serve))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with suppress(asyncio.CancelledError):
        await task
