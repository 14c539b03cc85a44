"""Starts a private Ray on this machine, or connects to the user's."""

import asyncio
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from shoal.cluster.environment import QUIET_RAY, environment, private_home
from shoal.services.infra.errors import ShoalError, first_line

_OBJECT_STORE_BYTES = 512 * 2**20  # larger fill maps overflow into a file; see `actors.store`
_CONNECT_TIMEOUT_S = 5
_EXIT_TIMEOUT_S = 3
logger = logging.getLogger(__name__)


@contextmanager
def connected_ray(address: str | None, local_gpus: int) -> Iterator[None]:
    """Connects to the Ray at `address`, or starts a private one, for the length of the block.

    Nothing may import Ray before this. A private Ray's processes die with the thread that enters.
    """
    os.environ.update(QUIET_RAY)
    if address is None:  # or any user of this machine could run code through our Ray
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    elif os.environ.get("RAY_AUTH_MODE") != "token":
        logger.warning("RAY_AUTH_MODE is not token, so anyone who can reach Ray can use it")
    import ray

    with ExitStack() as stack:
        options: dict[str, Any]
        variables = {}
        if address is None:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-ray-"))
            variables = private_home(Path(home))
            options = {
                "address": "local",
                "num_gpus": local_gpus,
                "include_dashboard": False,
                "object_store_memory": _OBJECT_STORE_BYTES,
            }
        else:
            options = {"address": address, "_node_ip_address": own_address_toward(address)}
        stack.callback(_shut_down, psutil.Process().children(recursive=True))
        try:
            with environment(variables):
                ray.init(logging_level=logging.ERROR, **options)
        except Exception as error:  # Ray raises anything from OSError to Exception itself
            doing = "start a local Ray" if address is None else f"join the Ray at {address}"
            raise ShoalError(f"could not {doing}: {first_line(error)}") from error
        yield


@asynccontextmanager
async def ray_on_own_thread(address: str | None, local_gpus: int) -> AsyncIterator[None]:
    """Holds `connected_ray` on a thread of its own.

    Off the main thread Ray installs no signal handlers, and no signal interrupts its start.
    """
    ray = ExitStack()
    with ThreadPoolExecutor(1, "ray") as thread:
        try:
            connection = connected_ray(address, local_gpus)
            await asyncio.wrap_future(thread.submit(ray.enter_context, connection))
            yield
        finally:
            await asyncio.wrap_future(thread.submit(ray.close))


def own_address_toward(address: str) -> str:
    """Returns the address of our interface that reaches `address`.

    It also proves that something listens there, which Ray would retry for minutes to learn.
    """
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError(address)
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S) as probe:
            return str(probe.getsockname()[0])
    except ValueError as error:
        raise ShoalError(f"ray: {address!r} is not of the form HOST:PORT") from error
    except OSError as error:
        raise ShoalError(f"ray: nothing answers at {address} ({first_line(error)})") from error


def _shut_down(earlier_children: list[psutil.Process]) -> None:
    """Shuts Ray down and kills its workers and agents, for which Ray itself does not wait."""
    import ray

    children = psutil.Process().children(recursive=True)
    started = [child for child in children if child not in earlier_children]
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, _EXIT_TIMEOUT_S)
