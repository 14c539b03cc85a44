"""Calls to a controller, which may be starting, restarting or being replaced."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from shoal import __version__
from shoal.cluster.controller.messages import (
    RELEASE_HEADER,
    SECRET_HEADER,
    ControllerState,
    secret_digest,
)
from shoal.services.capacity.bounds import Counts
from shoal.services.infra.errors import (
    InvalidRequestError,
    LostError,
    ShoalError,
    UnauthenticatedError,
    first_line,
)
from shoal.services.infra.files import write_atomically
from shoal.services.infra.network import cluster_secret

T = TypeVar("T")

_TIMEOUT_S = 5
_BULK_TIMEOUT_S = 600
_RETRY_S = 1
_RETRY_TIMEOUT_S = 4 * 3600  # for a large model to be downloaded and calibrated
_ERRORS: dict[int, type[ShoalError]] = {400: InvalidRequestError, 401: UnauthenticatedError}
logger = logging.getLogger(__name__)


class ControllerClient:
    """Calls the controller's HTTP routes. A call raises LostError if a retry may succeed."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        digest = secret_digest(cluster_secret(shared=True))
        self._headers = {SECRET_HEADER: digest, RELEASE_HEADER: __version__}

    async def introduction(self) -> bytes:
        return await self._call("GET", "introduction", _BULK_TIMEOUT_S)

    async def state(self) -> ControllerState:
        return ControllerState.model_validate_json(await self._call("GET", "state"))

    async def scale(self, counts: Counts) -> ControllerState:
        return ControllerState.model_validate_json(await self._call("PUT", "scale", json=counts))

    async def wants_profile(self, name: str) -> bool:
        return bool(json.loads(await self._call("GET", f"profiles/{name}")))

    async def profile_files(self, name: str) -> list[str]:
        """Returns the names of the files of the profile that the controller has, if it has one."""
        return list(json.loads(await self._call("GET", f"profiles/{name}/files")))

    async def fetch_profile(self, folder: Path) -> None:
        """Copies the controller's profile, if it has one, into the folder of the same name."""
        for file in await self.profile_files(folder.name):
            data = await self._call("GET", f"profiles/{folder.name}/files/{file}", _BULK_TIMEOUT_S)
            await asyncio.to_thread(write_atomically, folder / Path(file).name, data)

    async def send_profile(self, folder: Path) -> None:
        with ExitStack() as files:
            form = aiohttp.FormData()
            for path in await asyncio.to_thread(
                lambda: sorted(filter(Path.is_file, folder.iterdir()))
            ):
                form.add_field("file", files.enter_context(path.open("rb")), filename=path.name)
            await self._call("PUT", f"profiles/{folder.name}", _BULK_TIMEOUT_S, data=form)

    async def _call(
        self, method: str, path: str, timeout_s: float = _TIMEOUT_S, **body: Any
    ) -> bytes:
        """Makes one call on a new connection, since the name may have moved to another pod."""
        timeout = aiohttp.ClientTimeout(total=timeout_s, connect=_TIMEOUT_S)
        options = {"headers": self._headers, "timeout": timeout, "allow_redirects": False, **body}
        try:
            async with aiohttp.request(method, f"{self._url}/{path}", **options) as reply:
                if reply.status == 200:
                    return await reply.read()
                message = (await reply.json())["error"]["message"]
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise ShoalError(f"controller: {self._url!r} is not an HTTP URL") from error
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise LostError(f"the controller is not answering ({first_line(error)})") from error
        raise _ERRORS.get(reply.status, LostError)(message)


async def retrying(call: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call to the controller until it works, and logs each new reason to wait."""
    give_up_s, logged = time.monotonic() + _RETRY_TIMEOUT_S, ""
    while True:
        try:
            return await call()
        except LostError as error:
            if time.monotonic() > give_up_s:
                raise
            if str(error) != logged:
                logger.warning("waiting: %s", logged := str(error))
        await asyncio.sleep(_RETRY_S)


def supply_profile(url: str, folder: Path, make: Callable[[], None]) -> None:
    """Runs the calibration job: if the controller wants this profile, makes and uploads it.

    `make` writes the profile in `folder`, whose name the controller must be waiting for. A profile
    that the controller has, and wants rechecked, is put in the folder first.
    """
    client = ControllerClient(url)

    async def is_wanted() -> bool:
        # A controller that knows nothing of rechecks fails this call, so its successor is awaited.
        await client.profile_files(folder.name)
        return await client.wants_profile(folder.name)

    if asyncio.run(retrying(is_wanted)):
        asyncio.run(retrying(lambda: client.fetch_profile(folder)))
        make()
        asyncio.run(retrying(lambda: client.send_profile(folder)))
    print("The controller has its profile")
