"""The decode worker's side of a handoff.

    D: reserve blocks ─ order ─┬─ read, renewing ─ acknowledge ─┬─ confirmed: use and share them
    P:     reserve ─ compute ──┴─ announce ◄────────────────────┘

The prefill worker (P) computes on while the decode worker (D) reads. If the call breaks or the
lease runs out at any point, P frees its blocks and D uses nothing that it has read.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.cache import page_ids
from shoal.services.infra import rpc
from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.kv_cache.store import batches
from shoal.services.kv_cache.threads import off_event_loop
from shoal.services.kv_cache.transfer.parts import BlockPart
from shoal.services.workers.common.handoff_layout import HandoffLayout
from shoal.services.workers.common.pool import pinned_until_done
from shoal.services.workers.decode.filling import SeamFiller
from shoal.services.workers.decode.receivers import KvReceiver

_Missing = dict[BlockPart, dict[int, int]]
"""For each part of a block, maps the table indexes that lack it to the prefill worker's blocks."""


class HandoffError(ShoalError):
    """A handoff has failed, so the next attempt should avoid its prefill worker."""


@dataclass(eq=False)
class PrefillSource:
    """A prefill worker that this decode worker can read from."""

    name: str
    stub: stubs.PrefillStub
    transport: str
    receiver: KvReceiver
    bytes_per_s: float = math.inf  # as last measured
    # Handoffs and reads, which must all end before the receiver is closed.
    in_use: set[asyncio.Future[Any]] = field(default_factory=set)

    def used_by(self, work: asyncio.Future[Any]) -> None:
        self.in_use.add(work)
        work.add_done_callback(self.in_use.discard)


@dataclass(frozen=True)
class _Handoff:
    source: PrefillSource
    state: HandoffState
    layout: HandoffLayout


class Handoffs:
    """Runs a decode worker's handoffs, which share any limit on the link's bandwidth."""

    def __init__(
        self, filler: SeamFiller, page_bytes: int, lease_s: float, max_bytes_per_s: float | None
    ) -> None:
        """`page_bytes` is summed over the worker's ranks."""
        self._filler = filler
        self._page_bytes = page_bytes
        self._lease_s = lease_s
        self._max_bytes_per_s = max_bytes_per_s
        self._link_free_s = 0.0

    async def pull(
        self,
        source: PrefillSource,
        order: pb.Order,
        state: HandoffState,
        layout: HandoffLayout,
        timeout_s: float,
    ) -> pb.Announcement:
        """Has the prompt prefilled, and reads the blocks that are not cached into the allocation.

        Returns the last announcement, with its summary completed.
        """
        pulling = asyncio.create_task(self._pull(_Handoff(source, state, layout), order, timeout_s))
        source.used_by(pulling)
        return await pulling

    async def _pull(self, handoff: _Handoff, order: pb.Order, timeout_s: float) -> pb.Announcement:
        source, started_s, pages = handoff.source, time.monotonic(), 0
        order.worker = source.name
        with rpc.stream_to("the prefill worker", source.stub.Handoff(timeout=timeout_s)) as call:
            announcement: pb.Announcement = await rpc.exchange(call, order)
            while True:
                pages += await self._read(handoff, announcement, call)
                following = await rpc.exchange(call, pb.Order())
                if announcement.HasField("summary"):
                    break  # and `following` was the confirmation
                announcement = following
        report = announcement.summary
        report.recipe, report.transport = order.recipe, source.transport
        report.handoff_s = time.monotonic() - started_s - report.queue_s - report.prefill_s
        report.handoff_kib = pages * self._page_bytes // 1024
        return announcement

    async def _read(self, handoff: _Handoff, announcement: pb.Announcement, call: Any) -> int:
        """Reads the announced pages that are missing here, and returns their number."""
        source, layout, allocation = handoff.source, handoff.layout, handoff.state.allocation
        missing, to_fill = _missing(announcement, handoff), []
        if self._filler.beats_reading(layout.recipe, source.bytes_per_s):
            to_fill = _remove_filled(announcement, missing, layout)
        reading = await off_event_loop(
            sum(len(part.pages) * len(blocks) for part, blocks in missing.items()),
            partial(_page_lists, announcement, missing, layout, allocation.blocks),
        )
        if not (pages := len(reading.remote)):
            return 0
        if self._max_bytes_per_s is not None:
            takes_s = pages * self._page_bytes / self._max_bytes_per_s
            self._link_free_s = max(self._link_free_s, time.monotonic()) + takes_s
            await self._renewing(call, asyncio.sleep(self._link_free_s - time.monotonic()))

        async def receive() -> None:
            await source.receiver.receive(reading)
            await self._filler.fill(layout.recipe, allocation.blocks, to_fill)

        # A read outlives a cancelled request, and may write to the blocks until it ends.
        receiving = asyncio.create_task(receive())
        source.used_by(receiving)
        await self._renewing(call, pinned_until_done(allocation, receiving))
        return pages

    async def _renewing(self, call: Any, work: Awaitable[None]) -> None:
        """Renews the lease on the prefill worker's blocks until the work has ended."""
        waiting = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([waiting], timeout=self._lease_s / 4))[0]:
                await rpc.exchange(call, pb.Order(renew=True))
            waiting.result()
        finally:
            if not waiting.cancel() and not waiting.cancelled():
                waiting.exception()  # of no interest, if the call has failed as well


def _missing(announcement: pb.Announcement, handoff: _Handoff) -> _Missing:
    """Puts the announced blocks that are cached into the table, and returns the others."""
    layout, missing = handoff.layout, _Missing()
    for extent in announcement.extents:
        form, by_first_layer = extent.form, defaultdict[int, dict[int, int]](dict)
        for index, block in zip(extent.indexes, extent.blocks, strict=True):
            first_layer: int | None = extent.first_layer
            if layout.has_one_table:  # or else every block is private
                first_layer = handoff.state.announced(index, form, extent.first_layer)
            if first_layer is not None:
                by_first_layer[first_layer][index] = block
        for first_layer, blocks in by_first_layer.items():
            for part in layout.parts.between(first_layer, not extent.lacks_upper):
                missing.setdefault(part, {}).update(blocks)
    return missing


def _remove_filled(
    announcement: pb.Announcement, missing: _Missing, layout: HandoffLayout
) -> list[int]:
    """Removes the upper pages that hold nothing but fill, and returns their table indexes."""
    upper, form = missing.get(layout.parts.upper, {}), layout.recipe.form
    filled = [i for extent in announcement.extents if extent.form == form for i in extent.indexes]
    return [index for index in filled if upper.pop(index, None) is not None]


def _page_lists(
    announcement: pb.Announcement, missing: _Missing, layout: HandoffLayout, held: Sequence[int]
) -> pb.Reading:
    """Pairs remote pages with local ones. A packed part lands in the first of its own pages."""
    reading, cache, remote_blocks = pb.Reading(), layout.model.cache, announcement.pool_blocks
    for part, blocks in missing.items():
        indexes = list(blocks)
        reading.remote.extend(page_ids(list(blocks.values()), part.sent, remote_blocks))
        reading.local.extend(layout.page_ids(held, indexes, part.pages[: len(part.sent)]))
        if part.is_int8 or layout.head_shards.in_decode_page > 1:
            for batch in batches(indexes, cache.block_bytes):
                pages, sent = layout.page_ids(held, batch, part.pages), len(part.sent)
                reading.arrivals.add(
                    pages=pages, blocks=len(batch), sent=sent, is_int8=part.is_int8
                )
    if remote_state := announcement.state_blocks:
        local_state, layers = layout.state_blocks(held, len(remote_state)), range(len(cache.layers))
        reading.remote.extend(page_ids(remote_state, layers, remote_blocks))
        reading.local.extend(page_ids(local_state, layers, cache.blocks))
    return reading
