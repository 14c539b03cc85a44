"""Connects a service's own processes over authenticated gRPC.

Every call carries the cluster secret. Both ends ping during a call, so one that waits on a frozen
or unreachable process fails within the heartbeat timeout.
"""

import asyncio
import hmac
import os
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, UnauthenticatedError

Locate = Callable[[], Awaitable[str]]
"""Finds the scheduler's address, which changes when it restarts."""

_SECRET_HEADER = "shoal-secret-bin"
_SECRET_VARIABLE = "SHOAL_CLUSTER_SECRET"
_SHORTEST_SECRET = 16
_IDLE_CHANNEL_S = 60
_LONGEST_HEARTBEAT_S = 1


def cluster_secret(shared: bool) -> bytes:
    """Returns the secret from the environment.

    Without one a new one is drawn, unless it must be `shared` with commands that start apart.
    """
    secret = os.environ.get(_SECRET_VARIABLE, "").strip()
    if not secret and not shared:
        secret = secrets.token_hex(32)
    if len(secret) < _SHORTEST_SECRET:
        raise ShoalError(f"{_SECRET_VARIABLE} must have at least {_SHORTEST_SECRET} characters")
    return os.fsencode(secret)


class Channel:
    """Wraps a gRPC channel so that every call carries the secret. Stubs take it as a channel."""

    def __init__(self, channel: grpc.aio.Channel, secret: bytes) -> None:
        self.close = channel.close
        self._channel = channel
        self._metadata = ((_SECRET_HEADER, secret),)

    def __getattr__(self, call_kind: str) -> Any:
        make = getattr(self._channel, call_kind)
        return lambda *args, **kwargs: partial(make(*args, **kwargs), metadata=self._metadata)


class _SecretInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get(_SECRET_HEADER, b"")
        if hmac.compare_digest(given, self._secret):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_reject)


async def _reject(requests: Any, context: Any) -> Any:
    async with rpc.reporting_errors(context):
        raise UnauthenticatedError("the cluster secret is missing or wrong")


@dataclass(frozen=True)
class Network:
    """Holds what a process needs to listen to the others, and to call them."""

    secret: bytes = field(repr=False)
    heartbeat_timeout_s: float
    otlp_endpoint: str | None = None  # where each process sends its traces

    @property
    def heartbeat_s(self) -> float:
        """Returns the time between heartbeats.

        They also carry the load that placement waits for, so a long timeout must not slow them.
        """
        return min(self.heartbeat_timeout_s / 10, _LONGEST_HEARTBEAT_S)

    def listen(self, host: str, port: int = 0) -> tuple[grpc.aio.Server, str]:
        """Returns an unstarted server that refuses calls without the secret, and its address."""
        options = (*self._pings(), ("grpc.http2.max_ping_strikes", 0))
        return rpc.new_server(
            host, port, options=options, interceptors=[_SecretInterceptor(self.secret)]
        )

    def connect(self, address: str) -> Channel:
        options = (
            *rpc.CHANNEL_OPTIONS,
            *self._pings(),
            ("grpc.use_local_subchannel_pool", 1),  # or it inherits an old channel's backoff
            ("grpc.min_reconnect_backoff_ms", self._ms(1)),  # in fact, the time to connect
            ("grpc.initial_reconnect_backoff_ms", self._ms(0.02)),
            ("grpc.max_reconnect_backoff_ms", self._ms(0.1)),
        )
        return Channel(grpc.aio.insecure_channel(address, options), self.secret)

    def _pings(self) -> tuple[tuple[str, int], ...]:
        return (
            ("grpc.keepalive_time_ms", self._ms(0.25)),
            ("grpc.keepalive_timeout_ms", self._ms(0.75)),
            ("grpc.http2.ping_timeout_ms", self._ms(0.75)),
            ("grpc.http2.max_pings_without_data", 0),
        )

    def _ms(self, share: float) -> int:
        """Returns a share of the heartbeat timeout, in milliseconds."""
        return max(int(1000 * share * self.heartbeat_timeout_s), 100)


class Channels:
    """Keeps a channel for each incarnation of a peer, and closes it a while after its last use."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._open: dict[str, Channel] = {}
        self._users: Counter[str] = Counter()
        self._idle_since_s: dict[str, float] = {}  # oldest first

    @asynccontextmanager
    async def to(self, peer: pb.Peer) -> AsyncIterator[Channel]:
        """Lends the channel to a peer, opening it if need be."""
        await self._close_one_idle()
        name = peer.name
        if name not in self._open:
            self._open[name] = self._network.connect(peer.address)
        self._idle_since_s.pop(name, None)
        self._users[name] += 1
        try:
            yield self._open[name]
        finally:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self._idle_since_s[name] = time.monotonic()

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._open.values()))

    async def _close_one_idle(self) -> None:
        name = next(iter(self._idle_since_s), None)
        if name is not None and time.monotonic() - self._idle_since_s[name] > _IDLE_CHANNEL_S:
            del self._idle_since_s[name]
            await self._open.pop(name).close()
