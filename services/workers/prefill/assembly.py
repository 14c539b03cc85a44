"""Puts together what computes on a prefill worker. Every rank of one has all of it."""

from shoal.services.engine.layers.vision_encoder import PromptImages, VisionEncoder
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.weights.checkpoint import find_weights
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.store import PageStore
from shoal.services.recipes.fill import maps_of_rank
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.workers.common.opening import open_engine, open_host_tier
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.prefill.announcing import Announcer
from shoal.services.workers.prefill.caching import PromptCache
from shoal.services.workers.prefill.runner import PrefillRunner
from shoal.services.workers.prefill.snapshots import Snapshots

_WARM_UP_TOKENS = {"cpu": 96, "cuda": 1024}  # on a GPU, enough to reach the repair's kernels


def assemble(setup: WorkerSetup, group: ProcessGroup, catalog: KeyCatalog) -> PrefillRunner:
    setup = setup.agreed_by(group)
    loader, cache = open_engine(setup, "prefill", group)
    maps = maps_of_rank(setup.profile.maps, setup.spec, group)
    encoder = None
    if vision := setup.spec.vision:
        encoder = VisionEncoder(find_weights(setup.model), loader.device, setup.threads)
        encoder.encode(PromptImages({0: bytes(3 * vision.side**2)}), [0])
    prefiller = load_prefiller(loader, cache, setup.profile.recipes.values(), maps, encoder=encoder)
    group.wait_for_all()  # on the host, which notices a rank that could not load
    _warm_up(prefiller, setup)
    paces = {recipe.pace: recipe.precision for recipe in setup.profile.recipes.values()}
    meters = {
        pace: Speedometer(prefiller.models[precision], setup.chunk_tokens, setup.context)
        for pace, precision in paces.items()
    }
    store_bytes = (setup.cache_blocks("prefill") - cache.blocks) * cache.block_bytes
    host_tier = open_host_tier(setup, "prefill", cache, catalog)
    store = PageStore(store_bytes, cache.page_bytes, loader.device.place, catalog, host_tier)
    snapshots = Snapshots(setup.spec, cache, store) if setup.spec.recurrence else None
    cached = PromptCache(prefiller, cache, store, snapshots)
    announcer = Announcer(cached, setup.cells)
    return PrefillRunner(prefiller, cached, announcer, meters, StepTimer(setup.stand_in))


def _warm_up(prefiller: Prefiller, setup: WorkerSetup) -> None:
    """Compiles each recipe's kernels now, and shows up a broken one before any request."""
    tokens = [0] * min(_WARM_UP_TOKENS[setup.device], setup.context)
    blocks = range(blocks_for(len(tokens), setup.block_size))
    for recipe in setup.profile.recipes.values():
        prefiller.run(Prompt(tokens, blocks, recipe), setup.chunk_tokens)
