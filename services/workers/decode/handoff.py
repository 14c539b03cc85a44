"""The decode worker's side of a handoff.

    D: reserve blocks ─ order ─┬─ read, renewing ─ acknowledge ─┬─ confirmed: use and share them
    P:     reserve ─ compute ──┴─ announce ◄────────────────────┘

P computes on while D reads. If the call breaks or the lease runs out at any point, P frees its
blocks and D uses nothing that it has read.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.cache import PagedCache, page_ids
from shoal.services.infra import rpc
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.kv_cache.store import batches
from shoal.services.kv_cache.transfer.parts import BlockPart
from shoal.services.workers.common.pool import pinned_until_done
from shoal.services.workers.decode.filling import SeamFiller
from shoal.services.workers.decode.handoff_layout import HandoffLayout
from shoal.services.workers.decode.receivers import KvReceiver


@dataclass(eq=False)
class PrefillSource:
    """A prefill worker that we can read from."""

    name: str
    stub: stubs.PrefillStub
    transport: str
    receiver: KvReceiver
    bytes_per_s: float = math.inf  # as last timed
    # Handoffs and reads, which must all end before the receiver is closed.
    in_use: set[asyncio.Future[Any]] = field(default_factory=set)

    def used_by(self, work: asyncio.Future[Any]) -> None:
        self.in_use.add(work)
        work.add_done_callback(self.in_use.discard)


class Handoffs:
    def __init__(
        self,
        cache: PagedCache,
        filler: SeamFiller,
        ranks: int,
        lease_s: float,
        max_bytes_per_s: float | None,
    ) -> None:
        self._filler = filler
        self._cache = cache
        self._page_bytes = ranks * cache.page_bytes
        self._lease_s = lease_s
        self._max_bytes_per_s = max_bytes_per_s
        self._link_free_s = 0.0

    async def pull(
        self,
        source: PrefillSource,
        order: pb.Order,
        handoff: HandoffState,
        layout: HandoffLayout,
        timeout_s: float,
    ) -> pb.Announcement:
        """Have the prompt prefilled, and the blocks that we lack read into those held.

        Returns the last announcement, with its summary completed.
        """
        pulling = asyncio.create_task(self._pull(source, order, handoff, layout, timeout_s))
        source.used_by(pulling)
        return await pulling

    async def _pull(
        self,
        source: PrefillSource,
        order: pb.Order,
        handoff: HandoffState,
        layout: HandoffLayout,
        timeout_s: float,
    ) -> pb.Announcement:
        started_s, pages, order.worker = time.monotonic(), 0, source.name
        with rpc.stream_to("the prefill worker", source.stub.Handoff(timeout=timeout_s)) as call:
            announcement: pb.Announcement = await rpc.exchange(call, order)
            while True:
                pages += await self._read(source, announcement, handoff, layout, call)
                following = await rpc.exchange(call, pb.Order())
                if announcement.HasField("summary"):
                    break  # and `following` was the confirmation
                announcement = following
        report = announcement.summary
        report.recipe, report.transport = order.recipe, source.transport
        report.handoff_s = time.monotonic() - started_s - report.queue_s - report.prefill_s
        report.handoff_kib = pages * self._page_bytes // 1024
        return announcement

    async def _read(
        self,
        source: PrefillSource,
        news: pb.Announcement,
        handoff: HandoffState,
        layout: HandoffLayout,
        call: Any,
    ) -> int:
        """Returns the number of pages read. Packed ones land in the first that they will fill."""
        wanted, allocation = _wanted(news, handoff, layout), handoff.allocation
        to_fill = []
        if self._filler.pays(layout.recipe, source.bytes_per_s):
            to_fill = _take_filled(news, wanted, layout)
        remote: list[int] = []
        local: list[int] = []
        for part, blocks in wanted.items():
            remote += page_ids(list(blocks.values()), part.sent, news.pool_blocks)
            local += layout.page_ids(allocation.blocks, list(blocks), part.pages[: len(part.sent)])
        if news.state_blocks:
            planes = range(len(self._cache.layers))
            remote += page_ids(news.state_blocks, planes, news.pool_blocks)
            own = layout.state_blocks(allocation.blocks, len(news.state_blocks))
            local += page_ids(own, planes, self._cache.blocks)
        if not remote:
            return 0
        if self._max_bytes_per_s is not None:
            takes_s = len(remote) * self._page_bytes / self._max_bytes_per_s
            self._link_free_s = max(self._link_free_s, time.monotonic()) + takes_s
            await self._renewing(call, asyncio.sleep(self._link_free_s - time.monotonic()))
        # A read outlives a cancelled request, and may write to the blocks until it ends.
        arrivals = self._arrivals(wanted, layout, allocation.blocks)
        reading = pb.Reading(remote=remote, local=local, arrivals=arrivals)

        async def take() -> None:
            await source.receiver.take(reading)
            await self._filler.fill(layout.recipe, allocation.blocks, to_fill)

        read = asyncio.create_task(take())
        source.used_by(read)
        await self._renewing(call, pinned_until_done(allocation, read))
        return len(remote)

    def _arrivals(
        self,
        wanted: Mapping[BlockPart, Collection[int]],
        layout: HandoffLayout,
        held: Sequence[int],
    ) -> list[pb.Arrival]:
        return [
            pb.Arrival(
                pages=layout.page_ids(held, some, part.pages),
                blocks=len(some),
                sent=len(part.sent),
                is_int8=part.is_int8,
            )
            for part, blocks in wanted.items()
            if part.is_int8 or layout.cells.in_decode_page > 1
            for some in batches([*blocks], self._cache.block_bytes)
        ]

    async def _renewing(self, call: Any, work: Awaitable[None]) -> None:
        waiting = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([waiting], timeout=self._lease_s / 4))[0]:
                await rpc.exchange(call, pb.Order(renew=True))
            waiting.result()
        finally:
            if not waiting.cancel() and not waiting.cancelled():
                waiting.exception()  # of no interest, if the call has failed as well


def _wanted(
    news: pb.Announcement, handoff: HandoffState, layout: HandoffLayout
) -> dict[BlockPart, dict[int, int]]:
    """For each part that we lack, the prefill worker's block by its place in the table."""
    parts, wanted = layout.parts, dict[BlockPart, dict[int, int]]()
    for extent in news.extents:
        for index, block in zip(extent.indexes, extent.blocks, strict=True):
            first: int | None = extent.first_layer
            if not layout.recipe.drops:  # or else the table is folded, and all our own
                first = handoff.announced(index, extent.form, extent.first_layer)
            for part in () if first is None else parts.between(first, not extent.lacks_upper):
                wanted.setdefault(part, {})[index] = block
    return wanted


def _take_filled(
    news: pb.Announcement, wanted: dict[BlockPart, dict[int, int]], layout: HandoffLayout
) -> list[int]:
    """Removes from `wanted` the upper pages that hold nothing but fill. Returns their places."""
    upper, form = wanted.get(layout.parts.upper, {}), layout.recipe.form
    filled = [index for extent in news.extents if extent.form == form for index in extent.indexes]
    return [index for index in filled if upper.pop(index, None) is not None]
