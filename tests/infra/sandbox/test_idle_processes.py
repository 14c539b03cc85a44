import asyncio
from contextlib import closing
from functools import partial

import psutil

from shoal.services.infra.sandbox import pool
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from support.processes import alive
from support.services import wait_until

BUDGET = SandboxBudget(10, 128 * MIB, "field: reading it", "send less")
PID = partial(eval, "__import__('os').getpid()")


def test_an_unused_process_is_ended_and_the_next_job_gets_another(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_S", 0.01)

    async def check():
        with closing(pool.SandboxPool(dict)) as sandboxes:
            first = psutil.Process(await sandboxes.run("tenant", PID, BUDGET))
            await asyncio.to_thread(wait_until, lambda: not alive([first]))
            assert await sandboxes.run("tenant", PID, BUDGET) != first.pid

    asyncio.run(check())
