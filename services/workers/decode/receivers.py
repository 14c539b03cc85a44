"""Brings a prefill worker's pages into one rank's cache, from whichever of its ranks have them."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.hardware.streams import CopyStream
from shoal.services.infra.network import Channel, Network
from shoal.services.infra.waiting import all_to_the_end
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint, describe
from shoal.services.kv_cache.transfer.head_shards import HeadShards, Wrapping
from shoal.services.kv_cache.transfer.interface import PageReader


class KvReceiver(Protocol):
    async def take(self, reading: pb.Reading) -> None:
        """As with `PageReader.read`, it must not be cancelled."""

    async def close(self) -> None:
        """No reading may be open."""


class KvReceivers:
    """One rank's."""

    def __init__(
        self,
        cache: PagedCache,
        endpoint: TransferEndpoint,
        network: Network,
        cells: HeadShards,
        rank: int,
    ) -> None:
        self.transports = endpoint.transports
        self.cells = cells
        self._cache = cache
        self._endpoint = endpoint
        self._network = network
        self._sources = cells.sources(rank)
        self._unpacker = ThreadPoolExecutor(1, "unpacking")
        self._stream = CopyStream(cache.layers.device)

    async def open(self, leader: Channel, transport: str) -> KvReceiver:
        followers = (await describe(leader)).followers if self.cells.prefill_ranks > 1 else ()
        async with AsyncExitStack() as stack:
            readers = {}
            for rank in dict(self._sources):
                channel = leader
                if rank:
                    channel = self._network.connect(followers[rank - 1])
                    stack.push_async_callback(channel.close)
                readers[rank] = await self._endpoint.connect(channel, transport)
                stack.push_async_callback(readers[rank].close)
            return _RankReceiver(
                self, [(readers[rank], at) for rank, at in self._sources], stack.pop_all()
            )

    async def unwrap(self, arrivals: Sequence[pb.Arrival]) -> None:
        for arrival in arrivals:
            await asyncio.wrap_future(self._unpacker.submit(self._unwrap, arrival))

    def _unwrap(self, arrival: pb.Arrival) -> None:
        cache, ids, blocks = self._cache, list(arrival.pages), arrival.blocks
        wrapping = Wrapping(cache, arrival.is_int8, self.cells.in_decode_page)
        with self._stream.copying():
            sent = cache.gather(ids[: blocks * arrival.sent])
            sent = sent.view(arrival.sent, blocks, -1).transpose(0, 1).contiguous()
            pages = wrapping.unwrap(sent, len(ids) // blocks)
            cache.scatter(ids, pages.transpose(0, 1).flatten(0, 1))


@dataclass(frozen=True)
class _RankReceiver:
    receivers: KvReceivers
    sources: Sequence[
        tuple[PageReader, int]
    ]  # for each of our cells, with its place in their pages
    closing: AsyncExitStack

    async def take(self, reading: pb.Reading) -> None:
        theirs, ours = self.receivers.cells.in_prefill_page, self.receivers.cells.in_decode_page
        await all_to_the_end(
            reader.read(_cells(reading.remote, theirs, at), _cells(reading.local, ours, own))
            for own, (reader, at) in enumerate(self.sources)
        )
        await self.receivers.unwrap(reading.arrivals)

    async def close(self) -> None:
        await self.closing.aclose()


def _cells(pages: Sequence[int], in_page: int, place: int) -> list[int]:
    return [page * in_page + place for page in pages]
