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
    """Puts a server's description, fill maps and all, in Ray's store for as long as we run.

    The reference goes as bytes, which pins it, so an actor can fetch it again on every restart.
    """
    import ray

    stored: bytes = ray.cloudpickle.dumps(ray.put((serve, json_logs)))
    return stored


def launch(stored: bytes, max_restarts: int = -1, **options: Any) -> Any:
    """Ray ends the actor once we have gone, and until then restarts it as often as it takes."""
    import ray

    return ray.remote(ServerActor).options(max_restarts=max_restarts, **options).remote(stored)


def on_node(node: str) -> Any:
    """The scheduling strategy of an actor that may run nowhere else."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=False)


class ServerActor:
    def __init__(self, stored: bytes) -> None:
        """Starting here, not in a method, is what brings the server back after a restart."""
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
        """An error is returned, since Ray would wrap a raised one in its traceback."""
        server = self._ready.result()
        return server if isinstance(server, ShoalError) else server.address

    def is_healthy(self) -> bool:
        """Asked on the server's own event loop, so that one which hangs gives no answer."""
        server = self._ready.result() if self._ready.done() else None
        if not isinstance(server, RunningServer):
            return True  # it is still starting

        async def ask() -> bool:
            return server.is_healthy()

        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result()

    def drain(self, timeout_s: float) -> bool:
        """Begins to, if it has not yet. Returns whether that is done."""
        server = self._ready.result() if self._ready.done() else None
        if not isinstance(server, RunningServer):
            return True

        async def finish() -> None:
            await server.drain(timeout_s)

        self._draining = self._draining or asyncio.run_coroutine_threadsafe(finish(), self._loop)
        return self._draining.done() or not self.is_healthy()

    def _drain_and_exit(self, *_: object) -> None:
        server = self._ready.result() if self._ready.done() else None
        if not isinstance(server, RunningServer):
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
