"""A gateway that runs apart from its service, and learns all about it from the controller."""

import asyncio
import hashlib
import logging
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from shoal.cluster.controller.client import ControllerClient, patiently
from shoal.cluster.controller.messages import ControllerState, Introduction
from shoal.services.capacity.bounds import Counts
from shoal.services.config.authentication import Authenticator
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admin.api import Scaling
from shoal.services.gateway.server import Gateway, Listeners, serve_gateway
from shoal.services.infra.errors import LostError, UnauthenticatedError
from shoal.services.infra.waiting import until_one_ends

_POLL_S = 1
logger = logging.getLogger(__name__)


class _Service:
    """The service as it was introduced. A restart that changes nothing leaves this valid."""

    def __init__(self, link: ControllerClient, introduction: bytes, state: ControllerState) -> None:
        parsed = Introduction.model_validate_json(introduction)
        self.brief = parsed.brief
        self.scaling = Scaling(state.counts, self._resize)
        self.door = Authenticator(state.access)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in parsed.tokenizer_files.items():
                Path(folder, Path(name).name).write_bytes(content)
            self.tokenizer = Tokenizer(Path(folder))
        self._link = link
        self._digest = hashlib.sha256(introduction).hexdigest()

    @classmethod
    async def meet(cls, link: ControllerClient) -> Self:
        introduction = await patiently(link.introduction)
        return await asyncio.to_thread(cls, link, introduction, await patiently(link.state))

    async def locate(self) -> str:
        """Never the scheduler of a service with another model, or other settings."""
        try:
            state = self._note(await self._link.state())
        except UnauthenticatedError as error:  # which is no fault of the client's
            raise LostError(str(error)) from error
        if state.scheduler is None or state.digest != self._digest:
            raise LostError("the scheduler is not running")
        return state.scheduler

    async def successor(self) -> Self:
        """Keeps `scaling` and `door` current until the controller has another service."""
        while True:
            with suppress(LostError):
                if self._note(await self._link.state()).digest != self._digest:
                    logger.warning("the service has changed, so the gateway starts afresh")
                    return await self.meet(self._link)
            await asyncio.sleep(_POLL_S)

    async def _resize(self, counts: Counts) -> None:
        self._note(await self._link.scale(counts))

    def _note(self, state: ControllerState) -> ControllerState:
        scaling = self.scaling
        scaling.counts, scaling.reason = state.counts, state.reason
        scaling.autoscale, self.door.access = state.autoscale, state.access
        return state


async def run_replica(
    controller: str, listeners: Listeners, until: Callable[[Gateway], Awaitable[None]]
) -> None:
    """Serves until `until` returns. It listens only once the controller has a service."""
    service: _Service | None = await _Service.meet(ControllerClient(controller))
    while service is not None:
        async with serve_gateway(
            service.brief,
            service.tokenizer,
            service.locate,
            service.scaling,
            service.door,
            listeners,
        ) as gateway:
            service = await until_one_ends(until(gateway), service.successor())
