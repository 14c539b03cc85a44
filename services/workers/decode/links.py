"""A decode worker's links to the prefill workers: pairing, timing, and letting go of the dead."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.model import Model
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, UnavailableError
from shoal.services.infra.network import Channel
from shoal.services.infra.waiting import cancel_all
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.costs import Link
from shoal.services.workers.common.membership import Membership
from shoal.services.workers.common.ranks import Follower
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.decode.handoff import Handoffs, PrefillSource
from shoal.services.workers.decode.handoff_layout import HandoffLayout
from shoal.services.workers.decode.ranks import open_receivers
from shoal.services.workers.decode.receivers import KvReceivers

_TRIAL_TIMEOUT_S = 10
_TRIAL_ENOUGH_S = 0.1
_TIME_AGAIN_S = 300


class Links:
    def __init__(
        self,
        setup: WorkerSetup,
        presence: Membership,
        receivers: KvReceivers,
        followers: Sequence[Follower],
        handoffs: Handoffs,
        scratch: Allocation,
        model: Model,
        meter: Speedometer,
    ) -> None:
        """Links are timed into the `scratch` blocks, so that pairing waits for no request."""
        self._setup = setup
        self._presence = presence
        self._receivers = receivers
        self._followers = followers
        self._handoffs = handoffs
        self._scratch = scratch
        self._layout = HandoffLayout(model, setup.cells, EXACT, 0)
        self._meter = meter
        self._sources: dict[str, PrefillSource] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._timing = asyncio.Lock()

    def source(self, name: str) -> PrefillSource:
        if name not in self._sources:
            raise UnavailableError("the decode worker has lost its link to the prefill worker")
        return self._sources[name]

    def meet(self, prefills: Sequence[pb.Peer]) -> None:
        """Pairs with any that are new. A link outlasts its mention, as a scheduler may restart."""
        wanted = {*self._sources, *(peer.name for peer in prefills)}
        for name in self._presence.links.keys() - wanted:
            del self._presence.links[name]
        for peer in prefills:
            if peer.name not in self._tasks:
                self._tasks[peer.name] = asyncio.create_task(self._keep(peer))

    async def close(self) -> None:
        await cancel_all(list(self._tasks.values()))

    async def _keep(self, peer: pb.Peer) -> None:
        channel = self._setup.network.connect(peer.address)
        try:
            await self._keep_while_alive(peer, channel)
        except ShoalError as error:
            self._tell(peer, pb.LinkStatus(transport="none", note=f"could not pair: {error}"))
            await asyncio.sleep(self._setup.network.heartbeat_timeout_s / 2)
        finally:
            del self._tasks[peer.name]
            await channel.close()

    async def _keep_while_alive(self, peer: pb.Peer, channel: Channel) -> None:
        with rpc.stream_to("the prefill worker", stubs.PrefillStub(channel).Watch(peer)) as watch:
            await watch.read()
            source, link, note = await self._pair(peer, channel)
            self._sources[peer.name] = source
            ended = asyncio.ensure_future(watch.code())
            try:
                while not ended.done():
                    self._tell(peer, self._describe(source, link, note))
                    await asyncio.wait([ended], timeout=_TIME_AGAIN_S)
                    if not ended.done() and not any(s.in_use for s in self._sources.values()):
                        with suppress(ShoalError):
                            link = await self._time(source)
            finally:
                ended.cancel()
                del self._sources[peer.name]
                self._presence.links.pop(peer.name, None)
                self._presence.changed.set()
        await _retire(source)

    async def _pair(self, peer: pb.Peer, channel: Channel) -> tuple[PrefillSource, Link, str]:
        """By the best transport that works. The note says why any better one did not."""
        failures: list[str] = []
        for transport in self._receivers.transports:
            source = None
            try:
                receiver = await open_receivers(
                    self._receivers, self._followers, peer, channel, transport
                )
                source = PrefillSource(peer.name, stubs.PrefillStub(channel), transport, receiver)
                return source, await self._time(source), "; ".join(failures)
            except ShoalError as error:
                failures.append(f"over {transport}, {error}")
                if source is not None and not source.in_use:
                    await source.receiver.close()
        raise UnavailableError("; ".join(failures))

    def _describe(self, source: PrefillSource, link: Link, note: str) -> pb.LinkStatus:
        rule = self._setup.handoff_rule
        shortest = rule.shortest(link, self._meter.speed)
        return pb.LinkStatus(
            transport=source.transport,
            bytes_per_s=link.bytes_per_s,
            handoff_from_tokens=shortest,
            note="; ".join(filter(None, [rule.verdict(shortest), note])),
        )

    def _tell(self, peer: pb.Peer, status: pb.LinkStatus) -> None:
        status.prefill = peer.address
        self._presence.links[peer.name] = status
        self._presence.changed.set()

    async def _time(self, source: PrefillSource) -> Link:
        async def trial_s(blocks: int) -> float:
            order, handoff = pb.Order(trial_blocks=blocks), HandoffState(self._scratch, ())
            started_s = time.monotonic()
            await self._handoffs.pull(source, order, handoff, self._layout, _TRIAL_TIMEOUT_S)
            return time.monotonic() - started_s

        # Each size is tried twice, since the first pays for connecting and for fresh memory.
        async with self._timing:
            blocks, most = 1, len(self._scratch.blocks)
            smallest_s = elapsed_s = min([await trial_s(1), await trial_s(1)])
            while elapsed_s < _TRIAL_ENOUGH_S and blocks < most:
                blocks = min(4 * blocks, most)
                elapsed_s = min([await trial_s(blocks), await trial_s(blocks)])
        # On a fast link the round trips are much of a trial, and must not count as slow bytes.
        # Where even one block takes long, the two cannot be told apart.
        latency_s = min(smallest_s, 0.9 * elapsed_s) if blocks > 1 else 0.0
        moved_bytes = max(blocks - 1, 1) * self._setup.block_bytes
        source.bytes_per_s = moved_bytes / (elapsed_s - latency_s)
        return Link(source.bytes_per_s, latency_s)


async def _retire(source: PrefillSource) -> None:
    """A read from a frozen worker stays open until that worker is ended."""
    while source.in_use:
        await asyncio.wait(source.in_use)
    await source.receiver.close()
