"""Checks the accounts of the workers and the scheduler, by counting everything again."""

from collections import Counter

from shoal.loadtest.fault_sim.scheduler import SchedulerProcess
from shoal.loadtest.fault_sim.worker import WorkerProcess
from shoal.loadtest.fault_sim.world import require
from shoal.services.scheduler.core.messages import SchedulerPolicy


def check_blocks(worker: WorkerProcess) -> None:
    """Checks that each block has one use, and that tenants keep to their caps."""
    manager = worker.pool.manager
    worker.allocations[:] = [allocation for allocation in worker.allocations if allocation.users]
    cached = {entry.slots[0]: entry for entry in manager.entries.values()}
    require(len(cached) == len(manager.entries), "no block is cached under two keys")
    tables = Counter(block for allocation in worker.allocations for block in allocation.blocks)
    for block, users in tables.items():
        pins = cached[block].pins if block in cached else 1
        require(users <= pins, "a block is one request's own, or is pinned by all who share it")
    in_use = len(tables.keys() | cached.keys())
    free = manager.available - manager.idle_slots
    require(in_use + free <= manager.total, "no block is both free and in use")
    require(bool(worker.allocations) or not worker.pool.pinned, "only a request pins a block")
    for tier in dict.fromkeys([manager, worker.prefix_cache]):
        for owner, count in Counter(entry.owner for entry in tier.entries.values()).items():
            require(count <= (owner.cap_bytes or count), "a tenant caches no more than its cap")


def check_scheduler(scheduler: SchedulerProcess, policy: SchedulerPolicy) -> None:
    """Checks the bounds on the queue and the batches, and the load on each worker."""
    core = scheduler.core
    first_attempts = sum(not ticket.request.retry for ticket in core.tickets.values())
    require(first_attempts <= policy.max_requests * core.fleet.most_decodes, "the queue is bounded")
    for worker in core.fleet.workers.values():
        requests = [name for name in worker.shares if name.startswith(f"{scheduler.name}:")]
        require(all(name in core.tickets for name in requests), "load ends with its request")
        tokens = sum(load.tokens for load in worker.shares.values())
        require(worker.tokens == tokens, "a worker's load is the sum of its requests'")
        is_decode = worker.member.role == "decode"
        require(not is_decode or len(requests) <= policy.max_batch, "a batch is bounded")


def check_at_rest(scheduler: SchedulerProcess, workers: list[WorkerProcess]) -> None:
    """Checks that nothing is left over once every request has ended."""
    core = scheduler.core
    require(not core.tickets and not core.waiting, "at rest the scheduler has no request")
    members = core.fleet.workers
    require(members.keys() == {w.name for w in workers}, "the members are the live workers")
    for worker in workers:
        require(not members[worker.name].shares, "at rest no worker has any load")
        require(not worker.pool.pinned and not worker.pool.waiting, "at rest no block is pinned")
        for form, digest in worker.prefix_cache.entries:
            [holders] = scheduler.index.find([digest])
            require((worker.name, form) in holders, "at rest the index knows every cached block")
