"""Serves the scheduler over gRPC, giving its core a clock, the heartbeats and the index."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.capacity.usage import traffic_of
from shoal.services.infra import rpc
from shoal.services.infra.errors import OverloadedError, ShoalError, UnavailableError
from shoal.services.infra.network import Channels, Network
from shoal.services.infra.tracing import Tracer, open_tracer
from shoal.services.scheduler.core.messages import SchedulerPolicy
from shoal.services.scheduler.core.placement import Wait
from shoal.services.scheduler.core.responses import ResponseStore
from shoal.services.scheduler.core.scheduler import NO_DECODE_WORKER, Scheduler
from shoal.services.scheduler.index.guarded import GuardedIndex
from shoal.services.scheduler.index.interface import PrefixIndex
from shoal.services.scheduler.server import wire
from shoal.services.scheduler.server.monitor import Monitor

_STATUS_TIMEOUT_S = 2
_HEALTH_PROBES = 8  # decode workers, of which one must answer
_CAUSES = {"prefill": Wait.FOR_PREFILL, "decode": Wait.FOR_DECODE, "memory": Wait.FOR_MEMORY}
logger = logging.getLogger(__name__)


class SchedulerServicer(stubs.SchedulerServicer):
    """Translates calls from gateways and workers into calls on the core."""

    def __init__(
        self, core: Scheduler, index: GuardedIndex, channels: Channels, tracer: Tracer
    ) -> None:
        self._tracer = tracer
        self._core = core
        self._index = index
        self._channels = channels
        self._monitor = Monitor(core)
        self._responses = ResponseStore()
        self._members: dict[str, pb.Member] = {}
        self._links: dict[str, dict[str, pb.LinkStatus]] = {}  # by decode worker, then prefill
        self._logged_notes: set[str] = set()
        self._undecided: dict[str, asyncio.Future[pb.Placement | ShoalError]] = {}

    async def Join(self, beats: AsyncIterator[pb.Heartbeat], context: rpc.Context) -> None:
        beat = await anext(beats, None)
        if beat is None:
            return
        member, name = beat.member, beat.member.peer.name
        self._remove(name)  # it may have given up on an earlier call before we did
        async with rpc.reporting_errors(context):
            self._core.join(wire.read_member(member), time.monotonic())
        self._members[name] = member
        generation = None
        try:
            while beat is not None and self._members.get(name) is member:
                self._on_heartbeat(name, beat)
                resend, generation = generation != self._index.generation, self._index.generation
                if resend:
                    self._index.forget(name)
                others = self._members.values() if member.role == "decode" else ()
                prefills = [other.peer for other in others if other.role == "prefill"]
                await context.write(pb.Roster(prefills=prefills, resend=resend))
                beat = await anext(beats, None)
        finally:
            if self._members.get(name) is member:
                self._remove(name)
                self._decide()

    async def Place(
        self, messages: AsyncIterator[pb.PlacementRequest], context: rpc.Context
    ) -> None:
        first = await anext(messages, None)
        if first is None:
            return
        async with rpc.reporting_errors(context), AsyncExitStack() as stack:
            with self._tracer.span("schedule", first.trace) as span:
                placement = await self._place(first, stack)
                span.note(recipe=placement.recipe, decode=placement.decode.address)
                span.note(prefill=placement.prefill.address)
            await context.write(placement)
            name = placement.decode_share.request
            async for progress in messages:
                self._core.answered(name, progress.answered_tokens, time.monotonic())
                self._decide()
                if progress.max_tokens:
                    await context.write(self._extend(name, progress.max_tokens))

    async def Health(self, request: pb.Empty, context: rpc.Context) -> pb.Empty:
        decodes = [self._members[worker.name] for worker in self._core.fleet.ready("decode")]
        probes = [asyncio.create_task(self._status_of(d)) for d in decodes[:_HEALTH_PROBES]]
        try:
            for status in asyncio.as_completed(probes):
                if (await status).responding:
                    return pb.Empty()
        finally:
            for task in probes:
                task.cancel()
        async with rpc.reporting_errors(context):
            raise UnavailableError("no decode worker responds" if decodes else NO_DECODE_WORKER)

    async def Status(self, request: pb.Empty, context: rpc.Context) -> pb.ClusterStatus:
        members = sorted(self._members.values(), key=lambda member: member.role != "prefill")
        status = pb.ClusterStatus(
            links=[
                link
                for links in self._links.values()
                for prefill, link in sorted(links.items())
                if prefill in self._members
            ],
            workers=await asyncio.gather(*map(self._status_of, members)),
            scheduler=pb.SchedulerStatus(
                pid=os.getpid(),
                waiting_requests=self._core.waiting,
                waiting_for={name: self._core.waiting_for(why) for name, why in _CAUSES.items()},
                index=self._index.name,
                index_problem=self._index.status_note,
            ),
        )
        notes = self._core.replaced_defaults()
        for recipe, record in self._core.fidelity.records.items():
            status.audit[recipe].CopyFrom(wire.write_audit(record, notes.get(recipe, "")))
        self._monitor.describe(status, time.monotonic())
        return status

    async def Traffic(self, request: pb.TrafficRequest, context: rpc.Context) -> pb.TrafficReport:
        traffic = traffic_of(self._core, time.monotonic(), request.seconds)
        decodes = self._core.fleet.ready("decode")
        return pb.TrafficReport(
            visits=[pb.Visit(**asdict(visit)) for visit in traffic.visits],
            watched_s=traffic.watched_s,
            usual_tokens=traffic.usual_tokens,
            step_costs=self._monitor.step_costs(),
            decode_tokens=min((worker.member.capacity_tokens for worker in decodes), default=0),
        )

    async def StoreResponse(self, stored: pb.StoredResponse, context: rpc.Context) -> pb.Empty:
        key = stored.key
        self._responses.put(key.tenant, key.id, stored.SerializeToString(), time.monotonic())
        return pb.Empty()

    async def LoadResponse(self, key: pb.ResponseKey, context: rpc.Context) -> pb.StoredResponse:
        data = self._responses.get(key.tenant, key.id, time.monotonic())
        return pb.StoredResponse.FromString(data)

    async def DeleteResponse(self, key: pb.ResponseKey, context: rpc.Context) -> pb.StoredResponse:
        stored = await self.LoadResponse(key, context)
        self._responses.delete(key.tenant, key.id)
        return stored

    async def check_periodically(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            for name in self._core.check(time.monotonic()):
                member = self._members[name]
                logger.warning("the %s worker at %s is silent", member.role, member.peer.address)
                self._remove(name)
            self._decide()
            self._monitor.tick(time.monotonic())
            self._responses.expire(time.monotonic())

    async def _place(self, message: pb.PlacementRequest, stack: AsyncExitStack) -> pb.Placement:
        """Waits for a placement. The request counts as load until `stack` is closed."""
        request = wire.read_placement_request(message)
        overlap = await self._index.overlap(request.landmarks)
        if (tier := self._core.policy.tiers.get(message.tier)) is None:
            raise UnavailableError("the service's tiers have just changed")
        self._core.set_tier(request.tenant, tier, time.monotonic())
        name = self._core.submit(request, overlap, time.monotonic())
        stack.callback(self._end, name)
        decision = self._undecided[name] = asyncio.Future()
        self._decide()
        if isinstance(placement := await decision, ShoalError):
            raise placement
        return placement

    def _extend(self, name: str, tokens: int) -> pb.Placement:
        try:
            self._core.extend(name, tokens, time.monotonic())
        except OverloadedError as refusal:
            return pb.Placement(note=str(refusal))
        return pb.Placement()

    def _end(self, name: str) -> None:
        self._undecided.pop(name, None)
        self._core.ended(name, time.monotonic())
        self._decide()

    def _on_heartbeat(self, name: str, beat: pb.Heartbeat) -> None:
        self._core.fleet.hear(name, wire.read_heartbeat(beat), time.monotonic())
        self._index.update(name, wire.read_keys(beat.stored), wire.read_keys(beat.removed))
        self._monitor.on_heartbeat(beat)
        if beat.audits:
            self._core.fidelity.hear(name, wire.read_audits(beat))
            self._log_replacements()
        self._links[name] = dict(beat.links)
        for link in self._links[name].values():
            link.decode = self._members[name].peer.address
        self._decide()

    def _log_replacements(self) -> None:
        for note in self._core.replaced_defaults().values():
            if note not in self._logged_notes:
                self._logged_notes.add(note)
                logger.warning("%s", note)

    def _decide(self) -> None:
        for name, decision in self._core.decide(time.monotonic()).items():
            waiter = self._undecided.pop(name)
            if waiter.cancelled():
                continue
            if isinstance(decision, ShoalError):
                waiter.set_result(decision)
            else:
                waiter.set_result(wire.write_placement(decision, self._members))

    def _remove(self, name: str) -> None:
        if self._members.pop(name, None) is not None:
            self._links.pop(name, None)
            self._core.fleet.leave(name, time.monotonic())
            self._index.forget(name)

    async def _status_of(self, member: pb.Member) -> pb.WorkerStatus:
        status = pb.WorkerStatus(role=member.role, address=member.peer.address)
        async with self._channels.to(member.peer) as channel:
            with suppress(grpc.RpcError):
                stub = stubs.WorkerStub(channel)
                status.MergeFrom(await stub.Status(pb.Empty(), timeout=_STATUS_TIMEOUT_S))
                status.responding = True
        return status


@asynccontextmanager
async def serve_scheduler(
    host: str, policy: SchedulerPolicy, network: Network, open_index: Callable[[], PrefixIndex]
) -> AsyncIterator[rpc.RunningServer]:
    """Runs a scheduler until the context is left."""
    server, address = network.listen(host)
    channels, index = Channels(network), GuardedIndex(open_index())
    core = Scheduler(policy, uuid.uuid4().hex[:12], time.monotonic())
    async with open_tracer("scheduler", network.otlp_endpoint) as tracer:
        servicer = SchedulerServicer(core, index, channels, tracer)
        stubs.add_SchedulerServicer_to_server(servicer, server)
        loops = index.run(), servicer.check_periodically(network.heartbeat_s)
        try:
            async with rpc.running(server, *loops) as is_healthy:
                yield rpc.RunningServer(address, is_healthy, lambda timeout_s: asyncio.sleep(0))
        finally:
            await channels.close()
