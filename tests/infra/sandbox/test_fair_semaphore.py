import asyncio

from shoal.services.infra.sandbox.fair_semaphore import FairSemaphore


class Jobs:
    """Each is named by its tenant's letter and a number, and runs until it is ended."""

    def __init__(self, usual):
        self.running, self._turns, self._tasks = [], FairSemaphore(usual), {}

    async def start(self, *names):
        self._tasks |= {name: asyncio.create_task(self._run(name)) for name in names}
        await self._settle()

    async def end(self, *names):
        for name in names:
            self._tasks[name].cancel()
        await self._settle()

    async def _run(self, name):
        async with self._turns.turn(name[0]):
            self.running.append(name)
            try:
                await asyncio.Future()
            finally:
                self.running.remove(name)

    async def _settle(self):
        for _ in range(5):
            await asyncio.sleep(0)


def test_a_tenant_does_not_wait_behind_anothers_backlog():
    async def check():
        jobs = Jobs(usual=2)
        await jobs.start("a1", "a2", "a3", "a4", "b1", "b2")
        assert jobs.running == ["a1", "a2", "b1"]
        await jobs.end("b1")
        assert jobs.running == ["a1", "a2", "b2"]
        await jobs.end("a1", "b2")
        assert jobs.running == ["a2", "a3"]

    asyncio.run(check())


def test_when_every_place_is_taken_tenants_get_them_in_turn():
    async def check():
        jobs = Jobs(usual=1)
        await jobs.start("w1", "x1", "y1", "z1", "a1", "a2", "b1", "c1")
        assert jobs.running == ["w1", "x1", "y1", "z1"]
        for ended, next_up in (("z1", "a1"), ("a1", "b1"), ("b1", "c1"), ("c1", "a2")):
            await jobs.end(ended)
            assert jobs.running == ["w1", "x1", "y1", next_up]

    asyncio.run(check())


def test_leaving_the_queue_neither_takes_a_place_nor_frees_one():
    async def check():
        jobs = Jobs(usual=1)
        await jobs.start("a1", "a2", "a3", "a4", "a5")
        await jobs.end("a2")
        assert jobs.running == ["a1"]
        await jobs.end("a1", "a3")
        assert jobs.running == ["a4"]

    asyncio.run(check())
