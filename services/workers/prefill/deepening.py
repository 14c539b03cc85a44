"""While a prefill worker is idle, runs hot prefixes through the upper layers, from their seams."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass

from shoal.proto import worker_pb2 as pb
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.waiting import cancel_all
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import Owner
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.prefill.job import PrefillJob

_MOST_WAITING = 32
_QUIET_S = 0.1  # without a request, before the worker counts as idle


@dataclass(frozen=True)
class _HotPrefix:
    """What is kept of a finished job. It has no tensors, since it may wait for long."""

    tokens: Sequence[int]  # of the whole prompt
    recipe: Recipe
    digests: Sequence[bytes]
    owner: Owner
    hot_tokens: int


class Deepener:
    """Deepens in small steps and caches each, so giving way to a request loses next to nothing."""

    def __init__(
        self, block_size: int, pool: BlockPool, steps: StepLoop[PrefillJob, pb.Announcement]
    ) -> None:
        self._block_size = block_size
        self._pool = pool
        self._steps = steps
        self._hot: dict[Key, _HotPrefix] = {}  # by last block; the latest goes first
        self._requests = 0
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Stops any deepening while a request is in this context."""
        self._requests += 1
        if self._task is not None:
            self._task.cancel()
        try:
            yield
        finally:
            self._requests -= 1
            self._wake.set()

    def consider(self, job: PrefillJob) -> None:
        """Queues the prefix of a finished job, if that is hot and not yet deep."""
        if job.hot_tokens > job.prompt.deep:
            key = job.keys(0, job.hot_tokens // self._block_size)[-1]
            self._hot.pop(key, None)
            self._hot[key] = _HotPrefix(
                job.prompt.tokens, job.prompt.recipe, job.digests, job.owner, job.hot_tokens
            )
            if len(self._hot) > _MOST_WAITING:
                del self._hot[next(iter(self._hot))]

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._hot and not self._requests:
                self._task = asyncio.create_task(self._deepen(next(reversed(self._hot))))
                try:
                    await asyncio.wait([self._task])
                finally:
                    await cancel_all([self._task])

    async def _deepen(self, key: Key) -> None:
        hot = self._hot[key]
        await asyncio.sleep(_QUIET_S)
        with suppress(ShoalError):  # a failed step has been logged
            request = AllocationRequest(hot.hot_tokens // self._block_size)
            async with self._pool.allocate(request) as allocation:
                prompt = Prompt(hot.tokens, allocation.blocks, hot.recipe)
                job = PrefillJob(prompt, hot.digests, hot.owner, hot.hot_tokens, only_deepens=True)
                async with aclosing(self._steps.submit(job, allocation)) as steps:
                    async for _ in steps:
                        pass
        del self._hot[key]
