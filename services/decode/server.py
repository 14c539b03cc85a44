"""Puts a decode worker together."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services import rpc
from shoal.services.decode.attempt import Attempt, Machinery
from shoal.services.decode.caching import DecodeCache
from shoal.services.decode.grammar import Grammars
from shoal.services.decode.handoff import Handoffs
from shoal.services.decode.links import Links
from shoal.services.decode.servicer import DecodeServicer
from shoal.services.decode.steps import DecodeStep
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.checkpoint import find_weights
from shoal.services.engine.decoder import Decoder, Feed
from shoal.services.engine.graphs import DecodeGraphs
from shoal.services.engine.model import Model
from shoal.services.engine.overfill import load_narrow
from shoal.services.engine.sampling import Sampling
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.blocks import blocks_for
from shoal.services.scheduler.holds import Hold, Need
from shoal.services.scheduler.shelf import Shelf
from shoal.services.tracing import open_tracer
from shoal.services.transfer.endpoint import Endpoint
from shoal.services.worker.catalog import Catalog
from shoal.services.worker.membership import Presence, Worker, WorkerServicer, health_of
from shoal.services.worker.pool import BlockPool
from shoal.services.worker.setup import WorkerSetup, checked_weights, open_engine, open_host_tier
from shoal.services.worker.speed import Speedometer
from shoal.services.worker.steps import StepLoop
from shoal.services.worker.timer import StepTimer

_TRIAL_TOKENS = {"cpu": 512, "cuda": 4096}  # of cache, for timing links


@asynccontextmanager
async def serve_decode(setup: WorkerSetup, host: str, port: int = 0) -> AsyncIterator[Worker]:
    """Loads the model and listens."""
    spare = blocks_for(_TRIAL_TOKENS[setup.device], setup.block_size)
    loader, cache = open_engine(setup, "decode", spare)
    decoder = full = Decoder(Model(loader, loader.device.kernels.linear, cache), loader.head())
    if narrow := setup.decode_model:
        weights = checked_weights(narrow.source, narrow.spec, narrow.fingerprint, "decode")
        decoder = load_narrow(weights, narrow.spec, full.model)
    decoder.step([Feed([0], 0, [0], Sampling(1.0, 0.5))])  # compiles the kernels for single rows
    graphs = None
    if loader.device.kernels.plan_singles is not None and not setup.spec.recurrence:
        graphs = DecodeGraphs(decoder, setup.max_batch, setup.context)
    meter = Speedometer(full.model, setup.chunk_tokens, setup.context)
    timer = StepTimer(setup.stand_in)
    step = DecodeStep(decoder, meter, timer, setup.chunk_tokens, setup.max_batch, graphs, full)
    steps = StepLoop(step, loader.device.synchronize, timer, step.running)
    catalog = Catalog()
    presence = Presence(catalog, {EXACT.pace: meter}, timer)
    pool = BlockPool(Shelf(cache.blocks - spare, cache.block_bytes, catalog.notice))
    host_tier = None if setup.spec.recurrence else open_host_tier(setup, cache, catalog)
    cached = DecodeCache(cache, pool, host_tier)
    handoffs = Handoffs(cache, setup.network.heartbeat_timeout_s, setup.max_link_bytes_per_s)
    endpoint = Endpoint(cache.as_bytes(), host, setup.transport)
    scratch = _last_blocks(cache, spare)
    links = Links(setup, presence, endpoint, handoffs, scratch, full.model, meter)

    server, address = setup.network.listen(host, port)
    folder, vocabulary = find_weights(setup.model), setup.spec.vocabulary
    grammars = Grammars(folder, vocabulary, setup.end_tokens, setup.max_batch)
    machinery = Machinery(setup, full.model, cached, steps, links, handoffs, grammars)

    def answering(request: pb.DecodeRequest, timeout_s: float) -> AsyncGenerator[pb.Token]:
        return Attempt(machinery, request, timeout_s).tokens()

    status = WorkerServicer(
        setup, presence, pool, cached.used_bytes, pool.shelf.total * cache.block_bytes
    )
    stubs.add_WorkerServicer_to_server(status, server)
    async with open_tracer("decode", setup.network.otlp_endpoint) as tracer:
        stubs.add_DecodeServicer_to_server(DecodeServicer(presence, answering, tracer), server)
        try:
            async with rpc.running(server, steps.run()) as loops_run:
                capacity = pool.shelf.total * setup.block_size
                health = health_of(loops_run, steps, setup)
                yield Worker("decode", address, capacity, presence, health, links.meet)
        finally:
            await links.close()


def _last_blocks(cache: PagedCache, count: int) -> Hold:
    """Those beyond the pool."""
    shelf = Shelf(cache.blocks, cache.block_bytes, lambda key, change: None)
    shelf.take(cache.blocks - count)
    return Hold(shelf, Need(count), lambda: None)
