import asyncio
import threading
from contextlib import aclosing

import pytest

from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.steps import Progress, StepLoop
from shoal.services.workers.common.timer import StepTimer


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def pool_of(blocks):
    return BlockPool(BlockManager(blocks, 1, lambda key, change: None))


def test_a_small_request_passes_a_large_one_but_cannot_keep_it_out():
    async def scenario():
        pool, served = pool_of(10), []

        async def request(name, count):
            async with pool.allocate(AllocationRequest(count)):
                served.append(name)
                await asyncio.Future()

        asked = [("a", 5), ("big", 8), ("small", 2), ("later", 1)]
        tasks = [asyncio.create_task(request(*arguments)) for arguments in asked]
        await settle()
        assert (served, pool.waiting) == (["a", "small"], 2)
        tasks[2].cancel()
        await settle()
        assert served[2:] == ["later"]
        tasks[0].cancel()
        await settle()
        assert (served[3:], pool.pinned) == (["big"], 9)
        for task in tasks:
            task.cancel()
        await settle()
        assert (pool.pinned, pool.waiting) == (0, 0)

    asyncio.run(scenario())


async def updates_of(loop, pool, job):
    async with (
        pool.allocate(AllocationRequest(2)) as allocation,
        aclosing(loop.submit(job, allocation)) as updates,
    ):
        return [update async for update in updates]


def test_a_cancelled_requests_blocks_stay_held_until_its_step_ends():
    started, release = threading.Event(), threading.Event()

    def step(jobs):
        started.set()
        release.wait(30)
        return {job: Progress(job, last=True) for job in jobs}

    async def scenario():
        pool, loop = pool_of(2), StepLoop(step, lambda: None, StepTimer())
        stepping = asyncio.create_task(loop.run())
        request = asyncio.create_task(updates_of(loop, pool, "first"))
        await asyncio.to_thread(started.wait)
        request.cancel()
        await settle()
        assert (request.cancelled(), pool.pinned) == (True, 2)
        release.set()
        assert await updates_of(loop, pool, "second") == ["second"]
        assert pool.pinned == 0
        stepping.cancel()

    asyncio.run(scenario())


def test_a_failed_step_fails_its_requests_and_the_worker_goes_on():
    def step(jobs):
        return {job: Progress(1 / job, last=True) for job in jobs}

    async def scenario():
        pool, loop = pool_of(2), StepLoop(step, lambda: None, StepTimer())
        stepping = asyncio.create_task(loop.run())
        with pytest.raises(ShoalError, match="a step failed: division by zero"):
            await updates_of(loop, pool, 0)
        assert await updates_of(loop, pool, 4) == [0.25]
        stepping.cancel()

    asyncio.run(scenario())


def test_the_loop_ends_if_a_failed_step_has_broken_the_device():
    def fail(*_):
        raise RuntimeError("an illegal memory access was encountered")

    async def scenario():
        loop = StepLoop(fail, fail, StepTimer())
        request = asyncio.create_task(updates_of(loop, pool_of(2), "job"))
        with pytest.raises(RuntimeError, match="illegal memory access"):
            await loop.run()
        request.cancel()

    asyncio.run(scenario())
