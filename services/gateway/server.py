"""The gateway's two listeners."""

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
from shoal.services.gateway.admin.request_timer import Watcher
from shoal.services.gateway.admission.request_scope import RequestScope
from shoal.services.gateway.admission.stream_limiter import StreamLimiter
from shoal.services.gateway.decode_streams import DecodeStreams
from shoal.services.gateway.frontend import Frontend
from shoal.services.gateway.grpc_api.parsing import RequestParser
from shoal.services.gateway.grpc_api.servicer import GrpcApi
from shoal.services.gateway.http_app import HttpApi
from shoal.services.gateway.inputs.limits import BODY_BYTES
from shoal.services.gateway.inputs.media_reader import MediaReader
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.openai_api.routes import OpenAiApi
from shoal.services.gateway.planner import RequestPlanner
from shoal.services.gateway.relay import Relay
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.gateway.tokenizing import TokenizerApi
from shoal.services.infra import rpc
from shoal.services.infra.http_server import LAST_WORDS_S, allow_many_connections, serve_http
from shoal.services.infra.network import Channels, Locate
from shoal.services.infra.tls import ServerTls
from shoal.services.infra.tracing import open_tracer

_OPEN_FOR_EACH_ADMITTED = 2  # requests that are being read or tokenised, or whose client is slow


@dataclass(frozen=True)
class Listeners:
    host: str
    grpc_port: int = 0
    http_port: int = 0
    tls: ServerTls | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Listeners":
        return cls(settings.host, settings.grpc_port, settings.http_port, server_tls(settings))


@dataclass(frozen=True)
class Gateway:
    grpc: str
    http: str
    status: Callable[[], Awaitable[dict[str, Any]]]
    drain: Callable[[], Awaitable[None]]  # refuses new requests, and waits for the rest


@asynccontextmanager
async def serve_gateway(
    brief: GatewayConfig,
    tokenizer: Tokenizer,
    locate: Locate,
    scaling: Scaling,
    door: Authenticator,
    listeners: Listeners,
) -> AsyncIterator[Gateway]:
    offer, host, tls = brief.offer, listeners.host, listeners.tls
    allow_many_connections()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        tracer = await enter(open_tracer("gateway", brief.network.otlp_endpoint))
        channels = Channels(brief.network)
        stack.push_async_callback(channels.close)
        scheduler = SchedulerClient(locate, channels, brief.recovery_s)
        lines = DecodeStreams(brief.network)
        stack.push_async_callback(lines.close)
        watcher = Watcher(Metrics(offer.model, offer.recipes))
        most = _OPEN_FOR_EACH_ADMITTED * offer.max_requests
        seats = StreamLimiter(lambda: most * max(scaling.counts["decode"], 1))
        offload = stack.enter_context(closing(Offload(offer, RequestPlanner(offer, tokenizer))))
        media = stack.enter_context(closing(MediaReader(offer, offload)))
        relay = Relay(scheduler, lines)
        frontend = Frontend(offer, tokenizer, scheduler, relay, seats, media, offload)
        overseer = AdminApi(offer, scheduler, watcher, scaling)
        behind_both = (
            RequestScope(door, seats, watcher, tracer),
            frontend,
            TokenizerApi(offer, tokenizer, media, offload),
        )

        application = HttpApi(door, frontend, overseer).application(bool(tls and tls.is_mutual))
        OpenAiApi(*behind_both).add_to(application)
        url = await enter(
            serve_http(application, host, listeners.http_port, tls.for_http if tls else None)
        )

        server, grpc_address = rpc.new_server(
            host, listeners.grpc_port, BODY_BYTES, credentials=tls.for_grpc() if tls else None
        )
        api = GrpcApi(*behind_both, stack.enter_context(closing(RequestParser())))
        api.add_to(server)
        await api.update_health()
        loops = [api.keep_health_current(), *([tls.keep_current()] if tls else [])]
        await enter(rpc.running(server, *loops))
        stack.push_async_callback(server.stop, LAST_WORDS_S)
        stack.callback(frontend.stop)

        async def drain() -> None:
            seats.close()
            await api.update_health()
            await seats.wait_until_idle(brief.drain_timeout_s)

        yield Gateway(grpc_address, url, overseer.status, drain)
