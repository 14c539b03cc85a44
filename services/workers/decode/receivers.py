"""Brings a prefill worker's pages into one rank's cache, from whichever of its ranks have them."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.cache import PagedCache
from shoal.services.infra.network import Channel, Network
from shoal.services.infra.waiting import all_to_the_end
from shoal.services.kv_cache.threads import CopyThread, off_event_loop
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint, describe
from shoal.services.kv_cache.transfer.head_shards import HeadShards, PagePacker
from shoal.services.kv_cache.transfer.interface import PageReader


class KvReceiver(Protocol):
    """Receives pages from one prefill worker."""

    async def receive(self, reading: pb.Reading) -> None:
        """Reads the pages and unpacks them. Like `PageReader.read`, it must not be cancelled."""

    async def close(self) -> None:
        """Closes the receiver, on which no read may be running."""


class KvReceivers:
    """Opens one rank's receivers, and unpacks what they have read."""

    def __init__(
        self,
        cache: PagedCache,
        endpoint: TransferEndpoint,
        network: Network,
        head_shards: HeadShards,
        rank: int,
    ) -> None:
        self.transports = endpoint.transports
        self.head_shards = head_shards
        self._cache = cache
        self._endpoint = endpoint
        self._network = network
        self._sources = head_shards.sources(rank)
        self._thread = CopyThread("unpacking", cache.layers.device)

    async def open(self, leader: Channel, transport: str) -> KvReceiver:
        """Connects to those ranks of a prefill worker that have this rank's heads."""
        followers = (await describe(leader)).followers if self.head_shards.prefill_ranks > 1 else ()
        async with AsyncExitStack() as stack:
            readers = {}
            for rank in dict(self._sources):
                channel = leader
                if rank:
                    channel = self._network.connect(followers[rank - 1])
                    stack.push_async_callback(channel.close)
                readers[rank] = await self._endpoint.connect(channel, transport)
                stack.push_async_callback(readers[rank].close)
            sources = [(readers[rank], shard) for rank, shard in self._sources]
            return _RankReceiver(self, sources, stack.pop_all())

    async def unpack(self, arrivals: Sequence[pb.Arrival]) -> None:
        """Turns pages that arrived in 8 bits, or sorted by shard, into what attention reads."""
        for arrival in arrivals:
            await asyncio.wrap_future(self._thread.submit(partial(self._unpack, arrival)))

    def _unpack(self, arrival: pb.Arrival) -> None:
        cache, ids, blocks = self._cache, list(arrival.pages), arrival.blocks
        packer = PagePacker(cache, arrival.is_int8, self.head_shards.in_decode_page)
        sent = cache.gather(ids[: blocks * arrival.sent])
        sent = sent.view(arrival.sent, blocks, -1).transpose(0, 1).contiguous()
        pages = packer.unpack(sent, len(ids) // blocks)
        cache.scatter(ids, pages.transpose(0, 1).flatten(0, 1))


@dataclass(frozen=True)
class _RankReceiver:
    receivers: KvReceivers
    # For each shard of our pages: the reader that has it, and its index in the remote pages.
    sources: Sequence[tuple[PageReader, int]]
    connections: AsyncExitStack

    async def receive(self, reading: pb.Reading) -> None:
        await all_to_the_end(self._read(reading, shard) for shard in range(len(self.sources)))
        await self.receivers.unpack(reading.arrivals)

    async def close(self) -> None:
        await self.connections.aclose()

    async def _read(self, reading: pb.Reading, shard: int) -> None:
        (reader, remote_shard), shards = self.sources[shard], self.receivers.head_shards
        remote = await _shard_ids(reading.remote, shards.in_prefill_page, remote_shard)
        await reader.read(remote, await _shard_ids(reading.local, shards.in_decode_page, shard))


async def _shard_ids(pages: Sequence[int], in_page: int, shard: int) -> Sequence[int]:
    if in_page == 1:
        return pages
    return await off_event_loop(len(pages), lambda: [page * in_page + shard for page in pages])
