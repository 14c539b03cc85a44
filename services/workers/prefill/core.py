"""Decides each step of a prefill worker, in integers alone: no tensors, no I/O and no clock.

    plan = core.plan(now_s)
    result = runner.execute(plan)
    endings = core.apply(result)

A step does one kind of work. It is the first of these that some prompt is ready for: deepening
rows that must be deep, finishing, restoring cached blocks, and computing a chunk.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from shoal.services.kv_cache.block_manager import CachedBlock
from shoal.services.kv_cache.keys import Key, blocks_per_sparse_block, reusable_blocks
from shoal.services.recipes.recipe import SPARSE_GRID, Recipe
from shoal.services.scheduler.core.chunking import plan_chunks

Action = Literal["chunk", "restore", "deepen", "finish", "abandon"]

_RESTORED_CHUNKS = 4  # in one step, since a hit costs little beside computing
_IDLE_STEPS_PER_CHUNK = 8  # deepening takes small steps, since real work waits for one to end


@dataclass(frozen=True)
class PrefillRequest:
    """All that the core needs to know of a prompt."""

    recipe: Recipe
    prompt_tokens: int
    body_tokens: int  # the leading ones, which are computed or restored before it can finish
    blocks: int  # in its block table
    digests: Sequence[bytes]
    deep_tokens: int | None = None  # exactly so many rows are to be deep; None takes what is cached
    only_deepens: bool = False  # it is idle work on a hot prefix, which nobody waits for


@dataclass(frozen=True)
class PrefillRows:
    """One prompt's rows in a step. A restore covers whole blocks."""

    job: int
    lower: range = range(0)  # rows that get their lower layers, and a fill above those
    upper: range = range(0)  # rows that get their true upper layers


@dataclass(frozen=True)
class PrefillPlan:
    """One step: a single action, for one prompt or for a chunk of several."""

    action: Action
    rows: tuple[PrefillRows, ...]


@dataclass(frozen=True)
class Position:
    """How many of a prompt's tokens are done, and how many of those are deep."""

    job: int
    done: int
    deep: int


@dataclass(frozen=True)
class PrefillResult:
    """Where a step has left each of its prompts."""

    action: Action
    positions: tuple[Position, ...]


@dataclass(frozen=True)
class Ending:
    """The event that a prompt needs no further step."""

    job: int
    started_s: float
    cached_tokens: int
    hot_tokens: int  # a prefix that is worth deepening


@dataclass(eq=False)
class _Job:
    number: int
    request: PrefillRequest
    done: int = 0
    deep: int = 0
    cached_tokens: int = 0
    started_s: float | None = None

    @property
    def remaining(self) -> int:
        return self.request.body_tokens - self.done

    @property
    def owed_deep(self) -> int:
        """The number of rows that could be deepened now, and have to be."""
        return min(self.request.deep_tokens or 0, self.done) - self.deep

    def keys(self, form: str, start: int, end: int) -> list[Key]:
        return [(form, digest) for digest in self.request.digests[start:end]]


class PrefillCore:
    """Schedules a prefill worker's prompts. It reads the prefix cache, and never adds to it."""

    def __init__(
        self,
        look_up: Callable[[Key], CachedBlock | None],
        block_size: int,
        chunk_tokens: int,
        deepen_after_hits: int,
        is_recurrent: bool = False,
    ) -> None:
        self._look_up = look_up
        self._block_size = block_size
        self._chunk_tokens = chunk_tokens
        self._deepen_after_hits = deepen_after_hits
        self._is_recurrent = is_recurrent
        self._jobs: dict[int, _Job] = {}  # oldest first

    @property
    def jobs(self) -> Collection[int]:
        return self._jobs.keys()

    def add(self, job: int, request: PrefillRequest) -> None:
        self._jobs[job] = _Job(job, request)

    def remove(self, job: int) -> None:
        """Forgets a prompt that was withdrawn before its end."""
        del self._jobs[job]

    def plan(self, now_s: float) -> PrefillPlan:
        """Chooses the next step. There must be a prompt to work on."""
        jobs = list(self._jobs.values())
        requests = [job for job in jobs if not job.request.only_deepens]
        plan = self._plan_requests(requests) if requests else self._plan_idle(jobs[0])
        for job in (self._jobs[rows.job] for rows in plan.rows):
            if job.started_s is None:
                job.started_s = now_s
        return plan

    def apply(self, result: PrefillResult) -> list[Ending]:
        """Records a step's progress, and forgets the prompts that it has ended."""
        endings = []
        for position in result.positions:
            job = self._jobs[position.job]
            if result.action == "restore" and not job.request.only_deepens:
                self._count_hits(job, position.done)
            job.done, job.deep = position.done, position.deep
            if self._has_ended(job, result.action):
                del self._jobs[job.number]
                assert job.started_s is not None
                endings.append(
                    Ending(job.number, job.started_s, job.cached_tokens, self._hot_tokens(job))
                )
        return endings

    def _plan_requests(self, jobs: Sequence[_Job]) -> PrefillPlan:
        for job in jobs:
            if job.owed_deep > 0:
                return self._deepen(job, self._chunk_tokens)
            # Ending a prompt is a step of its own, so that its last chunk moves during the repair.
            if job.remaining == 0:
                return PrefillPlan("finish", (PrefillRows(job.number),))
        for job in jobs:
            if plan := self._restore(job, _RESTORED_CHUNKS * self._chunk_tokens):
                return plan
        return self._chunk(self._without_duplicates(jobs))

    def _plan_idle(self, job: _Job) -> PrefillPlan:
        """Plans idle deepening. A prefix that has been evicted since it was hot is abandoned."""
        if job.owed_deep == 0:
            abandon = PrefillPlan("abandon", (PrefillRows(job.number),))
            return self._restore(job, self._chunk_tokens) or abandon
        blocks = max(self._chunk_tokens // _IDLE_STEPS_PER_CHUNK // self._block_size, 1)
        return self._deepen(job, blocks * self._block_size)

    def _deepen(self, job: _Job, max_rows: int) -> PrefillPlan:
        upper = range(job.deep, job.deep + min(job.owed_deep, max_rows))
        return PrefillPlan("deepen", (PrefillRows(job.number, upper=upper),))

    def _without_duplicates(self, jobs: Sequence[_Job]) -> list[_Job]:
        """Keeps the first of any prompts that need the same block next. The rest then hit it."""
        first: dict[Key | _Job, _Job] = {}
        for job in jobs:
            first.setdefault(next(iter(self._next_keys(job, 1)), job), job)
        return list(first.values())

    def _chunk(self, jobs: Sequence[_Job]) -> PrefillPlan:
        counts = plan_chunks([job.remaining for job in jobs], self._chunk_tokens)
        rows = []
        for job, count in zip(jobs, counts, strict=True):
            sparse_tokens = job.request.recipe.sparse_tokens(job.request.prompt_tokens)
            is_sparse = job.done + count < sparse_tokens  # so it must end with a sparse block
            length = max(count - count % SPARSE_GRID, SPARSE_GRID) if is_sparse else count
            if count:
                rows.append(PrefillRows(job.number, range(job.done, job.done + length)))
        return PrefillPlan("chunk", tuple(rows))

    def _restore(self, job: _Job, max_tokens: int) -> PrefillPlan | None:
        """Plans to advance the prompt over its next blocks, if they are cached."""
        size, request = self._block_size, job.request
        if not (hits := self._hits(job, max(max_tokens // size, 1))):
            return None
        start = job.done // size
        end, deep_hits = start + hits, 0
        # Deep rows must have no filled ones before them.
        if request.recipe.split is not None and job.deep == start * size:
            limit = end if request.deep_tokens is None else min(end, request.deep_tokens // size)
            deep_hits = len(self._cached_prefix(job.keys(request.recipe.deep_form, start, limit)))
        lower, upper = range(start * size, end * size), range(job.deep, job.deep + deep_hits * size)
        return PrefillPlan("restore", (PrefillRows(job.number, lower, upper),))

    def _hits(self, job: _Job, max_blocks: int) -> int:
        """Counts the blocks to restore.

        With recurrent layers they end at a snapshot: the furthest within `most_blocks`, or failing
        that the nearest.
        """
        if not self._cached_prefix(self._next_keys(job, 1)):
            return 0
        recipe, start = job.request.recipe, job.done // self._block_size
        group = blocks_per_sparse_block(recipe, self._block_size)
        reach = len(job.request.digests) if self._is_recurrent else max(max_blocks, group)
        cached = len(self._cached_prefix(self._next_keys(job, reach))) // group * group
        if not self._is_recurrent:
            return cached
        states = job.keys(recipe.state_form, start, start + cached)
        saved = [count for count, key in enumerate(states, 1) if self._look_up(key)]
        return max((count for count in saved if count <= max_blocks), default=min(saved or [0]))

    def _next_keys(self, job: _Job, max_blocks: int) -> list[Key]:
        """Returns the keys of the next blocks that a hit could supply."""
        request, size = job.request, self._block_size
        start, reusable = job.done // size, reusable_blocks(request.prompt_tokens, size)
        end = min(request.body_tokens // size, reusable, request.blocks, start + max_blocks)
        return job.keys(request.recipe.form, start, end)

    def _cached_prefix(self, keys: Iterable[Key]) -> list[CachedBlock]:
        """Returns the entries of the first keys, as far as they are cached."""
        return list(filter(None, takewhile(bool, map(self._look_up, keys))))

    def _count_hits(self, job: _Job, done: int) -> None:
        size = self._block_size
        job.cached_tokens += done - job.done
        for key in job.keys(job.request.recipe.form, job.done // size, done // size):
            if entry := self._look_up(key):
                entry.hits += 1

    def _has_ended(self, job: _Job, action: Action) -> bool:
        """Whether the job is over. Idle work also ends once the cache has no room for it."""
        if action in ("finish", "abandon"):
            return True
        if not job.request.only_deepens:
            return False
        keys = job.keys(job.request.recipe.deep_form, 0, job.deep // self._block_size)
        is_lost = action == "deepen" and len(self._cached_prefix(keys)) < len(keys)
        return is_lost or job.deep == job.request.deep_tokens

    def _hot_tokens(self, job: _Job) -> int:
        """Counts the leading tokens whose blocks have been hit often enough to be deepened."""
        recipe, least_hits = job.request.recipe, self._deepen_after_hits
        if not least_hits or not recipe.split or job.request.deep_tokens is not None:
            return 0
        entries = self._cached_prefix(job.keys(recipe.form, 0, job.done // self._block_size))
        hot = takewhile(lambda entry: entry.hits >= least_hits, entries)
        return sum(self._block_size for _ in hot)
