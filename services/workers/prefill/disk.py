"""A prefill worker's use of the disk cache, which lies below its tiers."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.disk_cache import DiskCache
from shoal.services.kv_cache.keys import Key, chain, reusable_blocks, under
from shoal.services.kv_cache.prefix_cache import PrefixCache
from shoal.services.workers.common.opening import open_disk_cache
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.wire import owner_of
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.runner import PrefillRunner


@dataclass(frozen=True)
class TierMemory:
    """A `MemoryCache` of the tiers. It copies between steps, since only their thread may."""

    cache: PrefixCache
    page_bytes: int
    steps: StepLoop[PrefillJob, pb.Announcement]

    def has(self, key: Key) -> bool:
        return self.cache.look_up(key) is not None

    async def copy_out(self, keys: Sequence[Key], span: range) -> Sequence[Tensor]:
        blocks: dict[int, Tensor] = {}

        def collect(indexes: Sequence[int], pages: Tensor) -> None:
            blocks.update(zip(indexes, pages, strict=True))

        def copy() -> int:
            count = self.cache.load(keys[span.start : span.stop], collect).result()
            self.cache.mark_used(keys)  # or the batch would outlast the blocks before it
            return count

        return [blocks[index] for index in range(await self.steps.between_steps(copy))]

    async def copy_in(self, keys: Sequence[Key], start: int, words: Tensor, owner: Owner) -> None:
        pages = words.view(len(words), -1, self.page_bytes // words.itemsize)

        def read(indexes: Sequence[int]) -> Tensor:
            return pages[list(indexes)]

        def copy() -> None:
            self.cache.store(keys[start:], pages.shape[1], owner, read, keys[:start]).result()

        await self.steps.between_steps(copy)


@dataclass(frozen=True)
class PrefillDisk:
    """Loads the prefixes of orders, and saves those of finished jobs."""

    setup: WorkerSetup
    cache: DiskCache
    meters: Mapping[str, Speedometer]  # by pace

    async def load(self, order: pb.Order) -> None:
        """Brings the order's prefix into the tiers, where the core will find it."""
        recipe, size = self.setup.profile.recipes[order.recipe], self.setup.block_size
        layers, speed = recipe.split or self.setup.spec.layers, self.meters[recipe.pace].speed

        def hash_keys() -> list[Key]:
            tokens = list(order.tokens)
            digests = under(recipe, chain(order.scope.root, tokens, size), len(tokens), size)
            return [(recipe.form, d) for d in digests[: reusable_blocks(len(tokens), size)]]

        def computing_s(blocks: range) -> float:
            return layers * speed.span_s(blocks.start * size, blocks.stop * size)

        await self.cache.load(
            await asyncio.to_thread(hash_keys), owner_of(order.scope), computing_s
        )

    def save(self, job: PrefillJob) -> None:
        self.cache.save(job.keys(0, len(job.digests)))


def open_prefill_disk(
    setup: WorkerSetup, runner: PrefillRunner, steps: StepLoop[PrefillJob, pb.Announcement]
) -> PrefillDisk | None:
    """Returns the worker's disk cache, or None if the service has none."""
    if setup.disk is None:
        return None
    prompts, page_bytes = runner.prompt_cache, runner.prompt_cache.cache.page_bytes
    sizes = {r.form: prompts.stored_pages(r) * page_bytes for r in setup.profile.recipes.values()}
    memory = TierMemory(prompts.prefix_cache, page_bytes, steps)
    cache = open_disk_cache(setup, sizes, prompts.prefix_cache.catalog, memory)
    return PrefillDisk(setup, cache, runner.meters)
