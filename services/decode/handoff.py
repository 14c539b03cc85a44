"""The decode worker's side of a handoff.

    D: reserve blocks ─ order ─┬─ read, renewing ─ acknowledge ─┬─ confirmed: use and share them
    P:     reserve ─ compute ──┴─ announce ◄────────────────────┘

P computes on while D reads. If the call breaks or the lease runs out at any point, P frees its
blocks and D uses nothing that it has read.
"""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services import rpc
from shoal.services.decode.landing import Landing
from shoal.services.engine.cache import PagedCache, page_ids
from shoal.services.engine.streams import CopyStream
from shoal.services.recipes.narrow import Packing
from shoal.services.scheduler.intake import Intake
from shoal.services.transfer.interface import Reader
from shoal.services.transfer.parts import Part
from shoal.services.worker.pool import pinned_until_done
from shoal.services.worker.store import batches


@dataclass(frozen=True)
class Source:
    """A prefill worker that we can read from."""

    name: str
    stub: stubs.PrefillStub
    reader: Reader
    # Handoffs and reads, which must all end before the reader is closed.
    in_use: set[asyncio.Future[Any]] = field(default_factory=set)

    def used_by(self, work: asyncio.Future[Any]) -> None:
        self.in_use.add(work)
        work.add_done_callback(self.in_use.discard)


class Handoffs:
    def __init__(self, cache: PagedCache, lease_s: float, max_bytes_per_s: float | None) -> None:
        self._cache = cache
        self._lease_s = lease_s
        self._max_bytes_per_s = max_bytes_per_s
        self._link_free_s = 0.0
        self._unpacker = ThreadPoolExecutor(1, "unpacking")
        self._stream = CopyStream(cache.layers.device)

    async def pull(
        self, source: Source, order: pb.Order, intake: Intake, landing: Landing, timeout_s: float
    ) -> pb.Announcement:
        """Have the prompt prefilled, and the blocks that we lack read into those held.

        Returns the last announcement, with its summary completed.
        """
        pulling = asyncio.create_task(self._pull(source, order, intake, landing, timeout_s))
        source.used_by(pulling)
        return await pulling

    async def _pull(
        self, source: Source, order: pb.Order, intake: Intake, landing: Landing, timeout_s: float
    ) -> pb.Announcement:
        started_s, pages, order.worker = time.monotonic(), 0, source.name
        with rpc.stream_to("the prefill worker", source.stub.Handoff(timeout=timeout_s)) as call:
            announcement: pb.Announcement = await rpc.exchange(call, order)
            while True:
                pages += await self._read(source, announcement, intake, landing, call)
                following = await rpc.exchange(call, pb.Order())
                if announcement.HasField("summary"):
                    break  # and `following` was the confirmation
                announcement = following
        report = announcement.summary
        report.recipe, report.transport = order.recipe, source.reader.name
        report.handoff_s = time.monotonic() - started_s - report.queue_s - report.prefill_s
        report.handoff_kib = pages * self._cache.page_bytes // 1024
        return announcement

    async def _read(
        self, source: Source, news: pb.Announcement, intake: Intake, landing: Landing, call: Any
    ) -> int:
        """Returns the number of pages read. Packed ones land in the first that they will fill."""
        wanted, hold = _wanted(news, intake, landing), intake.hold
        remote: list[int] = []
        local: list[int] = []
        for part, blocks in wanted.items():
            remote += page_ids(list(blocks.values()), part.sent, news.pool_blocks)
            local += landing.page_ids(hold.blocks, list(blocks), part.pages[: len(part.sent)])
        if news.state_blocks:
            planes = range(len(self._cache.layers))
            remote += page_ids(news.state_blocks, planes, news.pool_blocks)
            own = landing.state_blocks(hold.blocks, len(news.state_blocks))
            local += page_ids(own, planes, self._cache.blocks)
        if not remote:
            return 0
        if self._max_bytes_per_s is not None:
            takes_s = len(remote) * self._cache.page_bytes / self._max_bytes_per_s
            self._link_free_s = max(self._link_free_s, time.monotonic()) + takes_s
            await self._renewing(call, asyncio.sleep(self._link_free_s - time.monotonic()))
        # A read outlives a cancelled request, and may write to the blocks until it ends.
        read = asyncio.create_task(source.reader.read(remote, local))
        source.used_by(read)
        await self._renewing(call, pinned_until_done(hold, read))
        for part, blocks in wanted.items():
            if part.is_packed:
                work = self._unpacker.submit(self._unpack, landing, hold.blocks, [*blocks], part)
                await self._renewing(call, pinned_until_done(hold, asyncio.wrap_future(work)))
        return len(remote)

    def _unpack(
        self, landing: Landing, held: Sequence[int], indexes: Sequence[int], part: Part
    ) -> None:
        cache, layers = self._cache, len(part.pages)
        with self._stream.copying():
            for some in batches(indexes, cache.block_bytes):
                ids = landing.page_ids(held, some, part.pages)
                packed = cache.gather(ids[: len(some) * len(part.sent)])
                packed = packed.view(len(part.sent), len(some), -1).transpose(0, 1).contiguous()
                pages = Packing(cache, is_narrow=True).unpack(packed, layers)
                cache.scatter(ids, pages.transpose(0, 1).flatten(0, 1))

    async def _renewing(self, call: Any, work: Awaitable[None]) -> None:
        waiting = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([waiting], timeout=self._lease_s / 4))[0]:
                await rpc.exchange(call, pb.Order(renew=True))
            waiting.result()
        finally:
            if not waiting.cancel() and not waiting.cancelled():
                waiting.exception()  # of no interest, if the call has failed as well


def _wanted(news: pb.Announcement, intake: Intake, landing: Landing) -> dict[Part, dict[int, int]]:
    """For each part that we lack, the prefill worker's block by its place in the table."""
    parts, wanted = landing.parts, dict[Part, dict[int, int]]()
    for extent in news.extents:
        for index, block in zip(extent.indexes, extent.blocks, strict=True):
            first: int | None = extent.first_layer
            if not landing.recipe.drops:  # or else the table is folded, and all our own
                first = intake.announced(index, extent.form, extent.first_layer)
            for part in () if first is None else parts.between(first, not extent.lacks_upper):
                wanted.setdefault(part, {})[index] = block
    return wanted
