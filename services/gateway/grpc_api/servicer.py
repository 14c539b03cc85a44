"""Serves the public gRPC API, with standard health checking and reflection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shoal.proto.inference_pb2 import (
    DESCRIPTOR,
    DetokenizeReply,
    DetokenizeRequest,
    GenerateReply,
    GenerateRequest,
    TokenizeReply,
    TokenizeRequest,
)
from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.admission.request_scope import ApiCall, RequestScope, request_id_in
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.grpc_api.parsing import RequestParser
from shoal.services.gateway.tokenizing import TokenizerApi
from shoal.services.infra import rpc
from shoal.services.infra.errors import DeadlineError

M = TypeVar("M", bound=Message)

_SERVICE = DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_INTERVAL_S = 2


class GrpcApi:
    """The `Inference` service. Its methods take bytes, and parse them once the sender is known."""

    def __init__(
        self,
        served: ServedModel,
        scope: RequestScope,
        frontend: Frontend,
        tokenizer_api: TokenizerApi,
        parser: RequestParser,
    ) -> None:
        self._served = served
        self._parser = parser
        self._scope = scope
        self._tokenizer_api = tokenizer_api
        self._frontend = frontend
        self._health = health.aio.HealthServicer()

    def add_to(self, server: grpc.aio.Server) -> None:
        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[bytes, Any]] = {
            "Generate": unary(self.Generate, None, _serialized),
            "GenerateStream": streaming(self.GenerateStream, None, _serialized),
            "Tokenize": unary(self.Tokenize, None, _serialized),
            "Detokenize": unary(self.Detokenize, None, _serialized),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)

    async def update_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        state = states.NOT_SERVING if await self._frontend.health_problem() else states.SERVING
        for name in ("", _SERVICE):
            await self._health.set(name, state)

    async def keep_health_current(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_INTERVAL_S)
            await self.update_health()

    async def Generate(self, data: bytes, context: rpc.Context) -> GenerateReply:
        async with self._call("Generate", GenerateRequest, data, context) as (request, call):
            answers = await self._frontend.generate(request, call)
        if len(answers) == 1 and not request.batch:
            return answers[0]
        return GenerateReply(answers=answers, usage=call.usage)

    async def GenerateStream(self, data: bytes, context: rpc.Context) -> None:
        async with self._call("GenerateStream", GenerateRequest, data, context) as (request, call):
            replies = self._frontend.stream(request, call)
            try:
                async with aclosing(replies), asyncio.timeout(self._served.patience_s):
                    async for reply in replies:
                        await context.write(reply)
            except TimeoutError as error:
                raise DeadlineError("the deadline passed while waiting for the client") from error

    async def Tokenize(self, data: bytes, context: rpc.Context) -> TokenizeReply:
        async with self._call("Tokenize", TokenizeRequest, data, context) as (request, call):
            return await self._tokenizer_api.tokenize(request, call.tenant.name)

    async def Detokenize(self, data: bytes, context: rpc.Context) -> DetokenizeReply:
        async with self._call("Detokenize", DetokenizeRequest, data, context) as (request, call):
            return await self._tokenizer_api.detokenize(request, call.tenant.name)

    @asynccontextmanager
    async def _call(
        self, method: str, kind: type[M], data: bytes, context: rpc.Context
    ) -> AsyncIterator[tuple[M, ApiCall]]:
        headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
        client = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        request_id, timeout_s = request_id_in(headers), context.time_remaining()
        async with rpc.reporting_errors(context):
            with (
                self._scope.sweeper.tracking(data.__len__),
                self._scope.receive(method, headers, request_id, client, timeout_s) as call,
            ):
                yield await self._parser.parse(kind, data, call.tenant.name), call


def _serialized(reply: Message) -> bytes:
    return reply.SerializeToString()
