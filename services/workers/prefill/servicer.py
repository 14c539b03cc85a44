"""The prefill worker's side of a handoff. It computes a prompt's blocks and leases them out."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.state import RecurrentState
from shoal.services.infra import rpc
from shoal.services.infra.errors import UnavailableError
from shoal.services.infra.tracing import Tracer
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.keys import chain, under
from shoal.services.recipes.prompt import Prompt
from shoal.services.workers.common.membership import Membership
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.wire import owner_of, to_range
from shoal.services.workers.prefill.deepening import Deepener
from shoal.services.workers.prefill.disk import PrefillDisk
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.snapshots import snapshot_positions


@dataclass(frozen=True, eq=False)
class PrefillServicer(stubs.PrefillServicer):
    """Serves decode workers' orders. `worker.proto` describes the exchange."""

    setup: WorkerSetup
    membership: Membership
    pool: BlockPool
    steps: StepLoop[PrefillJob, pb.Announcement]
    deepener: Deepener
    being_read: Callable[[], AbstractContextManager[None]]
    tracer: Tracer
    disk: PrefillDisk | None = None

    async def Watch(self, request: pb.Peer, context: rpc.Context) -> None:
        async with rpc.reporting_errors(context):
            self._require_name(request.name)
        await context.write(pb.Empty())
        await asyncio.Future()

    async def Handoff(self, orders: AsyncIterator[pb.Order], context: rpc.Context) -> None:
        order = await context.read()
        if order is grpc.aio.EOF:
            return
        work = self._trial(order.trial_blocks) if order.trial_blocks else self._prefill(order)
        async with rpc.reporting_errors(context), aclosing(work):
            self._require_name(order.worker)
            async for announcement in work:
                with self.being_read():
                    await self._lease(announcement, context)
        await context.write(pb.Announcement())

    def _require_name(self, name: str) -> None:
        if name != self.membership.name:
            raise UnavailableError("the prefill worker at this address has been replaced")

    async def _lease(self, message: pb.Announcement, context: rpc.Context) -> None:
        """Announces blocks, and waits until they are read. A slow reader must renew in time."""
        while True:
            try:
                async with asyncio.timeout(self.setup.network.heartbeat_timeout_s):
                    await context.write(message)
                    reply = await context.read()
            except TimeoutError as error:
                raise UnavailableError("the lease on the blocks ran out") from error
            if reply is grpc.aio.EOF:
                raise UnavailableError("the reader left")
            if not reply.renew:
                return
            message = pb.Announcement()

    async def _prefill(self, order: pb.Order) -> AsyncGenerator[pb.Announcement]:
        """Yields the announcements, and holds the blocks until it is resumed after the last."""
        arrived_s, length = time.monotonic(), len(order.tokens)
        with (
            self.tracer.span("prefill", order.trace) as span,
            self.membership.serving(order.share),
            self.deepener.giving_way(),
        ):
            span.note(recipe=order.recipe, prompt_tokens=length)
            if self.disk is not None:
                await self.disk.load(order)
            blocks = blocks_for(length, self.setup.block_size) + self.setup.state_blocks
            async with self.pool.allocate(AllocationRequest(blocks)) as allocation:
                # Hashing a long prompt would hold up the other handoffs.
                job = await asyncio.to_thread(self._job, order, allocation.blocks, arrived_s)
                async with aclosing(self.steps.submit(job, allocation)) as updates:
                    async for announcement in updates:
                        self.membership.changed.set()
                        yield announcement
                self.deepener.consider(job)
                if self.disk is not None:
                    self.disk.save(job)

    def _job(self, order: pb.Order, blocks: Sequence[int], arrived_s: float) -> PrefillJob:
        size, tokens = self.setup.block_size, list(order.tokens)
        recipe = self.setup.profile.recipes[order.recipe]
        deep_tokens = order.deep_tokens if order.HasField("deep_tokens") else None
        has_state = self.setup.spec.recurrence is not None
        snapshots = snapshot_positions(len(tokens), size) if has_state else ()
        state = RecurrentState(marks={position: {} for position in snapshots})
        keep = [to_range(span) for span in order.keep]
        images = PromptImages({start: tile.pixels for tile in order.tiles for start in tile.starts})
        prompt = Prompt(
            tokens, blocks, recipe, keep, state=state, images=images, adapter=order.scope.adapter
        )
        return PrefillJob(
            prompt,
            under(recipe, chain(order.scope.root, tokens, size), len(tokens), size),
            owner_of(order.scope, self.setup.ranks("prefill")),
            0 if has_state else prompt.deep_tokens(size, deep_tokens),
            arrived_s,
        )

    async def _trial(self, count: int) -> AsyncGenerator[pb.Announcement]:
        """Announces any blocks, to time a link. The reader discards them, so none is allocated."""
        total = self.pool.manager.total
        extent = pb.Extent(indexes=range(count), blocks=[index % total for index in range(count)])
        yield pb.Announcement(extents=[extent], summary=Report(), pool_blocks=total)
