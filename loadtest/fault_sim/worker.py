"""The base of both simulated workers: a real block pool, a cache of labels and a step loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from shoal.loadtest.fault_sim.model import BLOCK_SIZE, LabelledRequest, LabelPages, labels_after
from shoal.loadtest.fault_sim.world import SimulatedProcess, World, require
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.scheduler.core.messages import Placement, Role, WorkerLoad
from shoal.services.workers.common.pool import BlockPool

StepOutput = tuple[float, Sequence[Callable[[], None]]]
"""The seconds that a step took, and the deliveries of its results, to be made after that time."""


@dataclass(frozen=True)
class AttemptMessage:
    """What the gateway sends to a decode worker, which passes it on to the prefill worker."""

    request: LabelledRequest
    placement: Placement
    answer: Sequence[int]  # from earlier attempts
    answer_tokens: int  # to reserve blocks for
    deep_tokens: int | None
    was_preempted: bool


class WorkerProcess(SimulatedProcess):
    """Takes steps for as long as it has work. A subclass says what a step does."""

    def __init__(self, world: World, name: str, role: Role, blocks: int) -> None:
        super().__init__(world, name)
        self.role = role
        self.catalog = KeyCatalog()
        self.pool = BlockPool(BlockManager(blocks, 1, self.catalog.notice))
        self.prefix_cache = self.pool.manager
        self.lower, self.upper = LabelPages(blocks), LabelPages(blocks)
        self.allocations: list[Allocation] = []
        self.loads: list[WorkerLoad] = []
        self.has_news = asyncio.Event()  # for the next heartbeat
        self._has_work = asyncio.Event()
        self.spawn(self._take_steps())

    def _step(self) -> StepOutput | None:
        """Plans, executes and applies a step, all at once. Returns None if there is no work."""
        raise NotImplementedError

    async def _take_steps(self) -> None:
        while True:
            await self._has_work.wait()
            await self.running.wait()
            if (output := self._step()) is None:
                self._has_work.clear()
                continue
            seconds, deliveries = output
            await self.sleep(seconds)
            for deliver in deliveries:
                deliver()

    @contextmanager
    def _reporting_load(self, load: WorkerLoad | None) -> Iterator[None]:
        assert load is not None
        self.loads.append(load)
        try:
            yield
        finally:
            self.loads.remove(load)
            self.has_news.set()

    @asynccontextmanager
    async def _allocate(self, need: AllocationRequest) -> AsyncIterator[Allocation]:
        async with self.pool.allocate(need) as allocation:
            self.allocations.append(allocation)
            yield allocation

    def _run_lower_layers(
        self, request: LabelledRequest, table: Sequence[int], start: int, tokens: Sequence[int]
    ) -> list[int]:
        """Writes and returns the rows' labels, which follow from what the cache holds."""
        require(start + len(tokens) <= len(table) * BLOCK_SIZE, "a step stays within its blocks")
        before = self.lower.at(table, start - 1) if start else request.root_label
        labels = labels_after(before, tokens)
        self.lower.write(table, start, labels)
        return labels

    def _run_upper_layers(self, table: Sequence[int], rows: range) -> None:
        self.upper.write(table, rows.start, self.lower.read(table, rows))

    def _die_if_poisoned(self, request: LabelledRequest) -> None:
        if request.is_poison and self.alive:
            self.world.record("poisonings", f"request {request.number} poisons {self.name}")
            self.kill()
