"""A simulated decode worker, on the real block manager and handoff state.

Steps in which nothing changes are taken as one run, which a new request cuts short.
"""

import heapq
import math
from functools import partial
from itertools import count

from shoal.loadtest.perf_sim.parts import Call, Service
from shoal.loadtest.perf_sim.prefill import Port, PrefillWorker
from shoal.services.capacity.steps import DECODE, MIXED, StepSize, size_of
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.handoff_state import HandoffState, need_for
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.scheduler.core.chunking import paced_budget, plan_chunks

_ANYONE = Owner()


class DecodeWorker:
    def __init__(self, service: Service, name: str) -> None:
        costs = service.conditions.costs
        self.capacity_tokens = costs.decode_tokens
        self._service = service
        self._clock = service.clock
        self._size = service.block_size
        self._plain, self._mixed = service.model.cost(DECODE), service.model.cost(MIXED)
        blocks = blocks_for(costs.decode_tokens, self._size)
        self._manager = BlockManager(blocks, 1, partial(service.notice, name))
        self._port = Port()
        self._waiting: list[tuple[Call, PrefillWorker | None]] = []  # for blocks
        self._incoming: list[Call] = []  # for the next step
        self._prompts: list[Call] = []
        self._coming: dict[Key, Call] = {}  # blocks of those prompts
        self._streams: list[tuple[int, int, Call]] = []  # by the step that each next needs us at
        self._order = count()
        self._steps = 0
        self._context_at_zero = 0  # the streams' tokens, less one each for every step so far
        self._run: tuple[float, float, int] | None = None  # its start, step time and steps

    def take(self, call: Call, source: PrefillWorker | None) -> None:
        self._waiting.append((call, source))
        self._admit()

    def note_progress(self) -> None:
        """Brings the outcomes of open streams up to the last step that has been counted."""
        if self._run is not None:
            for _, _, call in self._streams:
                self._note(call, self._run[0])

    def _admit(self) -> None:
        for call, source in list(self._waiting):
            recipe = self._service.model.recipes[self._service.layout.recipe] if source else EXACT
            tokens = call.outcome.prompt_tokens + call.demand.answer_tokens
            need = need_for(blocks_for(tokens, self._size), recipe, call.digests)
            lacking = need.prefix[len(need.hits(self._manager)) :] if need.prefix else ()
            if lacking and lacking[0] in self._coming:
                continue
            if need.cost(self._manager) > self._manager.available:
                return
            self._waiting.remove((call, source))
            call.allocation = allocation = Allocation(self._manager, need, lambda: None)
            call.computed, call.started_s = allocation.hits * self._size, None
            if source is None:
                call.outcome.cached_tokens = call.computed
                self._coming.update(dict.fromkeys(lacking, call))
                self._join(call)
            else:
                call.handoff = HandoffState(allocation, call.digests) if call.digests else None
                source.take(call, self._port, partial(self._handed, call))

    def _handed(self, call: Call) -> None:
        if call.handoff is not None:
            call.handoff.confirmed(_ANYONE)
        call.computed, call.handoff = call.outcome.prompt_tokens - 1, None
        self._join(call)

    def _join(self, call: Call) -> None:
        self._incoming.append(call)
        if self._run is None:
            self._start(0, 0, {})  # an empty run, so that whoever called us is not called back
        elif self._run[2] > 1:
            start_s, step_s, steps = self._run
            begun = max(math.ceil((self._clock.now_s - start_s) / step_s), 1)
            if begun < steps:
                self._start(step_s, begun, {}, start_s)

    def _plan(self) -> None:
        for call in self._incoming:
            if call.known_tokens - call.computed > 1:
                self._prompts.append(call)
            else:
                self._stream(call, self._steps)
        self._incoming.clear()
        streams = len(self._streams)
        context = self._context_at_zero + streams * self._steps
        if self._prompts:
            left = [call.known_tokens - call.computed for call in self._prompts]
            counts = plan_chunks(left, self._budget(StepSize(0, 0, streams, context)))
            chunks = {call: rows for call, rows in zip(self._prompts, counts, strict=True) if rows}
            spans = [range(call.computed, call.computed + rows) for call, rows in chunks.items()]
            self._start(self._mixed.seconds(size_of(spans, streams, context)), 1, chunks)
        elif streams:
            steps = self._streams[0][0] - self._steps
            size = StepSize(0, 0, streams, context + streams * (steps - 1) / 2)
            self._start(self._plain.seconds(size), steps, {})
        else:
            self._run = None

    def _budget(self, streams: StepSize) -> int:
        """That on which a real worker settles, as it corrects its speed by each step."""
        most, target_s = self._service.layout.chunk_tokens, self._service.conditions.targets.tbt_s
        if not streams.streams:
            return most
        furthest = max(call.computed for call in self._prompts)
        token_s = self._mixed.row_s + self._mixed.pair_s * furthest
        return paced_budget(most, target_s, self._mixed.seconds(streams), max(token_s, 1e-12))

    def _start(
        self, step_s: float, steps: int, chunks: dict[Call, int], start_s: float | None = None
    ) -> None:
        start_s = self._clock.now_s if start_s is None else start_s
        self._run = run = start_s, step_s, steps
        self._clock.at(start_s + steps * step_s, partial(self._ran, run, chunks))

    def _ran(self, run: tuple[float, float, int], chunks: dict[Call, int]) -> None:
        if run is not self._run:
            return
        (start_s, step_s, steps), usage = run, self._service.usage
        self._run = start_s, step_s, 0  # what joins meanwhile waits for the next plan
        self._steps += steps
        usage.decode_busy_s += steps * step_s
        usage.stream_s += steps * step_s * len(self._streams)
        usage.decode_prompt_s += step_s if chunks else 0
        for call, rows in chunks.items():
            self._advance(call, rows, start_s)
        while self._streams and self._streams[0][0] <= self._steps:
            self._attend_to(self._unstream(heapq.heappop(self._streams)[2]))
        if self._waiting:
            self._admit()
        self._plan()

    def _advance(self, call: Call, rows: int, start_s: float) -> None:
        call.started_s = start_s if call.started_s is None else call.started_s
        before, call.computed = call.computed // self._size, call.computed + rows
        for index in range(before, min(call.computed // self._size, len(call.digests))):
            self._coming.pop(key := (EXACT.form, call.digests[index]), None)
            if call.allocation is not None:
                call.allocation.publish(index, key, _ANYONE)
        if call.computed >= call.known_tokens - 1:
            self._prompts.remove(call)
            if call.outcome.ttft_s is None:
                call.outcome.phases = {"prefill_s": self._clock.now_s - call.started_s}
            self._stream(call, self._steps - (call.computed == call.known_tokens))

    def _stream(self, call: Call, since_step: int, tokens: int = 1) -> None:
        """It needs us again after so many more tokens."""
        call.first_step = since_step - call.outcome.output_tokens
        self._context_at_zero += call.outcome.prompt_tokens - call.first_step
        heapq.heappush(self._streams, (since_step + tokens, next(self._order), call))

    def _unstream(self, call: Call) -> Call:
        self._context_at_zero -= call.outcome.prompt_tokens - call.first_step
        self._note(call, self._clock.now_s)
        return call

    def _note(self, call: Call, now_s: float) -> None:
        outcome = call.outcome
        outcome.output_tokens = self._steps - call.first_step
        outcome.total_s = now_s - outcome.at_s + self._service.conditions.costs.overhead_s
        if outcome.ttft_s is not None and outcome.output_tokens > 1:
            outcome.tbt_s = (outcome.total_s - outcome.ttft_s) / (outcome.output_tokens - 1)

    def _attend_to(self, call: Call) -> None:
        """At its first token, at its last, or when its blocks are full."""
        outcome, allocation = call.outcome, call.allocation
        assert allocation is not None
        if call.computed:
            call.computed = 0
            outcome.ttft_s = outcome.total_s if outcome.ttft_s is None else outcome.ttft_s
            self._service.began(call)
        left = call.wanted_tokens - outcome.output_tokens
        if not left:
            allocation.unpin()
            self._service.ended(call)
            return
        if call.known_tokens > len(allocation.blocks) * self._size:
            length = call.known_tokens + min(GROWTH_TOKENS, left)
            more = blocks_for(length, self._size) - len(allocation.blocks)
            while self._manager.available < more:
                if self._preempt(call) is call:
                    return
            allocation.grow(more)
        room = len(allocation.blocks) * self._size - call.known_tokens + 1
        self._stream(call, self._steps, min(left, room))

    def _preempt(self, growing: Call) -> Call:
        rivals = [call for _, _, call in self._streams if not call.outcome.retries]
        unfinished = [c for c in rivals if self._steps - c.first_step < c.wanted_tokens]
        victim = max([*unfinished, growing], key=lambda call: call.outcome.at_s)
        if victim is not growing:
            self._streams = sorted(entry for entry in self._streams if entry[2] is not victim)
            self._unstream(victim)
        if victim.allocation is not None:
            victim.allocation.unpin()
        self._service.preempted(victim)
        return victim
