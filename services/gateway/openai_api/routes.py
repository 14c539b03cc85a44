"""Serves OpenAI's completions and models, and vLLM's `/tokenize` and `/detokenize`."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial

from aiohttp import web

from shoal.proto.inference_pb2 import GenerateReply
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.http_calls import EventStream, HttpCalls, event, json_response
from shoal.services.gateway.http_errors import error_body, status_of
from shoal.services.gateway.openai_api.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from shoal.services.gateway.openai_api.replies import ChatWriter, CompletionWriter, ReplyWriter
from shoal.services.gateway.tokenizing import TokenizerApi


class OpenAiApi:
    """Turns bodies into requests, and replies into JSON."""

    def __init__(
        self,
        served: ServedModel,
        tokenizer: Tokenizer,
        calls: HttpCalls,
        frontend: Frontend,
        tokenizer_api: TokenizerApi,
    ) -> None:
        self._served = served
        self._tokenizer = tokenizer
        self._calls = calls
        self._frontend = frontend
        self._tokenizer_api = tokenizer_api
        self._started = int(time.time())

    def add_to(self, app: web.Application) -> None:
        app.router.add_post("/v1/completions", partial(self._generate, body_type=CompletionBody))
        app.router.add_post("/v1/chat/completions", partial(self._generate, body_type=ChatBody))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        for prefix in ("", "/v1"):  # an Ingress exposes only the second
            app.router.add_post(f"{prefix}/tokenize", self._tokenize)
            app.router.add_post(f"{prefix}/detokenize", self._detokenize)

    async def _models(self, http: web.Request) -> web.Response:
        self._calls.authenticate(http)
        served, name = self._served, http.match_info.get("name", "")
        served.require_model(name)
        shared = {"object": "model", "created": self._started, "owned_by": "shoal"}
        models = {
            one: {"id": one, **shared, "max_model_len": served.context} for one in served.names
        }
        return json_response(
            models[name] if name else {"object": "list", "data": [*models.values()]}
        )

    async def _tokenize(self, http: web.Request) -> web.Response:
        async with self._calls.with_body(http, TokenizeBody) as (body, call):
            request = await self._calls.offload(call, body.request, http.content.total_bytes)
            reply = await self._tokenizer_api.tokenize(request, call.tenant.name)
        tokens = list(reply.token_ids)
        return json_response(
            {"tokens": tokens, "count": len(tokens), "max_model_len": reply.context}
        )

    async def _detokenize(self, http: web.Request) -> web.Response:
        async with self._calls.with_body(http, DetokenizeBody) as (body, call):
            request = await self._calls.offload(call, body.request, http.content.total_bytes)
            reply = await self._tokenizer_api.detokenize(request, call.tenant.name)
        return json_response({"prompt": reply.text})

    async def _generate(
        self, http: web.Request, body_type: type[GenerationBody]
    ) -> web.StreamResponse:
        events = EventStream(http)
        async with (
            events.reporting(lambda error: event(error_body(http.path, status_of(error), error))),
            self._calls.with_body(http, body_type) as (body, call),
        ):
            offload = partial(self._calls.offload, call)
            request = await offload(body.request, http.content.total_bytes)
            writer = self._writer(body, call)
            if not body.stream:
                answers = await self._frontend.generate(request, call, body.default_max_tokens)
                size = sum(answer.ByteSize() for answer in answers) // 8
                return await offload(lambda: json_response(writer.whole(answers)), size)
            with suppress(ConnectionError):  # the client left
                stream = self._frontend.stream(request, call, body.default_max_tokens)
                await self._send_chunks(events, stream, call, writer)
                if body.stream_options and body.stream_options.include_usage:
                    await events.send(event(writer.usage_chunk()))
                await events.send(b"data: [DONE]\n\n")
        return events.response

    def _writer(self, body: GenerationBody, call: ApiCall) -> ReplyWriter:
        model, tokenizer = self._served.reply_name(body.model), self._tokenizer
        if isinstance(body, CompletionBody):
            return CompletionWriter(model, body, call, tokenizer)
        assert isinstance(body, ChatBody)
        return ChatWriter(model, body, call, tokenizer)

    async def _send_chunks(
        self,
        events: EventStream,
        stream: AsyncGenerator[GenerateReply],
        call: ApiCall,
        writer: ReplyWriter,
    ) -> None:
        async with aclosing(stream):
            async for reply in stream:
                if reply.prompt_logprobs:
                    chunk = await self._calls.offload(call, partial(writer.chunk, reply))
                else:
                    chunk = writer.chunk(reply)
                await events.send(event(chunk))
