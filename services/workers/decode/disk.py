"""A decode worker's use of the disk cache, which keeps only its exact blocks."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.cache import PagedCache
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.disk_cache import DiskCache
from shoal.services.kv_cache.keys import Key
from shoal.services.kv_cache.prefix_cache import PrefixCache
from shoal.services.kv_cache.threads import CopyThread
from shoal.services.recipes.recipe import EXACT
from shoal.services.workers.common.opening import open_disk_cache
from shoal.services.workers.common.pool import pinned_until_done
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.decode.attempt import Attempt
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.reuse import PrefixReuse


class PoolMemory:
    """A `MemoryCache` of the pool. It copies on a thread of its own, beside the steps."""

    def __init__(self, paged: PagedCache, cache: DecodeCache, prefix_cache: PrefixCache) -> None:
        self._paged = paged
        self._layers = range(len(paged.layers))
        self._cache = cache
        self._prefix_cache = prefix_cache
        self._thread = CopyThread("disk cache", paged.layers.device)

    def has(self, key: Key) -> bool:
        return self._prefix_cache.look_up(key) is not None

    async def copy_out(self, keys: Sequence[Key], span: range) -> Sequence[Tensor]:
        """Pins nothing, so that no request waits. It drops what was evicted during the copy."""
        entries = self._cache.manager.entries
        blocks = [entries[k] for k in takewhile(entries.__contains__, keys[span.start : span.stop])]
        if not blocks:
            return []
        slots = [block.slots[0] for block in blocks]
        copy = self._thread.submit(lambda: self._paged.read(slots, self._layers).cpu())
        pages = await asyncio.wrap_future(copy)
        intact = takewhile(lambda block: entries.get(block.key) is block, blocks)
        return [pages[index] for index, _ in enumerate(intact)]

    async def copy_in(self, keys: Sequence[Key], start: int, words: Tensor, owner: Owner) -> None:
        async with self._cache.allocate(AllocationRequest(len(keys), keys), owner) as allocation:
            hits = allocation.hits
            if start <= hits < len(keys):
                pages = words.view(len(words), len(self._layers), -1)[hits - start :]
                blocks = allocation.blocks[hits:]
                copy = self._thread.submit(lambda: self._paged.write(blocks, self._layers, pages))
                await pinned_until_done(allocation, asyncio.wrap_future(copy))
                self._cache.publish(allocation, keys[hits:], hits, owner)


@dataclass(frozen=True)
class DecodeDisk:
    """Loads the prefixes of the prompts that this worker can finish, and saves exact answers."""

    setup: WorkerSetup
    cache: DiskCache
    meter: Speedometer

    async def load(self, attempt: Attempt) -> pb.DecodeRequest | None:
        """Brings the attempt's exact prefix into the pool, unless a prefill worker is to do so.

        If that makes a planned handoff needless, it returns the request to serve in its place: an
        exact one, as the scheduler would have made it had the blocks been in memory.
        """
        keys, size = [(EXACT.form, d) for d in attempt.keys.reusable], self.setup.block_size

        def computing_s(blocks: range) -> float:
            layer_s = self.meter.speed.span_s(blocks.start * size, blocks.stop * size)
            return self.setup.spec.layers * layer_s

        if attempt.order is None:
            if attempt.layout.recipe.form == EXACT.form:  # or else it has warm blocks to go on from
                await self.cache.load(keys, attempt.keys.owner, computing_s)
            return None
        span = self.cache.loadable(keys)
        if not (span and self._could_finish(attempt, span.stop)):
            return None
        await self.cache.load(keys, attempt.keys.owner, computing_s)
        if not self._could_finish(attempt, self.cache.in_memory(keys)):
            return None
        request = pb.DecodeRequest()
        request.CopyFrom(attempt.request)
        request.placement.ClearField("prefill")
        request.placement.recipe = "exact"
        return request

    def save(self, prefix: PrefixReuse) -> None:
        self.cache.save(prefix.exact_keys())

    def _could_finish(self, attempt: Attempt, blocks: int) -> bool:
        """Says whether so many exact blocks would make a handoff needless."""
        request, setup = attempt.request, self.setup
        keeps_recipe = request.deterministic or request.answer
        if request.tiles or (keeps_recipe and attempt.layout.recipe.form != EXACT.form):
            return False
        is_short = len(request.tokens) - blocks * setup.block_size <= setup.short_prompt_tokens
        return is_short and blocks > 0 and not setup.spec.window


def open_decode_disk(
    setup: WorkerSetup,
    paged: PagedCache,
    cache: DecodeCache,
    prefix_cache: PrefixCache,
    meter: Speedometer,
) -> DecodeDisk | None:
    """Returns the worker's disk cache, or None if the service has none."""
    if setup.disk is None:
        return None
    sizes = {EXACT.form: len(paged.layers) * paged.page_bytes}
    memory = PoolMemory(paged, cache, prefix_cache)
    return DecodeDisk(setup, open_disk_cache(setup, sizes, prefix_cache.catalog, memory), meter)
