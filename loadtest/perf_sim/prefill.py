"""A simulated prefill worker: the real core and block manager, with steps that only take time."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from shoal.loadtest.perf_sim.context import TimedRequest, WorkerContext
from shoal.services.capacity.steps import StepSize, finish_size, kind_of, size_of
from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.kv_cache.keys import Key
from shoal.services.workers.prefill.core import (
    Ending,
    Position,
    PrefillCore,
    PrefillPlan,
    PrefillRequest,
    PrefillResult,
)

# These three are as on a real worker, whose modules would import torch.
_QUIET_S = 0.1  # without a request, before the worker counts as idle
_MOST_HOT_PREFIXES = 32
_PROBE_ROWS = 32

_ANY_TENANT = Owner()


@dataclass
class NetworkPort:
    """One worker's end of all its links, which carries one transfer at a time."""

    free_at_s: float = -math.inf

    def reserve(self, now_s: float, seconds: float) -> float:
        """Queues a transfer and returns when it ends. A busy peer does not hold up the others."""
        self.free_at_s = max(now_s, self.free_at_s) + seconds
        return self.free_at_s


@dataclass(eq=False)
class _Transfer:
    """The handoff of one prompt's blocks to a decode worker."""

    request: TimedRequest
    handoff: HandoffState | None  # None where no block can be shared
    receiver: NetworkPort
    on_done: Callable[[int], None]  # takes the number of rows that are still filled
    end_s: float = -math.inf  # of the blocks that have been sent so far


@dataclass(eq=False)
class _Job:
    spec: PrefillRequest
    transfer: _Transfer | None = None  # None for idle deepening
    done: int = 0  # tokens
    deep: int = 0
    pinned: list[Key] = field(default_factory=list)


class TimedPrefillWorker:
    """Executes each of the core's plans by waiting for as long as the costs say."""

    def __init__(self, context: WorkerContext, name: str) -> None:
        costs, layout = context.conditions.costs, context.layout
        self.capacity_tokens = self._free_tokens = costs.working_tokens
        self._context = context
        self._clock = context.clock
        self._block_size = size = context.block_size
        self._recipe = recipe = costs.recipes[layout.recipe]
        self._costs = {
            action: context.model.cost(kind_of(action, recipe))
            for action in ("chunk", "finish", "restore", "deepen")
        }
        slots = int(costs.store_bytes / (size * costs.stored_bytes(recipe)))
        self._store = BlockManager(slots, 1, partial(context.on_cache_change, name))
        least_hits = context.conditions.settings.deepen_after_hits
        self._core = PrefillCore(self._store.entries.get, size, layout.chunk_tokens, least_hits)
        self._port = NetworkPort()
        self._queued: deque[_Job] = deque()  # for working memory
        self._jobs: dict[int, _Job] = {}
        self._job_ids = count()
        self._hot: dict[bytes, PrefillRequest] = {}  # prefixes to deepen, by their last digest
        self._idle_job: int | None = None
        self._idle_from_s = -math.inf
        self._is_stepping = False

    def submit(
        self,
        request: TimedRequest,
        handoff: HandoffState | None,
        receiver: NetworkPort,
        on_done: Callable[[int], None],
    ) -> None:
        """Prefills the prompt, sends its blocks, and calls `on_done` with its filled rows."""
        recipe, tokens = self._recipe, request.outcome.prompt_tokens
        body = tokens if recipe.split is None else max(tokens - min(recipe.tail, _PROBE_ROWS), 0)
        deep_tokens = None if recipe.deepens else 0
        if recipe.deepens and not recipe.skips_layers(tokens):
            deep_tokens = body // self._block_size * self._block_size
        spec = PrefillRequest(
            recipe,
            tokens,
            recipe.decode_start(tokens) if recipe.is_thin else body,
            blocks_for(tokens, self._block_size),
            request.digests,
            deep_tokens,
        )
        self._queued.append(_Job(spec, _Transfer(request, handoff, receiver, on_done)))
        self._admit()

    def _admit(self) -> None:
        while self._queued and self._queued[0].spec.prompt_tokens <= self._free_tokens:
            self._free_tokens -= self._queued[0].spec.prompt_tokens
            self._add(self._queued.popleft())
        self._step()

    def _add(self, job: _Job) -> int:
        self._jobs[job_id := next(self._job_ids)] = job
        self._core.add(job_id, job.spec)
        return job_id

    def _step(self) -> None:
        if self._is_stepping:
            return
        has_requests = self._free_tokens < self.capacity_tokens
        if self._idle_job is not None and has_requests:
            self._core.remove(self._idle_job)
            self._store.unpin(self._jobs.pop(self._idle_job).pinned)
            self._idle_job = None
        is_idle = not has_requests and self._clock.now_s >= self._idle_from_s
        if is_idle and self._hot and self._idle_job is None:
            self._idle_job = self._add(_Job(next(reversed(self._hot.values()))))
        if self._jobs:
            plan, self._is_stepping = self._core.plan(self._clock.now_s), True
            step_s = self._step_s(plan)
            on_done = partial(self._on_step_done, plan, busy_s=step_s * has_requests)
            self._clock.call_at(self._clock.now_s + step_s, on_done)

    def _step_s(self, plan: PrefillPlan) -> float:
        first, job = plan.rows[0], self._jobs[plan.rows[0].job]
        if plan.action == "chunk":
            size = size_of(rows.lower for rows in plan.rows)
        elif plan.action == "deepen":
            size = size_of([first.upper])
        elif plan.action == "finish":
            size = finish_size(self._recipe, job.spec.prompt_tokens, job.deep)
        elif job.spec.only_deepens:  # the measured cost of deepening includes these steps
            return 0.0
        else:
            size = StepSize(first.lower.stop - job.done)
        return self._costs[plan.action].seconds(size)

    def _on_step_done(self, plan: PrefillPlan, busy_s: float) -> None:
        self._context.usage.prefill_busy_s += busy_s
        positions = []
        for rows in plan.rows:
            job = self._jobs[rows.job]
            new_blocks = self._whole_blocks(rows.lower)
            self._keep(job, self._recipe.form, new_blocks)
            if rows.upper:
                self._keep(job, self._recipe.deep_form, self._whole_blocks(rows.upper))
            job.done, job.deep = max(job.done, rows.lower.stop), max(job.deep, rows.upper.stop)
            if job.transfer is not None and new_blocks:
                self._announce(job.transfer, new_blocks, job.deep)
            positions.append(Position(rows.job, job.done, job.deep))
        for ending in self._core.apply(PrefillResult(plan.action, tuple(positions))):
            self._end(self._jobs.pop(ending.job), ending)
        self._is_stepping = False
        self._step()

    def _whole_blocks(self, rows: range) -> range:
        """Returns the blocks that these rows complete."""
        return range(rows.start // self._block_size, rows.stop // self._block_size)

    def _keep(self, job: _Job, form: str, blocks: range) -> None:
        """Pins these blocks in the store until the job ends, and adds new ones if they fit."""
        store = self._store
        for digest in job.spec.digests[blocks.start : blocks.stop]:
            if (key := (form, digest)) in store.entries:
                store.pin(key)
            elif store.available:
                store.put(key, store.take(1)[0], _ANY_TENANT)
            else:
                return
            job.pinned.append(key)

    def _announce(self, transfer: _Transfer, blocks: range, deep_tokens: int) -> None:
        """Sends those of the blocks that the decode worker does not have cached."""
        missing, size = len(blocks), self._block_size
        if (handoff := transfer.handoff) is not None:
            form, deep_form = self._recipe.form, self._recipe.deep_form
            missing = sum(
                handoff.announced(index, deep_form if index * size < deep_tokens else form, 0)
                is not None
                for index in range(max(blocks.start, handoff.allocation.hits), blocks.stop)
            )
        self._send(transfer, missing * size)

    def _send(self, transfer: _Transfer, tokens: float) -> None:
        costs, now_s = self._context.conditions.costs, self._clock.now_s
        seconds = tokens * costs.token_bytes / costs.link.bytes_per_s
        transfer.end_s = max(
            port.reserve(now_s, seconds) for port in (self._port, transfer.receiver)
        )

    def _end(self, job: _Job, ending: Ending) -> None:
        self._store.unpin(job.pinned)
        spec, size = job.spec, self._block_size
        if job.transfer is None:
            self._hot.pop(spec.digests[spec.blocks - 1], None)
            self._idle_job = None
            return
        if ending.hot_tokens > job.deep:
            blocks = ending.hot_tokens // size
            self._hot.pop(last := spec.digests[blocks - 1], None)
            self._hot[last] = replace(
                spec, blocks=blocks, deep_tokens=ending.hot_tokens, only_deepens=True
            )
            if len(self._hot) > _MOST_HOT_PREFIXES:
                del self._hot[next(iter(self._hot))]
        self._send_last_blocks(job, job.transfer, ending)

    def _send_last_blocks(self, job: _Job, transfer: _Transfer, ending: Ending) -> None:
        """Repaired rows lie scattered, and each real block that has one is read again."""
        costs, settings = self._context.conditions.costs, self._context.conditions.settings
        outcome, tokens = transfer.request.outcome, job.spec.prompt_tokens
        upper_rows = finish_size(self._recipe, tokens, job.deep).rows
        reread = tokens * -math.expm1(-upper_rows * settings.block_size / tokens)
        unsent = tokens - job.done // self._block_size * self._block_size
        self._send(transfer, unsent + reread * costs.upper_share(self._recipe))
        now_s, ready_s = self._clock.now_s, transfer.end_s + costs.link.latency_s
        if outcome.ttft_s is None:
            outcome.cached_tokens = ending.cached_tokens
            outcome.phases = {"prefill_s": now_s - ending.started_s, "handoff_s": ready_s - now_s}
        filled_rows = int(tokens - job.deep - upper_rows) * self._recipe.skips_layers(tokens)
        self._clock.call_at(ready_s, partial(self._on_sent, transfer, filled_rows))

    def _on_sent(self, transfer: _Transfer, filled_rows: int) -> None:
        self._free_tokens += transfer.request.outcome.prompt_tokens
        self._idle_from_s = self._clock.now_s + _QUIET_S
        if self._hot:
            self._clock.call_at(self._idle_from_s, self._step)
        transfer.on_done(filled_rows)
        self._admit()
