"""The gateway's calls to the scheduler, wherever that is running now."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.errors import LostError
from shoal.services.infra.network import Channels, Locate

_STATUS_TIMEOUT_S = 5
_RETRY_S = 0.2
_FAREWELL_S = 0.25
_TELL_EVERY_TOKENS = 64


class Booking:
    """A placed attempt. If the scheduler has gone since, nothing here fails or waits long."""

    def __init__(self, call: Any, placement: pb.Placement) -> None:
        self.placement = placement
        self._call = call
        self._heard = 0
        self._told = 0

    def count_token(self) -> bool:
        """Returns whether it is time to `tell`, as it is at the first."""
        self._heard += 1
        return self._heard % _TELL_EVERY_TOKENS == 1

    async def close(self) -> None:
        """Waits a moment, so that the client's next request finds this one counted and gone."""
        if self._call.done():
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_S):
                await self.tell()
                await rpc.stop_sending(self._call)
                await self._call.code()
        self._call.cancel()

    async def tell(self) -> None:
        count, self._told = self._heard - self._told, self._heard
        if count:
            await rpc.send(self._call, pb.Demand(answered_tokens=count))


class SchedulerClient:
    def __init__(self, locate: Locate, channels: Channels, recovery_s: float) -> None:
        self._locate = locate
        self._channels = channels
        self._recovery_s = recovery_s
        self._peer: pb.Peer | None = None

    async def health(self) -> None:
        async with self._stub() as stub:
            await stub.Health(pb.Empty(), timeout=_STATUS_TIMEOUT_S)

    async def status(self) -> pb.ClusterStatus:
        async with self._stub() as stub:
            status: pb.ClusterStatus = await stub.Status(pb.Empty(), timeout=_STATUS_TIMEOUT_S)
        return status

    async def traffic(self, span_s: float) -> pb.TrafficReport:
        async with self._stub() as stub:
            span = pb.Span(seconds=span_s)
            report: pb.TrafficReport = await stub.Traffic(span, timeout=_STATUS_TIMEOUT_S)
        return report

    @asynccontextmanager
    async def book(
        self, demand: Callable[[float], pb.Demand], deadline_s: float
    ) -> AsyncIterator[Booking]:
        """`demand` is given the time that is left. Waits out a restart of the scheduler."""
        give_up_s = None
        async with AsyncExitStack() as kept:
            while True:
                try:
                    booking = await self._place(demand, deadline_s, kept)
                    break
                except LostError:
                    await kept.aclose()
                    give_up_s = give_up_s or time.monotonic() + self._recovery_s
                    if time.monotonic() > give_up_s:
                        raise
                    await asyncio.sleep(_RETRY_S)
            kept.push_async_callback(booking.close)
            yield booking

    async def _place(
        self, demand: Callable[[float], pb.Demand], deadline_s: float, kept: AsyncExitStack
    ) -> Booking:
        async with self._stub(kept) as stub:
            timeout_s = deadline_s - time.monotonic()
            call = stub.Place(timeout=timeout_s)
            kept.callback(call.cancel)
            return Booking(call, await rpc.exchange(call, demand(timeout_s)))

    @asynccontextmanager
    async def _stub(self, kept: AsyncExitStack | None = None) -> AsyncIterator[Any]:
        """The channel stays open until `kept` is closed, if that is given."""
        peer = self._peer or await self._find()
        try:
            async with AsyncExitStack() as own:
                channel = await (kept or own).enter_async_context(self._channels.to(peer))
                with rpc.calling("the scheduler"):
                    yield stubs.SchedulerStub(channel)
        except LostError:
            if self._peer is peer:
                self._peer = None
            raise

    async def _find(self) -> pb.Peer:
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT_S):
                address = await self._locate()
        except TimeoutError as error:
            raise LostError("the scheduler is not running") from error
        self._peer = self._peer or pb.Peer(name=uuid.uuid4().hex, address=address)
        return self._peer
