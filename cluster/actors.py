"""The Ray actor that hosts one of our servers. Ray places and restarts it, and does no more."""

import asyncio
import logging
import os
import signal
import threading
import warnings
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any

from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.garbage import settle_collector
from shoal.services.infra.logs import log_in_json
from shoal.services.infra.rpc import RunningServer, Serve

_RETRY_AFTER_S = 3
logger = logging.getLogger(__name__)


def store(serve: Serve, json_logs: bool) -> bytes:
    """Puts a server's description, fill maps included, in Ray's object store until we exit.

    The reference is returned pickled, which pins the object, so an actor can fetch it again on
    every restart. Ray keeps an object that is larger than its store in a file in its temporary
    folder.
    """
    import ray

    stored: bytes = ray.cloudpickle.dumps(ray.put((serve, json_logs)))
    return stored


def launch(stored: bytes, max_restarts: int = -1, **options: Any) -> Any:
    """Starts an actor for a stored server. Ray restarts it if it dies, and ends it when we exit."""
    import ray

    return ray.remote(ServerActor).options(max_restarts=max_restarts, **options).remote(stored)


def on_node(node: str) -> Any:
    """Returns the scheduling strategy that pins an actor to a node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=False)


class ServerActor:
    """Runs one server on an event loop of its own, and answers Ray's calls about it."""

    def __init__(self, stored: bytes) -> None:
        """Starts the server here, not in a method, so that a restart by Ray brings it back."""
        import ray

        serve, json_logs = ray.get(ray.cloudpickle.loads(stored))
        if json_logs:
            log_in_json()
        with warnings.catch_warnings(action="ignore"):  # Ray warns of a call that it makes itself
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._ready: Future[RunningServer | ShoalError] = Future()
        self._draining: Future[None] | None = None
        self._loop = asyncio.new_event_loop()
        running = _run(serve(ray.util.get_node_ip_address()), self._ready, restarted)
        threading.Thread(target=self._loop.run_until_complete, args=(running,), daemon=True).start()
        signal.signal(signal.SIGTERM, self._drain_and_exit)

    def address(self) -> str | ShoalError:
        """Waits for the server's address. An error is returned, since Ray wraps a raised one."""
        server = self._ready.result()
        return server if isinstance(server, ShoalError) else server.address

    def is_healthy(self) -> bool:
        """Asks on the server's own event loop, so that a server that hangs gives no answer."""
        if (server := self._running_server()) is None:
            return True  # it is still starting

        async def ask() -> bool:
            return server.is_healthy()

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result()

    def drain(self, timeout_s: float) -> bool:
        """Starts draining if it has not begun, and returns whether it has finished."""
        if (server := self._running_server()) is None:
            return True

        async def finish() -> None:
            await server.drain(timeout_s)

        self._draining = self._draining or asyncio.run_coroutine_threadsafe(finish(), self._loop)
        return self._draining.done() or not self.is_healthy()

    def _running_server(self) -> RunningServer | None:
        server = self._ready.result() if self._ready.done() else None
        return server if isinstance(server, RunningServer) else None

    def _drain_and_exit(self, *_: object) -> None:
        if (server := self._running_server()) is None:
            os._exit(1)

        async def leave() -> None:
            await server.drain(None)
            os._exit(1)  # which, unlike a clean exit, makes Ray start another

        asyncio.run_coroutine_threadsafe(leave(), self._loop)


async def _run(
    serving: AbstractAsyncContextManager[RunningServer],
    ready: Future[RunningServer | ShoalError],
    restarted: bool,
) -> None:
    try:
        async with serving as server:
            settle_collector()
            ready.set_result(server)
            await asyncio.Future()
    except ShoalError as error:
        failure = error
    except Exception as error:
        logger.exception("could not start")
        failure = ShoalError(f"a worker could not start: {first_line(error)}")
    if restarted:  # nobody is waiting to hear, and the cause may pass
        logger.error("could not restart, and will try again: %s", failure)
        await asyncio.sleep(_RETRY_AFTER_S)
        os._exit(1)
    ready.set_result(failure)
