"""Makes the gateway's calls to the scheduler, wherever that is running now."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.infra import rpc
from shoal.services.infra.errors import LostError
from shoal.services.infra.network import Channels, Locate
from shoal.services.scheduler.core.attempts import OPEN_ENDED_TOKENS, Attempts
from shoal.services.scheduler.server.wire import write_placement_request

_STATUS_TIMEOUT_S = 5
_RETRY_S = 0.2
_CLOSE_TIMEOUT_S = 0.25
_REPORT_EVERY_TOKENS = 64


class Reservation:
    """A placed attempt, which the scheduler counts as load until this is closed.

    If the scheduler has gone since the placement, nothing here fails or waits long.
    """

    def __init__(self, stream: Any, placement: pb.Placement, quota_tokens: int | None) -> None:
        """`quota_tokens` is what is reserved for an answer that has to ask before it uses more."""
        self.placement = placement
        self.refusal = ""  # why it may have no more of its tenant's quota
        self._quota_tokens = quota_tokens
        self._stream = stream
        self._tokens = 0
        self._reported_tokens = 0

    @property
    def is_spent(self) -> bool:
        """Whether the answer has used all that it is allowed."""
        return bool(self.refusal) and self._tokens >= (self._quota_tokens or 0)

    def count_token(self) -> bool:
        """Counts a token, and says whether to `report_progress`, as is due after the first."""
        self._tokens += 1
        return self._tokens % _REPORT_EVERY_TOKENS == 1

    async def close(self) -> None:
        """Waits briefly for the scheduler, so the client's next request finds this one gone."""
        if self._stream.done():
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self.report_progress()
                await rpc.stop_sending(self._stream)
                await self._stream.code()
        self._stream.cancel()

    async def report_progress(self) -> None:
        """Tells the scheduler how many tokens have come since the last report."""
        count, self._reported_tokens = self._tokens - self._reported_tokens, self._tokens
        if count:
            await rpc.send(self._stream, pb.PlacementRequest(answered_tokens=count))

    async def extend_if_due(self) -> None:
        """Asks for more of the quota, shortly before what is reserved runs out."""
        reserved = self._quota_tokens
        if reserved is None or self.refusal or reserved - self._tokens > _REPORT_EVERY_TOKENS:
            return
        with suppress(LostError, TimeoutError), rpc.calling("the scheduler"):
            async with asyncio.timeout(_STATUS_TIMEOUT_S):
                asking = pb.PlacementRequest(max_tokens=OPEN_ENDED_TOKENS)
                if not self._stream.done():
                    self.refusal = (await rpc.exchange(self._stream, asking)).note
        if not self.refusal:
            self._quota_tokens = reserved + OPEN_ENDED_TOKENS


class SchedulerClient:
    """A client that finds the scheduler again whenever a call to it is lost."""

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
            request = pb.TrafficRequest(seconds=span_s)
            report: pb.TrafficReport = await stub.Traffic(request, timeout=_STATUS_TIMEOUT_S)
        return report

    async def store_response(self, stored: pb.StoredResponse) -> None:
        async with self._stub() as stub:
            await stub.StoreResponse(stored, timeout=_STATUS_TIMEOUT_S)

    async def load_response(self, key: pb.ResponseKey, and_delete: bool) -> pb.StoredResponse:
        """Returns a stored response, which is empty if there is none."""
        async with self._stub() as stub:
            method = stub.DeleteResponse if and_delete else stub.LoadResponse
            stored: pb.StoredResponse = await method(key, timeout=_STATUS_TIMEOUT_S)
        return stored

    @asynccontextmanager
    async def reserve(self, attempts: Attempts, call: ApiCall) -> AsyncIterator[Reservation]:
        """Has the request's next attempt placed, waiting out a restart of the scheduler."""
        give_up_s = None
        async with AsyncExitStack() as stack:
            while True:
                try:
                    reservation = await self._place(attempts, call, stack)
                    break
                except LostError:
                    await stack.aclose()
                    give_up_s = give_up_s or time.monotonic() + self._recovery_s
                    if time.monotonic() > give_up_s:
                        raise
                    await asyncio.sleep(_RETRY_S)
            stack.push_async_callback(reservation.close)
            yield reservation

    async def _place(self, attempts: Attempts, call: ApiCall, stack: AsyncExitStack) -> Reservation:
        async with self._stub(stack) as stub:
            request = attempts.placement_request(call.left_s)
            stream = stub.Place(timeout=request.timeout_s)
            stack.callback(stream.cancel)
            message = write_placement_request(request, call.tenant.tier.name, call.trace)
            is_metered = attempts.is_open_ended and call.tenant.tier.output_tokens_per_minute
            quota_tokens = request.max_tokens if is_metered else None
            return Reservation(stream, await rpc.exchange(stream, message), quota_tokens)

    @asynccontextmanager
    async def _stub(self, outer: AsyncExitStack | None = None) -> AsyncIterator[Any]:
        """Yields a stub. If `outer` is given, its channel stays open until that is closed."""
        peer = self._peer or await self._find()
        try:
            async with AsyncExitStack() as stack:
                channel = await (outer or stack).enter_async_context(self._channels.to(peer))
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
