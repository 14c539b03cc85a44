"""Admits a client's HTTP call, reads its body, and sends its reply, whichever API it is of."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from pydantic_core import to_json

from shoal.proto.inference_pb2 import GenerateReply
from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.admission.request_scope import (
    REQUEST_ID,
    ApiCall,
    RequestScope,
    request_id_in,
)
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.json_bodies import Body
from shoal.services.gateway.outputs.blocks import BlockWriter
from shoal.services.infra.errors import InvalidRequestError, ShoalError, TooLargeError

B = TypeVar("B", bound=Body)
T = TypeVar("T")
Json = dict[str, Any]

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_REQUEST_ID_KEY = web.RequestKey("id", str)


class HttpCalls:
    """Opens the `ApiCall` of a request over HTTP."""

    def __init__(self, served: ServedModel, scope: RequestScope, offload: Offload) -> None:
        self._served = served
        self._scope = scope
        self._offload = offload

    def add_to(self, app: web.Application) -> None:
        app.on_response_prepare.append(_add_request_id)

    def authenticate(self, http: web.Request) -> None:
        self._scope.authenticator.access.tenant(_headers(http).get("authorization"))

    @contextmanager
    def admitted(self, http: web.Request) -> Iterator[ApiCall]:
        http[_REQUEST_ID_KEY] = request_id = request_id_in(http.headers)
        resource = http.match_info.route.resource  # whose path has no client's text in it
        route = resource.canonical if resource else ""
        with (
            self._scope.sweeper.tracking(lambda: http.content.total_bytes),
            self._scope.receive(route, _headers(http), request_id, http.remote or "") as call,
        ):
            yield call

    @asynccontextmanager
    async def with_body(
        self, http: web.Request, body_type: type[B]
    ) -> AsyncIterator[tuple[B, ApiCall]]:
        """Admits the call and parses its body. Errors within it name fields as the body does."""
        with self.admitted(http) as call:
            async with asyncio.timeout(self._served.patience_s):
                raw = await read_body(http)
                body = await self.offload(call, partial(body_type.parse, raw), len(raw))
                with body.renaming_errors():
                    yield body, call

    async def offload(
        self, call: ApiCall, work: Callable[[], T], size_bytes: int | None = None
    ) -> T:
        return await self._offload.run(call.tenant.name, work, size_bytes)


class EventStream:
    """A response of server-sent events. Until the first is sent, a failure can set the status."""

    def __init__(self, http: web.Request) -> None:
        self.response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._http = http

    async def send(self, events: bytes) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._http)
        if events:
            await self.response.write(events)

    async def relay(
        self, replies: AsyncGenerator[GenerateReply], writer: BlockWriter, is_streamed: bool
    ) -> GenerateReply:
        """Gives the writer each reply, sends its events if asked to, and returns the last reply."""
        async with aclosing(replies):
            async for reply in replies:
                events = writer.events(reply)
                if is_streamed:
                    await self.send(b"".join(map(named_event, events)))
        return reply

    @asynccontextmanager
    async def reporting(self, as_event: Callable[[ShoalError], bytes]) -> AsyncIterator[None]:
        """Sends an error as an event once the stream has begun, or it would pass for an end."""
        try:
            yield
        except ShoalError as error:
            if not self.response.prepared:
                raise
            with suppress(ConnectionError):
                await self.response.write(as_event(error))


async def read_body(http: web.Request) -> bytes:
    """Returns a request's body, refusing one that is too large or wrongly encoded."""
    too_large = TooLargeError(f"body: over the limit of {BODY_BYTES // 2**20} MiB")
    if (http.content_length or 0) > BODY_BYTES:
        raise too_large
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise too_large from error
    except web.RequestPayloadError as error:
        message = "body: it does not decode as its headers say that it should"
        raise InvalidRequestError(message) from error


async def _add_request_id(http: web.Request, response: web.StreamResponse) -> None:
    if _REQUEST_ID_KEY in http:
        response.headers[REQUEST_ID] = http[_REQUEST_ID_KEY]


def _headers(http: web.Request) -> Mapping[str, str]:
    """Returns the headers, with a key in Anthropic's `x-api-key` as if it were in the usual one."""
    if "x-api-key" not in http.headers or "authorization" in http.headers:
        return http.headers
    headers = http.headers.copy()
    headers["authorization"] = f"Bearer {http.headers['x-api-key']}"
    return headers


def json_response(reply: Json) -> web.Response:
    return web.Response(body=to_json(reply, inf_nan_mode="null"), content_type="application/json")


def event(data: Json) -> bytes:
    """Encodes a server-sent event in ASCII, since some clients end lines at other characters."""
    return b"data: %s\n\n" % to_json(data, ensure_ascii=True, inf_nan_mode="null")


def named_event(data: Json) -> bytes:
    """Encodes an event that is named for its type, as the Responses and Messages APIs have it."""
    return b"event: %s\n%s" % (data["type"].encode(), event(data))
