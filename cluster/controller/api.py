"""The controller's private HTTP routes, for gateways, the calibration job and the kubelet."""

import asyncio
import hashlib
import hmac
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from aiohttp import BodyPartReader, web
from aiohttp.typedefs import Handler

from shoal import __version__
from shoal.cluster.controller.messages import (
    RELEASE_HEADER,
    SECRET_HEADER,
    ControllerState,
    secret_digest,
)
from shoal.services.config.authentication import Authenticator
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.gateway.admin.api import Scaling
from shoal.services.gateway.http_errors import errors_as_json
from shoal.services.infra.errors import (
    InvalidRequestError,
    ShoalError,
    UnauthenticatedError,
    UnavailableError,
)
from shoal.services.infra.network import Locate
from shoal.services.recipes.profile import (
    INDEX,
    load_profile,
    needs_recheck,
    profile_files,
    save_profile,
)

_LOCATE_TIMEOUT_S = 2
_CHUNK_BYTES = 2**20
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ControlledService:
    """What the controller's routes need of a running service."""

    introduction: bytes  # an Introduction, in JSON
    locate: Locate
    scaling: Scaling
    authenticator: Authenticator

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.introduction).hexdigest()


class ControllerApi:
    """The controller's HTTP routes, which answer even while it starts.

    Its owner sets `checkpoint` and `service` as each becomes ready.
    """

    def __init__(self, secret: bytes, profile: Path | None, is_live: Callable[[], bool]) -> None:
        self.checkpoint: Checkpoint | None = None
        self.service: ControlledService | None = None
        self._phase = "starting"
        self._secret_digest = secret_digest(secret).encode()
        self._profile = profile
        self._is_live = is_live

    def set_phase(self, phase: str) -> None:
        """Logs what the controller is doing, which callers that wait are told too."""
        self._phase = phase
        logger.warning("%s", phase)

    def lacks_profile(self) -> bool:
        return self._profile is not None and not (self._profile / INDEX).exists()

    def wants_profile(self) -> bool:
        """Tells whether the calibration job has work to do: a first profile, or a recheck."""
        return self.lacks_profile() or (self._profile is not None and needs_recheck(self._profile))

    def application(self) -> web.Application:
        app = web.Application(middlewares=[errors_as_json, self._authenticate])
        app.router.add_get("/live", self._live)
        app.router.add_get("/introduction", self._introduction)
        app.router.add_get("/state", self._state)
        app.router.add_put("/scale", self._scale)
        app.router.add_get("/profiles/{name}", self._is_profile_wanted)
        app.router.add_put("/profiles/{name}", self._upload_profile)
        app.router.add_get("/profiles/{name}/files", self._profile_files)
        app.router.add_get("/profiles/{name}/files/{file}", self._profile_file)
        return app

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/live":
            given = request.headers.get(SECRET_HEADER, "").encode(errors="surrogateescape")
            if not hmac.compare_digest(given, self._secret_digest):
                raise UnauthenticatedError("the cluster secret is missing or wrong")
            if request.headers.get(RELEASE_HEADER) != __version__:
                raise UnavailableError(f"the controller is of another release, {__version__}")
        return await handler(request)

    async def _live(self, request: web.Request) -> web.Response:
        if not self._is_live():
            raise UnavailableError("Ray does not answer")
        return web.json_response({"status": "ok"})

    async def _introduction(self, request: web.Request) -> web.Response:
        introduction = self._running_service().introduction
        return web.Response(body=introduction, content_type="application/json")

    async def _state(self, request: web.Request) -> web.Response:
        service, address = self._running_service(), None
        with suppress(ShoalError, TimeoutError):
            async with asyncio.timeout(_LOCATE_TIMEOUT_S):
                address = await service.locate()
        state = ControllerState(
            digest=service.digest,
            scheduler=address,
            counts=dict(service.scaling.counts),
            autoscale=service.scaling.autoscale,
            reason=service.scaling.reason,
            access=service.authenticator.access,
        )
        return web.json_response(text=state.model_dump_json())

    async def _scale(self, request: web.Request) -> web.Response:
        await self._running_service().scaling.resize(await request.json())
        return await self._state(request)

    async def _is_profile_wanted(self, request: web.Request) -> web.Response:
        self._folder_for(request)
        return web.json_response(self.wants_profile())

    async def _profile_files(self, request: web.Request) -> web.Response:
        return web.json_response([path.name for path in profile_files(self._folder_for(request))])

    async def _profile_file(self, request: web.Request) -> web.FileResponse:
        for path in profile_files(self._folder_for(request)):
            if path.name == request.match_info["file"]:
                return web.FileResponse(path)
        raise UnavailableError("the profile has no such file")

    async def _upload_profile(self, request: web.Request) -> web.Response:
        """Stores a profile, unless the one here is fit to serve: workers may have that already."""
        folder, checkpoint = self._folder_for(request), self.checkpoint
        if checkpoint is None:
            raise self._not_ready()
        with tempfile.TemporaryDirectory() as received:
            await _receive_files(request, Path(received))
            try:
                profile = await asyncio.to_thread(load_profile, Path(received), checkpoint)
            except ShoalError as error:
                raise InvalidRequestError(str(error)) from error
        if self.wants_profile():
            await asyncio.to_thread(save_profile, profile, folder, checkpoint)
        return web.json_response(False)

    def _folder_for(self, request: web.Request) -> Path:
        """Returns the profile's folder. In an upgrade, a new job may meet the old controller."""
        if self._profile is None or self._profile.name != request.match_info["name"]:
            raise UnavailableError("the controller is set to use another profile")
        return self._profile

    def _running_service(self) -> ControlledService:
        if self.service is None:
            raise self._not_ready()
        return self.service

    def _not_ready(self) -> UnavailableError:
        return UnavailableError(f"the controller is {self._phase}")


async def _receive_files(request: web.Request, folder: Path) -> None:
    async for part in await request.multipart():
        if isinstance(part, BodyPartReader) and part.filename:
            with (folder / Path(part.filename).name).open("wb") as file:
                while chunk := await part.read_chunk(_CHUNK_BYTES):
                    file.write(chunk)
