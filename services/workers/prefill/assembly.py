"""Loads the parts of a prefill worker that compute. Every rank has all of them."""

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.layers.vision_encoder import PromptImages, VisionEncoder
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.weights.checkpoint import find_weights
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.transfer.endpoint import TransferEndpoint
from shoal.services.kv_cache.transfer.head_shards import as_shards
from shoal.services.recipes.fill import maps_of_rank
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.workers.common.opening import open_engine, open_prefix_cache
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.prefill.announcing import Announcer
from shoal.services.workers.prefill.caching import PromptCache
from shoal.services.workers.prefill.runner import PrefillRunner
from shoal.services.workers.prefill.snapshots import Snapshots

_WARM_UP_TOKENS = {"cpu": 96, "cuda": 1024}  # on a GPU, enough to reach the repair's kernels


def load_runner(setup: WorkerSetup, group: ProcessGroup, timer: StepTimer) -> PrefillRunner:
    """Loads this rank's models and caches, warms them up, and measures their speed."""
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
    prefix_cache = open_prefix_cache(setup, "prefill", cache)
    snapshots = Snapshots(setup.spec, cache, prefix_cache) if setup.spec.recurrence else None
    prompt_cache = PromptCache(prefiller, cache, prefix_cache, snapshots)
    return PrefillRunner(prefiller, prompt_cache, Announcer(setup, prefiller), meters, timer)


def open_endpoint(setup: WorkerSetup, cache: PagedCache, host: str) -> TransferEndpoint:
    """Offers this rank's pool for decode workers to read."""
    return TransferEndpoint(
        as_shards(cache, setup.head_shards.in_prefill_page), host, setup.transport
    )


def _warm_up(prefiller: Prefiller, setup: WorkerSetup) -> None:
    """Compiles each recipe's kernels now, and shows up a broken one before any request."""
    tokens = [0] * min(_WARM_UP_TOKENS[setup.device], setup.context)
    blocks = range(blocks_for(len(tokens), setup.block_size))
    for recipe in setup.profile.recipes.values():
        prefiller.run(Prompt(tokens, blocks, recipe), setup.chunk_tokens)
