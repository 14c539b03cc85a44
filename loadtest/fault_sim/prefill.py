"""A simulated prefill worker: the real core, with a runner that computes labels."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from shoal.loadtest.fault_sim.model import (
    BLOCK_SIZE,
    CHUNK_TOKENS,
    CONTEXT,
    LAYERS,
    RECIPES,
    SPEED,
    LabelledRequest,
    LabelPages,
)
from shoal.loadtest.fault_sim.worker import AttemptMessage, StepOutput, WorkerProcess
from shoal.loadtest.fault_sim.world import TIMEOUT_S, SimulatedRpc, World, require
from shoal.services.infra.errors import LostError
from shoal.services.kv_cache.allocation import AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.handoff_state import PRIVATE
from shoal.services.kv_cache.keys import Key, chain
from shoal.services.workers.prefill.core import (
    Ending,
    Position,
    PrefillCore,
    PrefillRequest,
    PrefillResult,
    PrefillRows,
)

_STEP_S = 0.01  # beyond the time of its rows
_QUIET_S = 0.1  # before idle deepening starts


@dataclass(frozen=True)
class BlockAnnouncement:
    """Tells the decode worker of blocks that are ready to be read."""

    blocks: Sequence[tuple[int, int, str, int]]  # index in the table, block, form and first layer
    deep_tokens: int | None = None  # only the last announcement has it


@dataclass(eq=False)
class _Job:
    request: LabelledRequest
    spec: PrefillRequest
    table: Sequence[int]
    updates: asyncio.Queue[BlockAnnouncement] = field(default_factory=asyncio.Queue)
    done: int = 0  # tokens
    deep: int = 0
    hot_tokens: int = 0
    announced: int = 0  # blocks

    def keys(self, form: str, rows: range) -> Iterator[tuple[int, Key]]:
        """Yields the index and the key of each block that these rows complete."""
        for index in range(rows.start // BLOCK_SIZE, rows.stop // BLOCK_SIZE):
            yield index, (form, self.spec.digests[index])


class PrefillProcess(WorkerProcess):
    """Computes prompts, lends their blocks under a lease, and deepens hot prefixes when idle."""

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world, name, "prefill", CONTEXT // BLOCK_SIZE)
        slots = world.random.choice([0, 8, 60, 60])
        self.prefix_cache = BlockManager(slots, 1, self.catalog.notice)
        self._stored: dict[int, list[int]] = {}  # the prefix cache's labels, by slot
        deepen_after_hits = world.random.choice([0, 1, 1, 2])
        self._core = PrefillCore(
            self.prefix_cache.entries.get, BLOCK_SIZE, CHUNK_TOKENS, deepen_after_hits
        )
        self._jobs: dict[int, _Job] = {}
        self._job_ids = count()
        self._deepening: asyncio.Task[None] | None = None

    async def handoff(self, rpc: SimulatedRpc) -> None:
        attempt: AttemptMessage = await rpc.up.receive()
        request, recipe = attempt.request, RECIPES[attempt.placement.recipe]
        length, blocks = len(request.prompt), blocks_for(len(request.prompt), BLOCK_SIZE)
        spec = PrefillRequest(
            recipe,
            length,
            length - recipe.tail if recipe.split else length,
            blocks,
            chain(request.root_digest, request.prompt, BLOCK_SIZE),
            attempt.deep_tokens if recipe.deepens else 0,
        )
        if self._deepening is not None:
            self._deepening.cancel()
        with self._reporting_load(attempt.placement.prefill_share):
            async with self._allocate(AllocationRequest(blocks)) as allocation:
                with self._submitted(job := _Job(request, spec, allocation.blocks)):
                    is_last = False
                    while not is_last:
                        announcement = await job.updates.get()
                        await self._lend(rpc, announcement)
                        is_last = announcement.deep_tokens is not None
        rpc.down.send("confirmed")
        if job.hot_tokens > job.deep:
            self._deepening = self.spawn(self._deepen(job))

    async def _lend(self, rpc: SimulatedRpc, announcement: BlockAnnouncement) -> None:
        rpc.down.send(announcement)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await rpc.up.receive()
        except TimeoutError as error:
            rpc.break_after(0)
            raise LostError("the lease ran out") from error

    async def _deepen(self, hot: _Job) -> None:
        blocks = hot.hot_tokens // BLOCK_SIZE
        spec = replace(hot.spec, blocks=blocks, deep_tokens=hot.hot_tokens, only_deepens=True)
        await self.sleep(_QUIET_S)
        async with self._allocate(AllocationRequest(blocks)) as allocation:
            with self._submitted(job := _Job(hot.request, spec, allocation.blocks)):
                await job.updates.get()

    @contextmanager
    def _submitted(self, job: _Job) -> Iterator[None]:
        self._jobs[job_id := next(self._job_ids)] = job
        self._core.add(job_id, job.spec)
        self._has_work.set()
        try:
            yield
        finally:
            if self._jobs.pop(job_id, None):
                self._core.remove(job_id)

    def _step(self) -> StepOutput | None:
        if not self._jobs:
            return None
        plan, seconds = self._core.plan(self.world.loop.now_s), _STEP_S
        self.world.counts[f"prefill {plan.action}"] += 1
        positions, announcements = [], {}
        for rows in plan.rows:
            job = self._jobs[rows.job]
            if plan.action == "chunk":
                self._compute(job, rows.lower)
                seconds += LAYERS * SPEED.span_s(rows.lower.start, rows.lower.stop)
            elif plan.action == "restore":
                self._restore(job, rows)
            elif plan.action == "deepen":
                self._run_upper_layers(job.table, rows.upper)
            job.done, job.deep = max(job.done, rows.lower.stop), job.deep + len(rows.upper)
            self._store(job, job.spec.recipe.deep_form, range(job.deep), self.upper)
            self._store(job, job.spec.recipe.form, range(job.done), self.lower)
            if not job.spec.only_deepens and (blocks := self._newly_ready(job)):
                announcements[job] = BlockAnnouncement(blocks)
            positions.append(Position(rows.job, job.done, job.deep))
        for ending in self._core.apply(PrefillResult(plan.action, tuple(positions))):
            job = self._jobs.pop(ending.job)
            announcements[job] = self._finish(job, ending)
        return seconds, [partial(job.updates.put_nowait, new) for job, new in announcements.items()]

    def _compute(self, job: _Job, rows: range) -> None:
        tokens = job.request.prompt[rows.start : rows.stop]
        self._run_lower_layers(job.request, job.table, rows.start, tokens)
        self._fill(job, rows)

    def _fill(self, job: _Job, rows: range) -> None:
        """Writes the rows' upper layers: filled, or computed if the recipe has no split."""
        labels = self.lower.read(job.table, rows)
        filled = [~label for label in labels] if job.spec.recipe.split else labels
        self.upper.write(job.table, rows.start, filled)

    def _restore(self, job: _Job, rows: PrefillRows) -> None:
        self._load(job, job.spec.recipe.form, rows.lower, self.lower)
        self._fill(job, range(max(rows.lower.start, job.deep), rows.lower.stop))
        self._load(job, job.spec.recipe.deep_form, rows.upper, self.upper)

    def _load(self, job: _Job, form: str, rows: range, pages: LabelPages) -> None:
        for index, key in job.keys(form, rows):
            require(key in self.prefix_cache.entries, "only cached blocks are restored")
            slot = self.prefix_cache.entries[key].slots[0]
            pages.blocks[job.table[index]] = self._stored[slot].copy()

    def _store(self, job: _Job, form: str, rows: range, pages: LabelPages) -> None:
        """Caches the rows' blocks as far as they fit, and marks them as recently used."""
        cache, owner, pinned = self.prefix_cache, job.request.owner, []
        for index, key in job.keys(form, rows):
            if key in cache.entries:
                cache.pin(key)
            elif cache.make_allowance(owner, 1) and cache.available:
                slots, _ = cache.take(1)
                self._stored[slots[0]] = pages.blocks[job.table[index]].copy()
                cache.put(key, slots, owner)
            else:
                break
            pinned.append(key)
        cache.unpin(pinned)

    def _newly_ready(self, job: _Job) -> list[tuple[int, int, str, int]]:
        """Returns the whole blocks not yet announced, except any that must be deepened first."""
        recipe, is_owed_depth = job.spec.recipe, job.deep < (job.spec.deep_tokens or 0)
        ready = range(job.announced, (job.deep if is_owed_depth else job.done) // BLOCK_SIZE)
        job.announced += len(ready)
        return [
            (i, job.table[i], recipe.deep_form if i * BLOCK_SIZE < job.deep else recipe.form, 0)
            for i in ready
        ]

    def _finish(self, job: _Job, ending: Ending) -> BlockAnnouncement:
        """Runs the repair and the tail, and announces the blocks that those have changed."""
        job.hot_tokens = ending.hot_tokens
        if job.spec.only_deepens:
            return BlockAnnouncement([], job.deep)
        self._die_if_poisoned(job.request)
        self._compute(job, range(job.spec.body_tokens, job.spec.prompt_tokens))
        first_layers = dict.fromkeys(range(job.announced, job.spec.blocks), 0)
        for rows in job.request.full_depth_rows(job.deep) if job.spec.recipe.split else ():
            self._run_upper_layers(job.table, rows)
            first_layers.setdefault(rows.start // BLOCK_SIZE, 1)
        blocks = [(index, job.table[index], PRIVATE, at) for index, at in first_layers.items()]
        return BlockAnnouncement(blocks, job.deep)
