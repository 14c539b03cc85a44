"""Puts a decode worker together, and runs its gRPC server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.weights.checkpoint import find_weights
from shoal.services.infra import rpc
from shoal.services.infra.tracing import open_tracer
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.common.membership import Membership, Worker
from shoal.services.workers.common.opening import open_prefix_cache
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.ranks import Launch, leading
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.status import WorkerServicer, health_check
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.assembly import load_leader, load_rank, prepare_follower
from shoal.services.workers.decode.audit import Auditor
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.disk import open_decode_disk
from shoal.services.workers.decode.filling import SeamFiller
from shoal.services.workers.decode.grammar import Grammars
from shoal.services.workers.decode.handoff import Handoffs
from shoal.services.workers.decode.links import Links
from shoal.services.workers.decode.preemption import Preemptor
from shoal.services.workers.decode.servicer import DecodeServicer
from shoal.services.workers.decode.steps import DecodeStep
from shoal.services.workers.decode.worker import DecodeWorker


@asynccontextmanager
async def serve_decode(
    setup: WorkerSetup, host: str, port: int = 0, launch: Launch | None = None
) -> AsyncIterator[Worker]:
    """Loads the model and listens. A worker of several ranks needs `launch`."""
    async with (
        leading(setup, "decode", prepare_follower, launch) as ranks,
        open_tracer("decode", setup.network.otlp_endpoint) as tracer,
    ):
        setup, timer = setup.agreed_by(ranks.group, "decode"), StepTimer(setup.stand_in)
        rank = load_rank(setup, ranks.group, host)
        ranks.connect_followers()
        model, meter = rank.model, rank.meter
        core, runner, replayer = load_leader(setup, rank)
        step = DecodeStep(core, runner, meter, timer)
        steps = StepLoop(step, partial(ranks.check, model.device.synchronize), timer, step.running)

        prefix_cache = open_prefix_cache(setup, "decode", model.cache)
        pool = BlockPool(prefix_cache.pool)
        cache = DecodeCache(model.cache, pool, prefix_cache)
        disk = open_decode_disk(setup, model.cache, cache, prefix_cache, meter)
        disk_cache = disk.cache if disk else None
        membership = Membership(prefix_cache.catalog, {EXACT.pace: meter}, timer)
        membership.speculation = lambda: (core.drafted_tokens, core.accepted_tokens)

        handoffs = Handoffs(
            SeamFiller(rank.loader, model, setup.profile, meter.measured),
            ranks.group.size * model.cache.page_bytes,
            setup.network.heartbeat_timeout_s,
            setup.max_link_bytes_per_s,
        )
        links = Links(setup, membership, rank, ranks.followers, handoffs)
        folder, vocabulary = find_weights(setup.model), setup.spec.vocabulary
        grammars = Grammars(folder, vocabulary, setup.end_tokens, setup.max_batch)
        auditor = Auditor(
            setup.audit_share, setup.chunk_tokens, replayer, cache, steps, membership.audits
        )
        worker = DecodeWorker(
            setup, model, cache, steps, links, handoffs, grammars, auditor, Preemptor(), disk
        )

        server, address = setup.network.listen(host, port)
        cache_bytes = setup.cache_blocks("decode") * model.cache.block_bytes
        status = WorkerServicer(
            setup, membership, pool, prefix_cache, cache_bytes, ranks.pids, disk_cache
        )
        stubs.add_WorkerServicer_to_server(status, server)
        servicer = DecodeServicer(membership, worker.generate, tracer)
        stubs.add_DecodeServicer_to_server(servicer, server)
        try:
            async with (
                disk_cache.running() if disk_cache else nullcontext(),
                rpc.running(server, steps.run(), auditor.run(), ranks.watch()) as loops_run,
            ):
                capacity = pool.manager.total * setup.block_size
                is_healthy = health_check(loops_run, steps, setup)
                yield Worker(
                    "decode",
                    address,
                    capacity,
                    membership,
                    is_healthy,
                    links.pair_with,
                    setup.max_batch,
                    disk_cache,
                )
        finally:
            grammars.close()
            await links.close()
