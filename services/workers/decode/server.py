"""Puts a decode worker together."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs
from shoal.services.engine.overfill import load_narrow
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.weights.checkpoint import find_weights
from shoal.services.infra import rpc
from shoal.services.infra.tracing import open_tracer
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.recipes.recipe import EXACT
from shoal.services.recipes.seams import run_repairs
from shoal.services.workers.common.membership import Membership, Worker, WorkerServicer, health_of
from shoal.services.workers.common.opening import checked_weights, open_host_tier
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.ranks import Launch, Leadership, leading
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.attempt import Attempt, DecodeWorker
from shoal.services.workers.decode.audit import Auditor, Replayer
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.filling import SeamFiller
from shoal.services.workers.decode.grammar import Grammars
from shoal.services.workers.decode.handoff import Handoffs
from shoal.services.workers.decode.links import Links
from shoal.services.workers.decode.ranks import lead, lead_repairs, open_part, prepare_follower
from shoal.services.workers.decode.runner import DecodeRunner
from shoal.services.workers.decode.servicer import DecodeServicer
from shoal.services.workers.decode.steps import DecodeStep


@asynccontextmanager
async def serve_decode(
    setup: WorkerSetup, host: str, port: int = 0, launch: Launch | None = None
) -> AsyncIterator[Worker]:
    """Loads the model and listens. A worker of several ranks needs `launch`."""
    async with (
        leading(setup, "decode", prepare_follower, launch) as ranks,
        _serving(setup, ranks, host, port) as worker,
    ):
        yield worker


@asynccontextmanager
async def _serving(
    setup: WorkerSetup, ranks: Leadership, host: str, port: int
) -> AsyncIterator[Worker]:
    loader, model, meter, receivers = open_part(setup, ranks.group, host)
    ranks.meet()
    cache, spare, timer = model.cache, setup.trial_blocks, StepTimer(setup.stand_in)
    # Graphs know nothing of other ranks, or of recurrent state.
    is_plain = not (ranks.followers or setup.spec.recurrence)
    decoder = full = Decoder(model, loader.head(), lead if ranks.followers else None)
    if narrow := setup.decode_model:
        weights = checked_weights(narrow.source, narrow.spec, narrow.fingerprint, "decode")
        decoder = load_narrow(weights, narrow.spec, model)
    # The first step compiles the kernels for single rows.
    decoder.step([SequenceChunk([0], 0, [0], SamplingParams(1.0, 0.5))])
    graphs = None
    if is_plain and loader.device.kernels.plan_singles is not None:
        graphs = DecodeGraphs(decoder, setup.max_batch, setup.context)
    core = DecodeCore(
        setup.spec.layers,
        setup.block_size,
        setup.chunk_tokens,
        setup.max_batch,
        setup.speculative_tokens,
        can_run_ahead=graphs is not None,
    )
    runner = DecodeRunner(decoder, full, lead_repairs if ranks.followers else run_repairs, graphs)
    step = DecodeStep(core, runner, meter, timer)
    steps = StepLoop(step, partial(ranks.check, loader.device.synchronize), timer, step.running)
    catalog = KeyCatalog()
    presence = Membership(catalog, {EXACT.pace: meter}, timer)
    presence.speculation = lambda: (core.drafted_tokens, core.accepted_tokens)
    pool = BlockPool(BlockManager(cache.blocks - spare, cache.block_bytes, catalog.notice))
    cached = DecodeCache(cache, pool, open_host_tier(setup, "decode", cache, catalog))
    lease_s = setup.network.heartbeat_timeout_s
    filler = SeamFiller(loader, model, setup.profile, meter.measured)
    handoffs = Handoffs(cache, filler, ranks.group.size, lease_s, setup.max_link_bytes_per_s)
    scratch = _last_blocks(cache, spare)
    links = Links(setup, presence, receivers, ranks.followers, handoffs, scratch, model, meter)

    server, address = setup.network.listen(host, port)
    folder, vocabulary = find_weights(setup.model), setup.spec.vocabulary
    grammars = Grammars(folder, vocabulary, setup.end_tokens, setup.max_batch)
    replayer = Replayer(full, decoder)
    auditor = Auditor(
        setup.audit_share, setup.chunk_tokens, replayer, cached, steps, presence.audits
    )
    parts = DecodeWorker(setup, model, cached, steps, links, handoffs, grammars, auditor)

    async def answering(request: pb.DecodeRequest, timeout_s: float) -> AsyncGenerator[pb.Token]:
        with auditor.giving_way():
            async with aclosing(Attempt(parts, request, timeout_s).tokens()) as tokens:
                async for token in tokens:
                    yield token

    status = WorkerServicer(
        setup, presence, pool, cached.used_bytes, pool.manager.total * cache.block_bytes, ranks.pids
    )
    stubs.add_WorkerServicer_to_server(status, server)
    async with open_tracer("decode", setup.network.otlp_endpoint) as tracer:
        stubs.add_DecodeServicer_to_server(DecodeServicer(presence, answering, tracer), server)
        try:
            async with rpc.running(server, steps.run(), auditor.run(), ranks.watch()) as loops_run:
                capacity = pool.manager.total * setup.block_size
                health = health_of(loops_run, steps, setup)
                yield Worker("decode", address, capacity, presence, health, links.meet)
        finally:
            grammars.close()
            await links.close()


def _last_blocks(cache: PagedCache, count: int) -> Allocation:
    """Those beyond the pool."""
    manager = BlockManager(cache.blocks, cache.block_bytes, lambda key, change: None)
    manager.take(cache.blocks - count)
    return Allocation(manager, AllocationRequest(count), lambda: None)
