"""A gateway that runs apart from its service, and learns all about it from the controller."""

import asyncio
import hashlib
import logging
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from shoal.cluster.controller.client import ControllerClient, retrying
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


class _RemoteService:
    """A gateway's view of the service. It stays valid through a restart that changes nothing."""

    def __init__(
        self, client: ControllerClient, introduction: bytes, state: ControllerState
    ) -> None:
        parsed = Introduction.model_validate_json(introduction)
        self.gateway_config = parsed.gateway_config
        self.scaling = Scaling(state.counts, self._resize)
        self.authenticator = Authenticator(state.access)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in parsed.tokenizer_files.items():
                Path(folder, Path(name).name).write_bytes(content)
            self.tokenizer = Tokenizer(Path(folder))
        self._client = client
        self._digest = hashlib.sha256(introduction).hexdigest()

    @classmethod
    async def connect(cls, client: ControllerClient) -> Self:
        introduction = await retrying(client.introduction)
        return await asyncio.to_thread(cls, client, introduction, await retrying(client.state))

    async def locate(self) -> str:
        """Returns the scheduler's address, unless it now serves another model or settings."""
        try:
            state = self._apply(await self._client.state())
        except UnauthenticatedError as error:  # which is no fault of the client's
            raise LostError(str(error)) from error
        if state.scheduler is None or state.digest != self._digest:
            raise LostError("the scheduler is not running")
        return state.scheduler

    async def wait_for_change(self) -> Self:
        """Polls the controller's state until it has another service, and returns that one."""
        while True:
            with suppress(LostError):
                if self._apply(await self._client.state()).digest != self._digest:
                    logger.warning("the service has changed, so the gateway starts afresh")
                    return await self.connect(self._client)
            await asyncio.sleep(_POLL_S)

    async def _resize(self, counts: Counts) -> None:
        self._apply(await self._client.scale(counts))

    def _apply(self, state: ControllerState) -> ControllerState:
        scaling = self.scaling
        scaling.counts, scaling.reason = state.counts, state.reason
        scaling.autoscale, self.authenticator.access = state.autoscale, state.access
        return state


async def run_replica(
    controller: str, listeners: Listeners, until: Callable[[Gateway], Awaitable[None]]
) -> None:
    """Serves until `until` returns. It listens only once the controller has a service."""
    service: _RemoteService | None = await _RemoteService.connect(ControllerClient(controller))
    while service is not None:
        async with serve_gateway(
            service.gateway_config,
            service.tokenizer,
            service.locate,
            service.scaling,
            service.authenticator,
            listeners,
        ) as gateway:
            service = await until_one_ends(until(gateway), service.wait_for_change())
