"""A decode worker's links to the prefill workers: pairing, measuring speed, and closing."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.cache import PagedCache
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError, UnavailableError
from shoal.services.infra.network import Channel
from shoal.services.infra.waiting import cancel_all
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.costs import Link
from shoal.services.workers.common.layouts import layout_for
from shoal.services.workers.common.membership import Membership
from shoal.services.workers.common.ranks import Follower
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.decode.assembly import DecodeRank
from shoal.services.workers.decode.handoff import Handoffs, PrefillSource
from shoal.services.workers.decode.rank_receivers import open_on_all_ranks

_TRIAL_TIMEOUT_S = 10
_TRIAL_ENOUGH_S = 0.1
_REMEASURE_S = 300


class Links:
    """Keeps a link to each prefill worker, and reports its speed in the heartbeats."""

    def __init__(
        self,
        setup: WorkerSetup,
        membership: Membership,
        rank: DecodeRank,
        followers: Sequence[Follower],
        handoffs: Handoffs,
    ) -> None:
        self._setup = setup
        self._membership = membership
        self._receivers = rank.receivers
        self._followers = followers
        self._handoffs = handoffs
        self._scratch = _scratch_blocks(rank.model.cache, setup.trial_blocks)
        self._layout = layout_for(setup, rank.model, EXACT, ())
        self._meter = rank.meter
        self._sources: dict[str, PrefillSource] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._timing = asyncio.Lock()

    def source(self, name: str) -> PrefillSource:
        if name not in self._sources:
            raise UnavailableError("the decode worker has lost its link to the prefill worker")
        return self._sources[name]

    def pair_with(self, prefills: Sequence[pb.Peer]) -> None:
        """Pairs with any that are new. A link outlasts the roster, as a scheduler may restart."""
        wanted = {*self._sources, *(peer.name for peer in prefills)}
        for name in self._membership.links.keys() - wanted:
            del self._membership.links[name]
        for peer in prefills:
            if peer.name not in self._tasks:
                self._tasks[peer.name] = asyncio.create_task(self._run_link(peer))

    async def close(self) -> None:
        await cancel_all(list(self._tasks.values()))

    async def _run_link(self, peer: pb.Peer) -> None:
        channel = self._setup.network.connect(peer.address)
        try:
            await self._pair_and_watch(peer, channel)
        except ShoalError as error:
            self._report(peer, pb.LinkStatus(transport="none", note=f"could not pair: {error}"))
            await asyncio.sleep(self._setup.network.heartbeat_timeout_s / 2)
        finally:
            del self._tasks[peer.name]
            await channel.close()

    async def _pair_and_watch(self, peer: pb.Peer, channel: Channel) -> None:
        with rpc.stream_to("the prefill worker", stubs.PrefillStub(channel).Watch(peer)) as watch:
            await watch.read()
            source, link, note = await self._pair(peer, channel)
            self._sources[peer.name] = source
            ended = asyncio.ensure_future(watch.code())
            try:
                while not ended.done():
                    self._report(peer, self._describe(source, link, note))
                    await asyncio.wait([ended], timeout=_REMEASURE_S)
                    if not ended.done() and not any(s.in_use for s in self._sources.values()):
                        with suppress(ShoalError):
                            link = await self._measure(source)
            finally:
                ended.cancel()
                del self._sources[peer.name]
                self._membership.links.pop(peer.name, None)
                self._membership.changed.set()
        await _retire(source)

    async def _pair(self, peer: pb.Peer, channel: Channel) -> tuple[PrefillSource, Link, str]:
        """Pairs over the best transport that works. The note says why any better one did not."""
        failures: list[str] = []
        for transport in self._receivers.transports:
            source = None
            try:
                receiver = await open_on_all_ranks(
                    self._receivers, self._followers, peer, channel, transport
                )
                source = PrefillSource(peer.name, stubs.PrefillStub(channel), transport, receiver)
                return source, await self._measure(source), "; ".join(failures)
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

    def _report(self, peer: pb.Peer, status: pb.LinkStatus) -> None:
        status.prefill = peer.address
        self._membership.links[peer.name] = status
        self._membership.changed.set()

    async def _measure(self, source: PrefillSource) -> Link:
        """Measures the link's bandwidth and latency by trial handoffs of growing size."""

        async def trial_s(blocks: int) -> float:
            order, state = pb.Order(trial_blocks=blocks), HandoffState(self._scratch, ())
            started_s = time.monotonic()
            await self._handoffs.pull(source, order, state, self._layout, _TRIAL_TIMEOUT_S)
            return time.monotonic() - started_s

        # Each size is tried twice, since the first pays for connecting and for fresh memory.
        async with self._timing:
            blocks, limit = 1, len(self._scratch.blocks)
            smallest_s = elapsed_s = min([await trial_s(1), await trial_s(1)])
            while elapsed_s < _TRIAL_ENOUGH_S and blocks < limit:
                blocks = min(4 * blocks, limit)
                elapsed_s = min([await trial_s(blocks), await trial_s(blocks)])
        # On a fast link the round trips are much of a trial, and must not count as slow bytes.
        # Where even one block takes long, the two cannot be told apart.
        latency_s = min(smallest_s, 0.9 * elapsed_s) if blocks > 1 else 0.0
        moved_bytes = max(blocks - 1, 1) * self._setup.block_bytes
        source.bytes_per_s = moved_bytes / (elapsed_s - latency_s)
        return Link(source.bytes_per_s, latency_s)


def _scratch_blocks(cache: PagedCache, count: int) -> Allocation:
    """Returns the blocks beyond the pool. Trials land there, so pairing waits for no request."""
    manager = BlockManager(cache.blocks, cache.block_bytes, lambda key, change: None)
    manager.take(cache.blocks - count)
    return Allocation(manager, AllocationRequest(count), lambda: None)


async def _retire(source: PrefillSource) -> None:
    """Closes a link after its reads. One from a frozen worker lasts until that worker is ended."""
    while source.in_use:
        await asyncio.wait(source.in_use)
    await source.receiver.close()
