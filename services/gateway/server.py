"""Builds a gateway from its parts, and serves its HTTP and gRPC APIs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

from shoal.services.config.authentication import Authenticator
from shoal.services.config.exposure import server_tls
from shoal.services.config.plan import GatewayConfig
from shoal.services.config.settings import Settings
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admin.api import AdminApi, Scaling
from shoal.services.gateway.admin.metrics import Metrics
from shoal.services.gateway.admin.private_metrics import PrivateMetrics
from shoal.services.gateway.admin.request_timer import RequestStats
from shoal.services.gateway.admission.request_scope import RequestScope
from shoal.services.gateway.admission.stream_limiter import StreamLimiter
from shoal.services.gateway.decode_streams import DecodeStreams
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.grpc_api.parsing import RequestParser
from shoal.services.gateway.grpc_api.servicer import GrpcApi
from shoal.services.gateway.http_app import HttpApi
from shoal.services.gateway.http_calls import HttpCalls
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.processor import InputProcessor
from shoal.services.gateway.messages_api.routes import MessagesApi
from shoal.services.gateway.openai_api.routes import OpenAiApi
from shoal.services.gateway.relay import Relay
from shoal.services.gateway.responses_api.routes import ResponsesApi
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.gateway.tokenizing import TokenizerApi
from shoal.services.infra import rpc
from shoal.services.infra.http_server import LAST_WORDS_S, allow_many_connections, serve_http
from shoal.services.infra.network import Channels, Locate
from shoal.services.infra.tls import ServerTls
from shoal.services.infra.tracing import open_tracer

# More requests are open than the scheduler admits: some are being read, or have slow clients.
_OPEN_FOR_EACH_ADMITTED = 2


@dataclass(frozen=True)
class Listeners:
    """Where a gateway listens. A port of 0 picks a free one."""

    host: str
    grpc_port: int = 0
    http_port: int = 0
    tls: ServerTls | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Listeners":
        return cls(settings.host, settings.grpc_port, settings.http_port, server_tls(settings))


@dataclass(frozen=True)
class Gateway:
    """A running gateway's addresses and controls."""

    grpc: str
    http: str
    status: Callable[[], Awaitable[dict[str, Any]]]
    drain: Callable[[], Awaitable[None]]  # refuses new requests, and waits for the rest


@asynccontextmanager
async def serve_gateway(
    config: GatewayConfig,
    tokenizer: Tokenizer,
    locate: Locate,
    scaling: Scaling,
    authenticator: Authenticator,
    listeners: Listeners,
) -> AsyncIterator[Gateway]:
    """Serves until the context is left. `locate` finds the scheduler's current address."""
    served, host, tls = config.offer, listeners.host, listeners.tls
    if served.chat_template:
        tokenizer = tokenizer.with_chat_template(served.chat_template)
    allow_many_connections()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        tracer = await enter(open_tracer("gateway", config.network.otlp_endpoint))
        channels = Channels(config.network)
        stack.push_async_callback(channels.close)
        scheduler = SchedulerClient(locate, channels, config.recovery_s)
        streams = DecodeStreams(config.network)
        stack.push_async_callback(streams.close)
        stats = RequestStats(Metrics(served.model, served.recipes), PrivateMetrics(served.model))
        per_worker = _OPEN_FOR_EACH_ADMITTED * served.max_requests
        limiter = StreamLimiter(lambda: per_worker * max(scaling.counts["decode"], 1))
        scope = RequestScope(authenticator, limiter, stats, tracer, served.timeout_s)
        offload = Offload()
        inputs = stack.enter_context(closing(InputProcessor(served, tokenizer, offload)))
        relay = Relay(scheduler, streams)
        frontend = Frontend(tokenizer, inputs, relay, scheduler, limiter, offload)
        tokenizer_api = TokenizerApi(served, tokenizer, inputs, offload)
        admin = AdminApi(served, scheduler, stats, scaling)

        http_api = HttpApi(served, authenticator, frontend, admin)
        application = http_api.application(bool(tls and tls.is_mutual))
        calls = HttpCalls(served, scope, offload)
        calls.add_to(application)
        OpenAiApi(served, tokenizer, calls, frontend, tokenizer_api).add_to(application)
        ResponsesApi(served, calls, frontend, scheduler).add_to(application)
        MessagesApi(served, calls, frontend, tokenizer_api).add_to(application)
        url = await enter(
            serve_http(application, host, listeners.http_port, tls.for_http if tls else None)
        )

        server, grpc_address = rpc.new_server(
            host, listeners.grpc_port, BODY_BYTES, credentials=tls.for_grpc() if tls else None
        )
        parser = stack.enter_context(closing(RequestParser()))
        grpc_api = GrpcApi(served, scope, frontend, tokenizer_api, parser)
        grpc_api.add_to(server)
        await grpc_api.update_health()
        loops = [grpc_api.keep_health_current(), *([tls.keep_current()] if tls else [])]
        await enter(rpc.running(server, *loops))
        stack.push_async_callback(server.stop, LAST_WORDS_S)
        stack.callback(frontend.stop)

        async def drain() -> None:
            limiter.close()
            await grpc_api.update_health()
            await limiter.wait_until_idle(config.drain_timeout_s)

        yield Gateway(grpc_address, url, admin.status, drain)
