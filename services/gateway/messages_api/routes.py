"""Serves Anthropic's Messages API."""

from contextlib import suppress

from aiohttp import web

from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.http_calls import EventStream, HttpCalls, json_response, named_event
from shoal.services.gateway.http_errors import MESSAGES_PATH, error_body, status_of
from shoal.services.gateway.messages_api.bodies import CountTokensBody, MessagesBody
from shoal.services.gateway.messages_api.replies import MessageWriter
from shoal.services.gateway.tokenizing import TokenizerApi
from shoal.services.infra.errors import ShoalError


class MessagesApi:
    """Creates messages, and counts their tokens."""

    def __init__(
        self, served: ServedModel, calls: HttpCalls, frontend: Frontend, tokenizer_api: TokenizerApi
    ) -> None:
        self._served = served
        self._calls = calls
        self._frontend = frontend
        self._tokenizer_api = tokenizer_api

    def add_to(self, app: web.Application) -> None:
        app.router.add_post(MESSAGES_PATH, self._create)
        app.router.add_post(f"{MESSAGES_PATH}/count_tokens", self._count_tokens)

    async def _create(self, http: web.Request) -> web.StreamResponse:
        events = EventStream(http)
        async with (
            events.reporting(_as_event),
            self._calls.with_body(http, MessagesBody) as (body, call),
        ):
            request = await self._calls.offload(call, body.request, http.content.total_bytes)
            writer = MessageWriter(self._served.reply_name(body.model), body, call)
            with suppress(ConnectionError):  # the client left
                replies = self._frontend.stream(request, call)
                last = await events.relay(replies, writer, bool(body.stream))
                if not body.stream:
                    return json_response(writer.message(last))
                await events.send(b"".join(map(named_event, writer.last_events(last))))
        return events.response

    async def _count_tokens(self, http: web.Request) -> web.Response:
        async with self._calls.with_body(http, CountTokensBody) as (body, call):
            size = http.content.total_bytes
            request = await self._calls.offload(call, body.tokenize_request, size)
            reply = await self._tokenizer_api.tokenize(request, call.tenant.name)
        return json_response({"input_tokens": len(reply.token_ids)})


def _as_event(error: ShoalError) -> bytes:
    return named_event(error_body(MESSAGES_PATH, status_of(error), error))
