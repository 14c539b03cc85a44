"""Serves the HTTP routes for clients: OpenAI's, and vLLM's `/tokenize` and `/detokenize`."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from aiohttp import web
from pydantic_core import to_json

from shoal.proto.inference_pb2 import GenerateReply
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admission.request_scope import (
    REQUEST_ID,
    ApiCall,
    RequestScope,
    request_id_in,
)
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.http_errors import error_body, status_of
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.openai_api.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from shoal.services.gateway.openai_api.replies import (
    ChatWriter,
    CompletionWriter,
    Json,
    ReplyWriter,
)
from shoal.services.gateway.tokenizing import TokenizerApi
from shoal.services.infra.errors import InvalidRequestError, ShoalError, TooLargeError

B = TypeVar("B", bound=Body)

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_REQUEST_ID_KEY = web.RequestKey("id", str)


class OpenAiApi:
    """Serves the clients' routes: it turns bodies into requests, and replies into JSON."""

    def __init__(
        self,
        served: ServedModel,
        tokenizer: Tokenizer,
        scope: RequestScope,
        frontend: Frontend,
        tokenizer_api: TokenizerApi,
        offload: Offload,
    ) -> None:
        self._served = served
        self._tokenizer = tokenizer
        self._scope = scope
        self._frontend = frontend
        self._tokenizer_api = tokenizer_api
        self._offload = offload
        self._started = int(time.time())

    def add_to(self, app: web.Application) -> None:
        app.on_response_prepare.append(_add_request_id)
        app.router.add_post("/v1/completions", partial(self._generate, body_type=CompletionBody))
        app.router.add_post("/v1/chat/completions", partial(self._generate, body_type=ChatBody))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        for prefix in ("", "/v1"):  # an Ingress exposes only the second
            app.router.add_post(f"{prefix}/tokenize", self._tokenize)
            app.router.add_post(f"{prefix}/detokenize", self._detokenize)

    async def _models(self, http: web.Request) -> web.Response:
        self._scope.authenticator.access.tenant(http.headers.get("Authorization"))
        served, name = self._served, http.match_info.get("name", "")
        served.require_model(name)
        model = {"id": served.model, "object": "model", "created": self._started}
        model |= {"owned_by": "shoal", "max_model_len": served.context}
        return _json_response(model if name else {"object": "list", "data": [model]})

    async def _tokenize(self, http: web.Request) -> web.Response:
        async with self._call(http, TokenizeBody) as (body, call):
            tenant = call.tenant.name
            request = await self._offload.run(tenant, body.request, http.content.total_bytes)
            reply = await self._tokenizer_api.tokenize(request, tenant)
        tokens = list(reply.token_ids)
        return _json_response(
            {"tokens": tokens, "count": len(tokens), "max_model_len": reply.context}
        )

    async def _detokenize(self, http: web.Request) -> web.Response:
        async with self._call(http, DetokenizeBody) as (body, call):
            tenant = call.tenant.name
            request = await self._offload.run(tenant, body.request, http.content.total_bytes)
            return _json_response(
                {"prompt": (await self._tokenizer_api.detokenize(request, tenant)).text}
            )

    async def _generate(
        self, http: web.Request, body_type: type[GenerationBody]
    ) -> web.StreamResponse:
        events = web.StreamResponse(headers=_STREAM_HEADERS)
        try:
            async with self._call(http, body_type) as (body, call):
                offload = partial(self._offload.run, call.tenant.name)
                request = await offload(body.request, http.content.total_bytes)
                writer = self._writer(body, call)
                if not body.stream:
                    answers = await self._frontend.generate(request, call, body.default_max_tokens)
                    size = sum(answer.ByteSize() for answer in answers) // 8
                    return await offload(lambda: _json_response(writer.whole(answers)), size)
                with suppress(ConnectionError):  # the client left
                    stream = self._frontend.stream(request, call, body.default_max_tokens)
                    await self._send_events(http, events, stream, call, writer)
                    if body.stream_options and body.stream_options.include_usage:
                        await events.write(_event(writer.usage_chunk()))
                    await events.write(b"data: [DONE]\n\n")
        except ShoalError as error:
            if not events.prepared:
                raise
            with suppress(ConnectionError):  # clients take a bare end for success
                await events.write(_event(error_body(status_of(error), str(error))))
        return events

    def _writer(self, body: GenerationBody, call: ApiCall) -> ReplyWriter:
        model, tokenizer = self._served.model, self._tokenizer
        if isinstance(body, CompletionBody):
            return CompletionWriter(model, body, call, tokenizer)
        assert isinstance(body, ChatBody)
        return ChatWriter(model, body, call, tokenizer)

    async def _send_events(
        self,
        http: web.Request,
        events: web.StreamResponse,
        stream: AsyncGenerator[GenerateReply],
        call: ApiCall,
        writer: ReplyWriter,
    ) -> None:
        async with aclosing(stream):
            async for reply in stream:
                if not events.prepared:  # until the first token, a failure can set the status
                    await events.prepare(http)
                if reply.prompt_logprobs:
                    chunk = await self._offload.run(call.tenant.name, partial(writer.chunk, reply))
                else:
                    chunk = writer.chunk(reply)
                await events.write(_event(chunk))

    @asynccontextmanager
    async def _call(
        self, http: web.Request, body_type: type[B]
    ) -> AsyncIterator[tuple[B, ApiCall]]:
        """Admits the call and parses its body. Errors within it name fields as the body does."""
        http[_REQUEST_ID_KEY] = request_id = request_id_in(http.headers)
        with (
            self._scope.sweeper.tracking(lambda: http.content.total_bytes),
            self._scope.receive(http.path, http.headers, request_id, http.remote or "") as call,
        ):
            async with asyncio.timeout(self._served.patience_s):
                raw = await read_body(http)
                body = await self._offload.run(
                    call.tenant.name, partial(body_type.parse, raw), len(raw)
                )
                with body.renaming_errors():
                    yield body, call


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


def _json_response(reply: Json) -> web.Response:
    return web.Response(body=to_json(reply, inf_nan_mode="null"), content_type="application/json")


def _event(chunk: Json) -> bytes:
    """Encodes a server-sent event in ASCII, since some clients end lines at other characters."""
    return b"data: %s\n\n" % to_json(chunk, ensure_ascii=True, inf_nan_mode="null")
