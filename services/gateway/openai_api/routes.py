"""The HTTP routes for clients: OpenAI's, and vLLM's two for tokens."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from aiohttp import web
from pydantic_core import to_json

from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.gateway.admission.request_scope import (
    REQUEST_ID,
    ApiCall,
    RequestScope,
    request_id_in,
)
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.http_errors import error_body, status_of
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.gateway.openai_api.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from shoal.services.gateway.openai_api.replies import ChatReplies, CompletionReplies, Json, Replies
from shoal.services.gateway.tokenizing import TokenizerApi
from shoal.services.infra.errors import InvalidRequestError, ShoalError, TooLargeError

B = TypeVar("B", bound=Body)

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_ID = web.RequestKey("id", str)


class OpenAiApi:
    def __init__(
        self, reception: RequestScope, frontend: Frontend, tokenizing: TokenizerApi
    ) -> None:
        self._reception = reception
        self._frontend = frontend
        self._tokenizing = tokenizing
        self._offer = frontend.offer
        self._offload = frontend.offload
        self._started = int(time.time())

    def add_to(self, app: web.Application) -> None:
        app.on_response_prepare.append(_name_the_request)
        app.router.add_post("/v1/completions", partial(self._generate, form=CompletionBody))
        app.router.add_post("/v1/chat/completions", partial(self._generate, form=ChatBody))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        for prefix in ("", "/v1"):  # an Ingress exposes only the second
            app.router.add_post(f"{prefix}/tokenize", self._tokenize)
            app.router.add_post(f"{prefix}/detokenize", self._detokenize)

    async def _models(self, http: web.Request) -> web.Response:
        self._reception.door.access.tenant(http.headers.get("Authorization"))
        offer, name = self._offer, http.match_info.get("name", "")
        offer.require_model(name)
        model = {"id": offer.model, "object": "model", "created": self._started}
        model |= {"owned_by": "shoal", "max_model_len": offer.context}
        return _whole(model if name else {"object": "list", "data": [model]})

    async def _tokenize(self, http: web.Request) -> web.Response:
        async with self._call(http, TokenizeBody) as (body, call):
            tenant = call.tenant.name
            request = await self._offload.call(tenant, body.request, http.content.total_bytes)
            reply = await self._tokenizing.tokenize(request, tenant)
        tokens = list(reply.token_ids)
        return _whole({"tokens": tokens, "count": len(tokens), "max_model_len": reply.context})

    async def _detokenize(self, http: web.Request) -> web.Response:
        async with self._call(http, DetokenizeBody) as (body, call):
            tenant = call.tenant.name
            request = await self._offload.call(tenant, body.request, http.content.total_bytes)
            return _whole({"prompt": (await self._tokenizing.detokenize(request, tenant)).text})

    async def _generate(self, http: web.Request, form: type[GenerationBody]) -> web.StreamResponse:
        events = web.StreamResponse(headers=_STREAM_HEADERS)
        try:
            async with self._call(http, form) as (body, call):
                offload = partial(self._offload.call, call.tenant.name)
                request = await offload(body.request, http.content.total_bytes)
                replies = self._replies(body, call)
                most = _COMPLETION_MAX_TOKENS if isinstance(body, CompletionBody) else None
                if not body.stream:
                    answers = await self._frontend.generate(request, call, None, most)
                    size = sum(answer.ByteSize() for answer in answers) // 8
                    return await offload(lambda: _whole(replies.whole(answers)), size)
                with suppress(ConnectionError):  # the client left
                    await self._stream(http, events, request, call, replies, most)
                    if body.stream_options and body.stream_options.include_usage:
                        await events.write(_event(replies.usage_chunk()))
                    await events.write(b"data: [DONE]\n\n")
        except ShoalError as error:
            if not events.prepared:
                raise
            with suppress(ConnectionError):  # clients take a bare end for success
                await events.write(_event(error_body(status_of(error), str(error))))
        return events

    def _replies(self, body: GenerationBody, call: ApiCall) -> Replies:
        model, tokenizer = self._offer.model, self._frontend.tokenizer
        if isinstance(body, CompletionBody):
            return CompletionReplies(model, body, call, tokenizer)
        assert isinstance(body, ChatBody)
        return ChatReplies(model, body, call, tokenizer)

    async def _stream(
        self,
        http: web.Request,
        events: web.StreamResponse,
        request: GenerateRequest,
        call: ApiCall,
        replies: Replies,
        most: int | None,
    ) -> None:
        async with aclosing(self._frontend.stream(request, call, None, most)) as stream:
            async for reply in stream:
                if not events.prepared:  # until the first token, a failure can set the status
                    await events.prepare(http)
                if reply.prompt_logprobs:
                    chunk = await self._offload.call(
                        call.tenant.name, partial(replies.chunk, reply)
                    )
                else:
                    chunk = replies.chunk(reply)
                await events.write(_event(chunk))

    @asynccontextmanager
    async def _call(self, http: web.Request, form: type[B]) -> AsyncIterator[tuple[B, ApiCall]]:
        http[_ID] = request_id = request_id_in(http.headers)
        with (
            self._reception.sweeper.after_failure(lambda: http.content.total_bytes),
            self._reception.receive(http.path, http.headers, request_id, http.remote or "") as call,
        ):
            async with asyncio.timeout(self._offer.patience_s):
                raw = await read_body(http)
                body = await self._offload.call(
                    call.tenant.name, partial(form.parse, raw), len(raw)
                )
                with body.naming_errors():
                    yield body, call


async def read_body(http: web.Request) -> bytes:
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


async def _name_the_request(http: web.Request, response: web.StreamResponse) -> None:
    if _ID in http:
        response.headers[REQUEST_ID] = http[_ID]


def _whole(reply: Json) -> web.Response:
    return web.Response(body=to_json(reply, inf_nan_mode="null"), content_type="application/json")


def _event(chunk: Json) -> bytes:
    """In ASCII, since some clients take other characters for the ends of lines."""
    return b"data: %s\n\n" % to_json(chunk, ensure_ascii=True, inf_nan_mode="null")
