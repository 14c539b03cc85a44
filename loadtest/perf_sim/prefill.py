"""A simulated prefill worker. It takes its steps in the order that `PrefillCore` does."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from shoal.loadtest.perf_sim.parts import Call, Service
from shoal.services.capacity.steps import StepSize, finish_size, kind_of, size_of
from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.keys import Key
from shoal.services.scheduler.core.chunking import plan_chunks

_QUIET_S = 0.1
_IDLE_STEPS_PER_CHUNK = 8
_MOST_HOT = 32
_ANYONE = Owner()


@dataclass
class Port:
    """One worker's end of every link."""

    free_s: float = -math.inf

    def carry(self, now_s: float, seconds: float) -> float:
        """Returns when that is done. A busy peer does not hold up what is for other peers."""
        self.free_s = max(now_s, self.free_s) + seconds
        return self.free_s


@dataclass(eq=False)
class _Job:
    call: Call
    reader: Port
    deliver: Callable[[], None]
    keys: list[Key]
    body: int  # tokens before the probe
    done: int = 0
    deep: int = 0
    announced: int = 0  # blocks
    pinned: list[Key] = field(default_factory=list)
    moved_s: float = -math.inf


class PrefillWorker:
    def __init__(self, service: Service, name: str) -> None:
        costs, layout = service.conditions.costs, service.layout
        self.capacity_tokens = self._free_tokens = costs.working_tokens
        self._service = service
        self._clock = service.clock
        self._size = service.block_size
        self._recipe = recipe = costs.recipes[layout.recipe]
        self._chunk, self._finish, self._restore, self._deepen = (
            service.model.cost(kind_of(action, recipe))
            for action in ("chunk", "finish", "restore", "deepen")
        )
        slots = int(costs.store_bytes / (self._size * costs.stored_bytes(recipe)))
        self._store = BlockManager(slots, 1, partial(service.notice, name))
        self._port = Port()
        self._waiting: deque[_Job] = deque()
        self._jobs: list[_Job] = []
        self._hot: deque[list[Key]] = deque(maxlen=_MOST_HOT)  # prefixes to deepen
        self._stepping = False
        self._quiet_from_s = -math.inf

    def take(self, call: Call, reader: Port, deliver: Callable[[], None]) -> None:
        recipe, tokens = self._recipe, call.outcome.prompt_tokens
        body = tokens if recipe.split is None else max(tokens - min(recipe.tail, 32), 0)
        keys = [(recipe.form, digest) for digest in call.digests[: body // self._size]]
        self._waiting.append(_Job(call, reader, deliver, keys, body))
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._waiting[0].call.outcome.prompt_tokens <= self._free_tokens:
            self._jobs.append(job := self._waiting.popleft())
            self._free_tokens -= job.call.outcome.prompt_tokens
        self._step()

    def _step(self) -> None:
        if self._stepping:
            return
        if ending := next((job for job in self._jobs if job.done >= job.body), None):
            size = finish_size(self._recipe, ending.call.outcome.prompt_tokens, ending.deep)
            self._run([ending], self._finish.seconds(size), partial(self._finished, ending, size))
        elif hit := next(
            (job for job in self._jobs if self._next(job) in self._store.entries), None
        ):
            rows = self._restore_hits(hit)
            self._run(
                [hit], self._restore.seconds(StepSize(rows)), partial(self._advanced, {hit: rows})
            )
        elif self._jobs:
            leaders = list({self._next(job) or job: job for job in reversed(self._jobs)}.values())
            leaders.sort(key=self._jobs.index)
            left = [job.body - job.done for job in leaders]
            counts = plan_chunks(left, self._service.layout.chunk_tokens)
            chosen = {job: count for job, count in zip(leaders, counts, strict=True) if count}
            size = size_of(range(job.done, job.done + count) for job, count in chosen.items())
            self._run(list(chosen), self._chunk.seconds(size), partial(self._advanced, chosen))
        elif self._hot and self._free_tokens == self.capacity_tokens:
            self._deepen_idly()

    def _run(self, jobs: list[_Job], seconds: float, then: Callable[[], None]) -> None:
        def ended() -> None:
            self._stepping = False
            self._service.usage.prefill_busy_s += seconds if jobs else 0
            then()
            self._step()

        for job in jobs:
            if job.call.started_s is None:
                job.call.started_s = self._clock.now_s
        self._stepping = True
        self._clock.at(self._clock.now_s + seconds, ended)

    def _next(self, job: _Job) -> Key | None:
        index = job.done // self._size
        return job.keys[index] if index < len(job.keys) else None

    def _restore_hits(self, job: _Job) -> int:
        entries, start = self._store.entries, job.done // self._size
        hits = list(takewhile(entries.__contains__, job.keys[start:]))
        for key in hits:
            self._store.pin(key).hits += 1
        job.pinned += hits
        if job.deep == start * self._size:
            deep = list(takewhile(entries.__contains__, map(self._deep_key, hits)))
            job.pinned += [self._store.pin(key).key for key in deep]
            job.deep += len(deep) * self._size
        rows = (start + len(hits)) * self._size - job.done
        job.call.outcome.cached_tokens = (job.call.outcome.cached_tokens or 0) + rows
        return rows

    def _advanced(self, counts: dict[_Job, int]) -> None:
        recipe, size = self._recipe, self._size
        for job, count in counts.items():
            job.done += count
            indexes, job.announced = range(job.announced, job.done // size), job.done // size
            job.pinned += self._keep(job.keys[indexes.start : indexes.stop])
            lacking = len(indexes)
            if (handoff := job.call.handoff) is not None:
                forms = (
                    (i, recipe.deep_form if i * size < job.deep else recipe.form) for i in indexes
                )
                lacking = sum(
                    i >= handoff.allocation.hits and handoff.announced(i, form, 0) is not None
                    for i, form in forms
                )
            self._move(job, lacking * size)

    def _finished(self, job: _Job, size: StepSize) -> None:
        """Repaired rows lie scattered, and each real block that has one is read again."""
        costs, settings = self._service.conditions.costs, self._service.conditions.settings
        call, tokens = job.call, job.call.outcome.prompt_tokens
        touched = tokens * -math.expm1(-size.rows * settings.block_size / tokens)
        upper_share = 1 - (self._recipe.split or costs.layers) / costs.layers
        self._move(job, tokens - job.announced * self._size + touched * upper_share)
        self._jobs.remove(job)
        if settings.deepen_after_hits and self._recipe.split:
            entries, least = self._store.entries, settings.deepen_after_hits
            hot = list(
                takewhile(lambda key: key in entries and entries[key].hits >= least, job.keys)
            )
            if len(hot) * self._size > job.deep:
                self._hot.append(hot)
        self._store.unpin(job.pinned)
        now_s, ready_s = self._clock.now_s, job.moved_s + costs.link.latency_s
        if call.outcome.ttft_s is None and call.started_s is not None:
            call.outcome.phases = {
                "prefill_s": now_s - call.started_s,
                "handoff_s": ready_s - now_s,
            }
        self._clock.at(ready_s, partial(self._release, job))

    def _move(self, job: _Job, tokens: float) -> None:
        costs = self._service.conditions.costs
        seconds = tokens * costs.token_bytes / costs.link.bytes_per_s
        job.moved_s = max(end.carry(self._clock.now_s, seconds) for end in (self._port, job.reader))

    def _release(self, job: _Job) -> None:
        self._free_tokens += job.call.outcome.prompt_tokens
        self._quiet_from_s = self._clock.now_s + _QUIET_S
        if self._hot:
            self._clock.at(self._quiet_from_s, self._step)
        job.deliver()
        self._admit()

    def _deepen_idly(self) -> None:
        entries, size = self._store.entries, self._size
        while self._hot and self._clock.now_s >= self._quiet_from_s:
            keys = list(map(self._deep_key, takewhile(entries.__contains__, self._hot[-1])))
            start = sum(1 for _ in takewhile(entries.__contains__, keys))
            most = max(self._service.layout.chunk_tokens // _IDLE_STEPS_PER_CHUNK // size, 1)
            more = keys[start : start + most]
            if more and self._store.available > 2 * len(keys):
                rows = range(start * size, (start + len(more)) * size)
                seconds = self._deepen.seconds(size_of([rows]))
                self._run([], seconds, partial(self._store.unpin, self._keep(more)))
                return
            self._hot.pop()

    def _deep_key(self, key: Key) -> Key:
        return self._recipe.deep_form, key[1]

    def _keep(self, keys: list[Key]) -> list[Key]:
        """Returns those that it added, which are pinned."""
        store, added = self._store, []
        for key in keys:
            if key not in store.entries and store.available:
                store.put(key, store.take(1)[0], _ANYONE)
                added.append(key)
        return added
