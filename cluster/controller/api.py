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
    proof_of,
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
_PIECE_BYTES = 2**20
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ControlledService:
    introduction: bytes  # an Introduction, in JSON
    locate: Locate
    scaling: Scaling
    door: Authenticator

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.introduction).hexdigest()


class ControllerApi:
    """It listens from the start. Its owner sets `checkpoint` and `service` as it gets that far."""

    def __init__(self, secret: bytes, profile: Path | None, is_live: Callable[[], bool]) -> None:
        self.checkpoint: Checkpoint | None = None
        self.service: ControlledService | None = None
        self._doing = "starting"
        self._proof = proof_of(secret).encode()
        self._profile = profile
        self._is_live = is_live

    def begin(self, doing: str) -> None:
        """Whoever waits for the service is told this."""
        self._doing = doing
        logger.warning("%s", doing)

    def lacks_profile(self) -> bool:
        return self._profile is not None and not (self._profile / INDEX).exists()

    def wants_profile(self) -> bool:
        """Tells whether the calibration job has work to do: a first profile, or a recheck."""
        return self.lacks_profile() or (self._profile is not None and needs_recheck(self._profile))

    def application(self) -> web.Application:
        app = web.Application(middlewares=[errors_as_json, self._admit])
        app.router.add_get("/live", self._live)
        app.router.add_get("/introduction", self._introduction)
        app.router.add_get("/state", self._state)
        app.router.add_put("/scale", self._scale)
        app.router.add_get("/profiles/{name}", self._is_profile_wanted)
        app.router.add_put("/profiles/{name}", self._take_profile)
        app.router.add_get("/profiles/{name}/files", self._profile_files)
        app.router.add_get("/profiles/{name}/files/{file}", self._profile_file)
        return app

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/live":
            given = request.headers.get(SECRET_HEADER, "").encode(errors="surrogateescape")
            if not hmac.compare_digest(given, self._proof):
                raise UnauthenticatedError("the cluster secret is missing or wrong")
            if request.headers.get(RELEASE_HEADER) != __version__:
                raise UnavailableError(f"the controller is of another release, {__version__}")
        return await handler(request)

    async def _live(self, http: web.Request) -> web.Response:
        if not self._is_live():
            raise UnavailableError("Ray does not answer")
        return web.json_response({"status": "ok"})

    async def _introduction(self, http: web.Request) -> web.Response:
        return web.Response(body=self._started().introduction, content_type="application/json")

    async def _state(self, http: web.Request) -> web.Response:
        service, address = self._started(), None
        with suppress(ShoalError, TimeoutError):
            async with asyncio.timeout(_LOCATE_TIMEOUT_S):
                address = await service.locate()
        state = ControllerState(
            digest=service.digest,
            scheduler=address,
            counts=dict(service.scaling.counts),
            autoscale=service.scaling.autoscale,
            reason=service.scaling.reason,
            access=service.door.access,
        )
        return web.json_response(text=state.model_dump_json())

    async def _scale(self, http: web.Request) -> web.Response:
        await self._started().scaling.resize(await http.json())
        return await self._state(http)

    async def _is_profile_wanted(self, http: web.Request) -> web.Response:
        self._folder_for(http)
        return web.json_response(self.wants_profile())

    async def _profile_files(self, http: web.Request) -> web.Response:
        return web.json_response([path.name for path in profile_files(self._folder_for(http))])

    async def _profile_file(self, http: web.Request) -> web.FileResponse:
        for path in profile_files(self._folder_for(http)):
            if path.name == http.match_info["file"]:
                return web.FileResponse(path)
        raise UnavailableError("the profile has no such file")

    async def _take_profile(self, http: web.Request) -> web.Response:
        """One that is fit to serve is never replaced, since workers may have it already."""
        folder, checkpoint = self._folder_for(http), self.checkpoint
        if checkpoint is None:
            raise self._not_yet()
        with tempfile.TemporaryDirectory() as received:
            await _receive_files(http, Path(received))
            try:
                profile = await asyncio.to_thread(load_profile, Path(received), checkpoint)
            except ShoalError as error:
                raise InvalidRequestError(str(error)) from error
        if self.wants_profile():
            await asyncio.to_thread(save_profile, profile, folder, checkpoint)
        return web.json_response(False)

    def _folder_for(self, http: web.Request) -> Path:
        """In an upgrade, the new job may first meet the old controller."""
        if self._profile is None or self._profile.name != http.match_info["name"]:
            raise UnavailableError("the controller is set to use another profile")
        return self._profile

    def _started(self) -> ControlledService:
        if self.service is None:
            raise self._not_yet()
        return self.service

    def _not_yet(self) -> UnavailableError:
        return UnavailableError(f"the controller is {self._doing}")


async def _receive_files(http: web.Request, folder: Path) -> None:
    async for part in await http.multipart():
        if isinstance(part, BodyPartReader) and part.filename:
            with (folder / Path(part.filename).name).open("wb") as file:
                while piece := await part.read_chunk(_PIECE_BYTES):
                    file.write(piece)
