"""Builds the HTTP application, with its routes for health, status, metrics and scaling."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from shoal.services.config.authentication import Authenticator
from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.admin.api import AdminApi
from shoal.services.gateway.admin.metrics import CONTENT_TYPE
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.http_calls import read_body
from shoal.services.gateway.http_errors import errors_as_json
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.infra.errors import UnauthenticatedError, UnavailableError

_PUBLIC_PATHS = ("/health", "/live", "/metrics")  # probes and scrapers have no key or certificate
_NEEDS_CERTIFICATES = web.AppKey("needs_certificates", bool)


class HttpApi:
    """Serves the operators' routes. Each API adds its own, for clients."""

    def __init__(
        self, served: ServedModel, authenticator: Authenticator, frontend: Frontend, admin: AdminApi
    ) -> None:
        self._served = served
        self._authenticator = authenticator
        self._admin = admin
        self._frontend = frontend

    def application(self, needs_certificates: bool) -> web.Application:
        app = web.Application(client_max_size=BODY_BYTES, middlewares=[errors_as_json])
        app[_NEEDS_CERTIFICATES] = needs_certificates
        if needs_certificates:
            app.middlewares.append(_require_certificate)
        app.router.add_get("/health", self._health)
        app.router.add_get("/live", self._live)
        app.router.add_get("/status", self._status)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_put("/scale", self._scale)
        return app

    async def _health(self, http: web.Request) -> web.Response:
        if problem := await self._frontend.health_problem():
            raise UnavailableError(problem)
        return web.json_response({"status": "ok"})

    async def _live(self, http: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _status(self, http: web.Request) -> web.Response:
        if (access := self._authenticator.access).needs_keys or access.admin_keys:
            access.require_admin(http.headers.get("Authorization"))
        return web.json_response(await self._admin.status())

    async def _metrics(self, http: web.Request) -> web.Response:
        body = await self._admin.metrics(with_private=self._is_admin(http))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    def _is_admin(self, http: web.Request) -> bool:
        """Tells whether the caller shows an admin key, and a certificate if clients need one."""
        if http.app[_NEEDS_CERTIFICATES] and not http.get_extra_info("peercert"):
            return False
        return self._authenticator.access.is_admin_key(http.headers.get("Authorization"))

    async def _scale(self, http: web.Request) -> web.Response:
        self._authenticator.access.require_admin(http.headers.get("Authorization"))
        async with asyncio.timeout(self._served.patience_s):
            return web.json_response(await self._admin.scale(await read_body(http)))


@web.middleware
async def _require_certificate(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Requires a client certificate. The handshake has already refused any that is not trusted."""
    if request.path not in _PUBLIC_PATHS and not request.get_extra_info("peercert"):
        raise UnauthenticatedError("a client certificate is needed")
    return await handler(request)
