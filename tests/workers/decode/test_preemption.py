"""Which request loses its blocks when a decode worker's pool runs out."""

import asyncio
from functools import partial

import pytest

from shoal.services.infra.errors import PreemptedError
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.decode.preemption import Preemptor


async def outcomes_of(requests, growing, cancelled=None):
    """Each request holds one block of a full pool. The one at index `growing` needs another."""
    pool = BlockPool(BlockManager(len(requests), 1, lambda key, change: None))
    preemptor, all_hold = Preemptor(), asyncio.Barrier(len(requests))

    def preempt(claim):
        victim = preemptor.preempt(claim)
        if cancelled is not None:
            tasks[cancelled].cancel()
        return victim

    async def serve(index, priority, state):
        async with pool.allocate(AllocationRequest(1)) as allocation:
            with preemptor.claim(allocation, priority, state == "resumed") as claim:
                claim.is_decoding = state != "handoff"
                await all_hold.wait()
                if index == growing:
                    await pool.grow(allocation, 1, partial(preempt, claim))
                else:
                    await asyncio.wait([tasks[growing]])

    tasks = [asyncio.create_task(serve(index, *request)) for index, request in enumerate(requests)]
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert pool.pinned == 0
    return {index: type(outcome) for index, outcome in enumerate(outcomes) if outcome}


@pytest.mark.parametrize(
    ("requests", "growing", "victim"),
    [
        ([(0, "decoding"), (0, "decoding"), (0, "decoding")], 0, 2),
        ([(0, "decoding"), (1, "decoding"), (1, "decoding")], 1, 0),
        ([(0, "decoding"), (1, "decoding")], 0, 0),
        ([(0, "resumed"), (1, "decoding")], 0, 0),
        ([(0, "handoff"), (1, "decoding"), (1, "decoding")], 1, 0),
        ([(0, "decoding"), (0, "decoding"), (0, "handoff")], 0, 1),
        ([(0, "resumed"), (1, "decoding")], 1, 1),
        ([(0, "decoding"), (0, "resumed")], 1, 0),
    ],
)
def test_the_newest_of_the_lowest_priority_is_preempted(requests, growing, victim):
    assert asyncio.run(outcomes_of(requests, growing)) == {victim: PreemptedError}


def test_a_victim_whose_client_has_left_too_ends_as_cancelled():
    outcomes = asyncio.run(outcomes_of([(0, "decoding")] * 2, growing=0, cancelled=1))
    assert outcomes == {1: asyncio.CancelledError}
