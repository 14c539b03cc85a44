"""A job that loops, grows or crashes ends only its own process, and no process is left behind."""

import asyncio
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import psutil
import pytest

from shoal.services.infra.errors import InvalidRequestError
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.pool import SandboxPool
from support.processes import alive, facts, user_s
from support.services import wait_until

SMALL = SandboxBudget(0.2, 128 * MIB, "field: reading it", "send less")
ENDLESS = replace(SMALL, cpu_s=600)
PID = partial(eval, "__import__('os').getpid()")
SPIN = "sum(range(10**15))"  # in native code, which never lets go of the interpreter


@pytest.fixture
def pool():
    with closing(SandboxPool(dict)) as opened:
        yield opened


def run(pool, job, budget=SMALL):
    return asyncio.run(pool.run("tenant", job, budget))


def process_of(pool):
    return psutil.Process(run(pool, PID))


@pytest.mark.parametrize(
    "code", [SPIN, "bytes(2**28)", "__import__('os').abort()"], ids=["time", "memory", "crash"]
)
def test_a_job_past_its_budget_is_refused_and_the_next_is_served(pool, code):
    process = process_of(pool)
    with pytest.raises(InvalidRequestError) as caught:
        run(pool, partial(eval, code))
    assert str(caught.value) == (
        "field: reading it takes more than its budget of 0.2 s of processor time and 128 MiB of "
        "memory; send less"
    )
    wait_until(lambda: not alive([process]))
    assert run(pool, partial(eval, "1 + 1")) == 2


def test_waiting_is_not_charged_and_each_job_has_a_budget_of_its_own(pool):
    process = process_of(pool)
    run(pool, partial(exec, "import time; time.sleep(0.3)"))
    busy = "end = time.process_time() + 0.1\nwhile time.process_time() < end: pass"
    for _ in range(3):
        run(pool, partial(exec, busy))
    assert process_of(pool) == process


def test_a_bug_in_a_job_is_not_blamed_on_the_client(pool):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(pool, partial(eval, "1 / 0"))


def test_a_process_that_has_grown_gives_its_memory_back(pool):
    process = process_of(pool)
    run(pool, partial(exec, "kept = b'a' * 2**26"))
    wait_until(lambda: not alive([process]))


def test_a_job_ends_with_its_request(pool):
    process = process_of(pool)

    async def leave():
        job = asyncio.create_task(pool.run("tenant", partial(eval, SPIN), ENDLESS))
        await asyncio.to_thread(wait_until, lambda: process.cpu_times().user > 0.05)
        job.cancel()

    asyncio.run(leave())
    wait_until(lambda: not alive([process]))


def test_processes_that_died_at_rest_are_replaced(pool):
    process = process_of(pool)
    both = [process.parent(), process]
    for one in both:
        one.kill()
    wait_until(lambda: not alive(both))
    assert process_of(pool).parent() not in both


def test_closing_the_pool_ends_its_processes(pool):
    process = process_of(pool)
    both = [process.parent(), process]
    pool.close()
    wait_until(lambda: not alive(both))


def test_a_busy_job_dies_with_a_parent_that_is_killed():
    program = f"""
import asyncio, functools
from shoal.services.infra.sandbox.budget import SandboxBudget
from shoal.services.infra.sandbox.pool import SandboxPool
job = functools.partial(eval, {SPIN!r})
asyncio.run(SandboxPool(dict).run("", job, SandboxBudget(60, 2**27, "", "")))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-P", "-c", program], env=environment) as parent:
        family = partial(psutil.Process(parent.pid).children, recursive=True)
        try:
            wait_until(lambda: any(cpu_s > 0.05 for cpu_s in facts(family()[1:], user_s).values()))
            processes = family()
        finally:
            parent.kill()
    wait_until(lambda: not alive(processes))
