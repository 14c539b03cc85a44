"""The prefill worker's server. It computes a prompt's blocks and lends them to the reader."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, aclosing, asynccontextmanager
from functools import partial

import grpc

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.state import RecurrentState
from shoal.services.infra import rpc
from shoal.services.infra.errors import UnavailableError
from shoal.services.infra.tracing import Tracer, open_tracer
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.keys import chain, under
from shoal.services.kv_cache.store import PageStore
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint
from shoal.services.kv_cache.transfer.head_shards import as_cells
from shoal.services.recipes.prompt import Prompt
from shoal.services.workers.common.membership import Membership, Worker, WorkerServicer, health_of
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.ranks import Launch, Leadership, leading
from shoal.services.workers.common.setup import WorkerSetup, owner_of
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.prefill.assembly import assemble
from shoal.services.workers.prefill.core import PrefillCore
from shoal.services.workers.prefill.deepening import Deepener
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.ranks import SharedRunner, being_read, prepare_follower
from shoal.services.workers.prefill.runner import PrefillRunner
from shoal.services.workers.prefill.snapshots import snapshot_positions
from shoal.services.workers.prefill.steps import PrefillStep


class PrefillServicer(stubs.PrefillServicer):
    def __init__(
        self,
        setup: WorkerSetup,
        presence: Membership,
        pool: BlockPool,
        steps: StepLoop[PrefillJob, pb.Announcement],
        deepener: Deepener,
        lending: Callable[[], AbstractContextManager[None]],
        tracer: Tracer,
    ) -> None:
        self._tracer = tracer
        self._setup = setup
        self._presence = presence
        self._pool = pool
        self._steps = steps
        self._deepener = deepener
        self._lending = lending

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
                with self._lending():
                    await self._lend(announcement, context)
        await context.write(pb.Announcement())

    def _require_name(self, name: str) -> None:
        if name != self._presence.name:
            raise UnavailableError("the prefill worker at this address has been replaced")

    async def _lend(self, message: pb.Announcement, context: rpc.Context) -> None:
        """Returns once the blocks have been read. A reader that is slow must say so in time."""
        while True:
            try:
                async with asyncio.timeout(self._setup.network.heartbeat_timeout_s):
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
        """The blocks stay held until the caller comes back after the last announcement."""
        arrived_s, size, tokens = time.monotonic(), self._setup.block_size, order.tokens
        with (
            self._tracer.span("prefill", order.trace) as span,
            self._presence.serving(order.share),
            self._deepener.giving_way(),
        ):
            span.note(recipe=order.recipe, prompt_tokens=len(tokens))
            blocks = blocks_for(len(tokens), size) + self._setup.state_blocks
            async with self._pool.allocate(AllocationRequest(blocks)) as allocation:
                # Hashing a long prompt would hold up the other handoffs.
                job = await asyncio.to_thread(self._job, order, allocation.blocks, arrived_s)
                async with aclosing(self._steps.submit(job, allocation)) as updates:
                    async for announcement in updates:
                        self._presence.changed.set()
                        yield announcement
                self._deepener.consider(job)

    def _job(self, order: pb.Order, blocks: Sequence[int], arrived_s: float) -> PrefillJob:
        size, tokens = self._setup.block_size, list(order.tokens)
        recipe = self._setup.profile.recipes[order.recipe]
        deep_tokens = order.deep_tokens if order.HasField("deep_tokens") else None
        has_state = self._setup.spec.recurrence is not None
        state = RecurrentState(
            marks={at: {} for at in snapshot_positions(len(tokens), size) if has_state}
        )
        keep = [range(span.start, span.end) for span in order.keep]
        pictures = PromptImages({at: tile.pixels for tile in order.tiles for at in tile.starts})
        return PrefillJob(
            Prompt(tokens, blocks, recipe, keep, state=state, pictures=pictures),
            under(recipe, chain(order.scope.root, tokens, size), len(tokens), size),
            owner_of(order.scope, self._setup.ranks("prefill")),
            deep_tokens if recipe.deepens and not has_state else 0,
            arrived_s,
        )

    async def _trial(self, count: int) -> AsyncGenerator[pb.Announcement]:
        """What a trial reads is thrown away, so it needs no hold and never queues."""
        blocks = [index % self._pool.manager.total for index in range(count)]
        extent = pb.Extent(indexes=range(count), blocks=blocks)
        yield pb.Announcement(
            extents=[extent], summary=Report(), pool_blocks=self._pool.manager.total
        )


@asynccontextmanager
async def serve_prefill(
    setup: WorkerSetup, host: str, port: int = 0, launch: Launch | None = None
) -> AsyncIterator[Worker]:
    """Loads the model and listens. A worker of several ranks needs `launch`."""
    async with (
        leading(setup, "prefill", prepare_follower, launch) as ranks,
        open_tracer("prefill", setup.network.otlp_endpoint) as tracer,
    ):
        catalog = KeyCatalog()
        runner = assemble(setup, ranks.group, catalog)
        cache, store = runner.cached.cache, runner.cached.store
        endpoint = TransferEndpoint(
            as_cells(cache, setup.cells.in_prefill_page), host, setup.transport
        )
        ranks.meet()
        endpoint.followers = [follower.address for follower in ranks.followers]
        steps = _step_loop(setup, runner, ranks)
        pool = BlockPool(BlockManager(cache.blocks, cache.block_bytes, catalog.notice))
        deepener = Deepener(setup.block_size, pool, steps)
        presence = Membership(catalog, runner.meters, runner.timer)

        server, address = setup.network.listen(host, port)
        stubs.add_TransferServicer_to_server(endpoint, server)
        sizes = partial(_stored_bytes, store), store.size_bytes + cache.blocks * cache.block_bytes
        status = WorkerServicer(setup, presence, pool, *sizes, ranks.pids)
        stubs.add_WorkerServicer_to_server(status, server)
        lending = partial(being_read, endpoint, ranks.followers)
        servicer = PrefillServicer(setup, presence, pool, steps, deepener, lending, tracer)
        stubs.add_PrefillServicer_to_server(servicer, server)
        loops = steps.run(), deepener.run(), endpoint.answer_reads(), ranks.watch()
        async with rpc.running(server, *loops) as loops_run:
            capacity = cache.blocks * setup.block_size
            yield Worker("prefill", address, capacity, presence, health_of(loops_run, steps, setup))


def _step_loop(
    setup: WorkerSetup, runner: PrefillRunner, ranks: Leadership
) -> StepLoop[PrefillJob, pb.Announcement]:
    core = PrefillCore(
        runner.cached.store.entry,
        setup.block_size,
        setup.chunk_tokens,
        setup.deepen_after_hits,
        is_recurrent=setup.spec.recurrence is not None,
    )
    shared = SharedRunner(runner, ranks.group, list(setup.profile.recipes.values()))
    step = PrefillStep(core, shared.lead if ranks.followers else runner.execute)
    device = next(iter(runner.prefiller.models.values())).device
    return StepLoop(step, partial(ranks.check, device.synchronize), runner.timer)


def _stored_bytes(store: PageStore) -> tuple[int, int]:
    return store.used_bytes, store.below.used_bytes if store.below else 0
