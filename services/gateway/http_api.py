"""The HTTP routes: OpenAI's, with health, status, metrics and scaling."""

import asyncio
import json
import time
from contextlib import aclosing, suppress
from functools import partial

from aiohttp import web

from shoal.services import errors
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.http_errors import error_body, errors_as_json, status_of
from shoal.services.gateway.metrics import CONTENT_TYPE
from shoal.services.gateway.openai_bodies import Body, ChatBody, CompletionBody
from shoal.services.gateway.openai_replies import Json, Replies
from shoal.services.gateway.overseer import Overseer
from shoal.services.gateway.requests import MAX_BODY_BYTES
from shoal.services.scheduler.tenants import Tenant
from shoal.services.waiting import aside_unless_small


class HttpApi:
    def __init__(self, frontend: Frontend, overseer: Overseer) -> None:
        self._overseer = overseer
        self._frontend = frontend
        self._started = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[errors_as_json])
        app.router.add_post("/v1/completions", self._completions)
        app.router.add_post("/v1/chat/completions", self._chat_completions)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/live", self._live)
        app.router.add_get("/status", self._status)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_put("/scale", self._scale)
        return app

    async def _completions(self, http: web.Request) -> web.StreamResponse:
        return await self._answer(http, CompletionBody)

    async def _chat_completions(self, http: web.Request) -> web.StreamResponse:
        return await self._answer(http, ChatBody)

    async def _models(self, http: web.Request) -> web.Response:
        self._tenant(http)
        offer = self._frontend.offer
        model = {"id": offer.model, "object": "model", "created": self._started}
        extras = {"owned_by": "shoal", "max_model_len": offer.context}
        return web.json_response({"object": "list", "data": [model | extras]})

    async def _health(self, http: web.Request) -> web.Response:
        if problem := await self._frontend.problem():
            raise errors.UnavailableError(problem)
        return web.json_response({"status": "ok"})

    async def _live(self, http: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _status(self, http: web.Request) -> web.Response:
        return web.json_response(await self._overseer.status())

    async def _metrics(self, http: web.Request) -> web.Response:
        body = await self._overseer.metrics()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def _scale(self, http: web.Request) -> web.Response:
        self._overseer.require_admin(http.headers.get("Authorization"))
        async with asyncio.timeout(self._frontend.offer.patience_s):
            return web.json_response(await self._overseer.scale(await http.read()))

    def _tenant(self, http: web.Request) -> Tenant:
        return self._frontend.offer.access.tenant(http.headers.get("Authorization"))

    async def _answer(self, http: web.Request, form: type[Body]) -> web.StreamResponse:
        tenant = self._tenant(http)
        if (http.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, http.content_length or 0)
        offer = self._frontend.offer
        async with asyncio.timeout(offer.patience_s):
            raw = await http.read()
            body = await aside_unless_small(partial(form.parse, raw), len(raw))
            replies = Replies(offer.model, chat=form is ChatBody)
            if body.stream:
                return await self._stream(http, body, tenant, replies)
            whole = await self._frontend.generate(body.request(), tenant)
            return web.json_response(replies.whole(whole))

    async def _stream(
        self, http: web.Request, body: Body, tenant: Tenant, replies: Replies
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )

        async def send(event: Json) -> None:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        async with aclosing(self._frontend.stream(body.request(), tenant)) as stream:
            reply = await anext(stream)  # until the first token, a failure can still set the status
            with suppress(ConnectionError):  # the client left
                await response.prepare(http)
                await send(replies.chunk(reply, first=True))
                try:
                    async for reply in stream:
                        await send(replies.chunk(reply, first=False))
                except errors.ShoalError as error:  # clients take a bare end for success
                    await send(error_body(status_of(error), str(error)))
                    return response
                if body.stream_options and body.stream_options.include_usage:
                    await send(replies.usage_chunk(reply))
                await response.write(b"data: [DONE]\n\n")
        return response
