"""A simulated decode worker: the real core and block manager, with steps that only take time."""

import math
from dataclasses import dataclass
from functools import partial
from random import Random

from shoal.loadtest.perf_sim.attempt import FixedRateDrafter, TimedAttempt
from shoal.loadtest.perf_sim.coasting import CoastingStreams
from shoal.loadtest.perf_sim.context import TimedRequest, WorkerContext
from shoal.loadtest.perf_sim.prefill import NetworkPort, TimedPrefillWorker
from shoal.services.capacity.steps import DECODE, MIXED, StepSize, size_of
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.handoff_state import HandoffState, need_for
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.plan import DecodeResult, SequenceEvent, SequenceResult
from shoal.services.workers.decode.sequence import DecodeSequence

_ANY_TENANT = Owner()


@dataclass(eq=False, slots=True)
class _RunningSteps:
    """One step that the core has planned, or several equal ones with only coasting streams."""

    start_s: float
    step_s: float
    steps: int
    streams: int
    result: DecodeResult | None = None
    has_prompts: bool = False


class TimedDecodeWorker:
    """The core plans each step that has a prompt, a first or last token, or a draft in it."""

    def __init__(self, context: WorkerContext, name: str) -> None:
        costs, settings = context.conditions.costs, context.conditions.settings
        self.capacity_tokens = costs.decode_tokens
        self._context = context
        self._clock = context.clock
        self._block_size = size = context.block_size
        self._recipe = context.model.recipes[context.layout.recipe]
        self._decode_cost, self._mixed_cost = context.model.cost(DECODE), context.model.cost(MIXED)
        self._repair_cost = costs.repair_cost(self._recipe)
        row_s = max(self._mixed_cost.row_s, 1e-12)
        self._speed = PrefillSpeed(row_s / costs.layers, self._mixed_cost.pair_s / costs.layers)
        self._core = DecodeCore(
            costs.layers,
            size,
            context.layout.chunk_tokens,
            context.model.max_batch,
            settings.speculative_tokens,
        )
        self._drafter = None
        if costs.draft_acceptance and settings.speculative_tokens and not costs.is_recurrent:
            self._drafter = FixedRateDrafter(costs.draft_acceptance)
        self._rng = Random(0)
        self._blocks = BlockManager(
            blocks_for(costs.decode_tokens, size), 1, partial(context.on_cache_change, name)
        )
        self._port = NetworkPort()
        self._queued: list[tuple[TimedRequest, TimedPrefillWorker | None]] = []  # for blocks
        self._being_computed: set[Key] = set()
        self._active: dict[int, TimedAttempt] = {}  # those that the core plans, by sequence id
        self._coasting = CoastingStreams()
        # It stands for all the coasting streams, so that the core paces prompts to their target.
        self._proxy = DecodeSequence([0], (), 0, 2, 1, (), context.conditions.targets.tbt_s)
        self._running: _RunningSteps | None = None

    def submit(self, request: TimedRequest, source: TimedPrefillWorker | None) -> None:
        """Takes a request, whose prompt is prefilled here if it has no source."""
        self._queued.append((request, source))
        self._admit()

    def update_outcomes(self) -> None:
        """Brings the outcomes of open streams up to the last step that has ended."""
        if self._running is not None:
            for attempt in (*self._coasting.catch_up(), *self._active.values()):
                self._update_outcome(attempt, self._running.start_s)

    def _admit(self) -> None:
        for request, source in list(self._queued):
            tokens = request.outcome.prompt_tokens + request.placement_request.answer_tokens
            recipe = self._recipe if source else EXACT
            need = need_for(blocks_for(tokens, self._block_size), recipe, request.digests)
            misses = need.prefix[len(need.hits(self._blocks)) :] if need.prefix else ()
            if misses and misses[0] in self._being_computed:
                continue
            if need.cost(self._blocks) > self._blocks.available:
                return
            self._queued.remove((request, source))
            allocation = Allocation(self._blocks, need, lambda: None)
            attempt = TimedAttempt(request, allocation, self._new_sequence(request, allocation))
            if source is None:
                request.outcome.cached_tokens = attempt.sequence.computed
                attempt.unpublished = range(allocation.hits, len(request.digests))
                self._being_computed.update(misses)
                self._activate(attempt)
            else:
                handoff = HandoffState(allocation, request.digests) if request.digests else None
                on_done = partial(self._on_handoff, attempt, handoff)
                source.submit(request, handoff, self._port, on_done)

    def _new_sequence(self, request: TimedRequest, allocation: Allocation) -> DecodeSequence:
        outcome = request.outcome
        return DecodeSequence(
            tokens=[0] * (outcome.prompt_tokens + outcome.output_tokens),
            blocks=allocation.blocks,
            computed=allocation.hits * self._block_size,
            max_length=outcome.prompt_tokens + request.max_tokens,
            room=len(allocation.blocks) * self._block_size,
            tbt_target_s=self._proxy.tbt_target_s,
            drafter=self._drafter,
        )

    def _on_handoff(
        self, attempt: TimedAttempt, handoff: HandoffState | None, filled_rows: int
    ) -> None:
        if handoff is not None:
            handoff.confirmed(_ANY_TENANT)
        context, prompt_tokens = self._context, attempt.request.outcome.prompt_tokens
        attempt.sequence.computed = self._recipe.decode_start(prompt_tokens)
        if rows_per_token := context.conditions.costs.repaired_rows.get(context.layout.recipe):
            attempt.start_checking(self._recipe, filled_rows, rows_per_token)
        self._activate(attempt)

    def _activate(self, attempt: TimedAttempt) -> None:
        """Adds the attempt to the next step, for which a run of coasting steps is cut short."""
        self._active[attempt.sequence.id] = attempt
        running, now_s = self._running, self._clock.now_s
        if running is None:  # an empty run, so that our caller is not called back
            self._start(_RunningSteps(now_s, 0, 0, 0))
        elif running.steps > 1:
            begun = max(math.ceil((now_s - running.start_s) / running.step_s), 1)
            if begun < running.steps:
                self._start(_RunningSteps(running.start_s, running.step_s, begun, running.streams))

    def _start(self, running: _RunningSteps) -> None:
        self._running = running
        end_s = running.start_s + running.steps * running.step_s
        self._clock.call_at(end_s, partial(self._on_steps_done, running))

    def _plan_step(self) -> _RunningSteps:
        streams, context = len(self._coasting), self._coasting.context()
        sequences = [attempt.sequence for attempt in self._active.values()]
        decoding = [len(sequence.tokens) for sequence in sequences if sequence.remaining == 1]
        if len(decoding) < len(sequences):
            # A real worker settles on this figure, as it corrects its speed by each step.
            size = StepSize(0, 0, streams + len(decoding), context + sum(decoding))
            self._core.stream_step_s = self._mixed_cost.seconds(size)
            sequences += [self._proxy] * bool(streams)
        plan = self._core.plan(sequences, self._speed)
        results, chunks, now_s = [], [], self._clock.now_s
        for rows in plan.sequences:
            if (attempt := self._active.get(rows.id)) is None:
                results.append(SequenceResult())  # the proxy draws no token, and so never changes
                continue
            results.append(attempt.run_rows(rows, self._rng))
            if attempt.started_s is None:
                attempt.started_s = now_s
            if rows.is_stream:
                streams, context = streams + rows.drawn_rows, context + rows.end
            else:
                chunks.append(range(rows.start, rows.end))
        cost = self._mixed_cost if chunks else self._decode_cost
        step_s = cost.seconds(size_of(chunks, streams, context))
        step_s += self._coasting.repair_s(self._repair_cost)
        if plan.repairs:
            pairs = sum(len(r.positions) * len(r.blocks) for r in plan.repairs) * self._block_size
            repaired = sum(len(repair.positions) for repair in plan.repairs)
            step_s += self._repair_cost.seconds(StepSize(repaired, pairs / 2))
        result = DecodeResult(plan, results, step_s)
        return _RunningSteps(now_s, step_s, 1, streams, result, bool(chunks))

    def _plan_coasting(self) -> _RunningSteps:
        streams, steps = len(self._coasting), self._coasting.steps_until_due
        step_s = self._decode_cost.seconds(StepSize(0, 0, streams, self._coasting.context(steps)))
        step_s += self._coasting.repair_s(self._repair_cost)
        return _RunningSteps(self._clock.now_s, step_s, steps, streams)

    def _on_steps_done(self, running: _RunningSteps) -> None:
        if running is not self._running:
            return
        usage, busy_s = self._context.usage, running.steps * running.step_s
        usage.decode_busy_s += busy_s
        usage.stream_s += busy_s * running.streams
        usage.decode_prompt_s += busy_s * running.has_prompts
        self._coasting.step += running.steps
        running.steps = 0  # so that a request which arrives meanwhile waits for the next plan
        self._active |= {attempt.sequence.id: attempt for attempt in self._coasting.pop_due()}
        events = self._core.apply(running.result) if running.result else []
        # Requests that end go first, since others may need their blocks.
        for event in sorted(events, key=lambda event: not event.finish_reason):
            if attempt := self._active.get(event.id):
                self._handle(event, attempt)
        if self._queued:
            self._admit()
        if self._active or self._coasting:
            self._start(self._plan_step() if self._active else self._plan_coasting())
        else:
            self._running = None

    def _handle(self, event: SequenceEvent, attempt: TimedAttempt) -> None:
        request, sequence = attempt.request, attempt.sequence
        if attempt.unpublished:
            self._publish(attempt)
        if not event.tokens:
            return
        self._update_outcome(attempt, self._clock.now_s)
        if not attempt.has_token:
            self._on_first_token(attempt)
        if event.finish_reason:
            self._remove(attempt)
            self._context.on_finish(request)
            return
        if event.must_wait and not self._grow(attempt):
            return
        if sequence.drafter is None and sequence.spare_tokens > 0:
            self._coasting.add(self._active.pop(sequence.id), sequence.spare_tokens)

    def _publish(self, attempt: TimedAttempt) -> None:
        blocks, computed = attempt.unpublished, attempt.sequence.computed // self._block_size
        for index in range(blocks.start, min(computed, blocks.stop)):
            key = EXACT.form, attempt.request.digests[index]
            self._being_computed.discard(key)
            attempt.allocation.publish(index, key, _ANY_TENANT)
        attempt.unpublished = range(computed, blocks.stop)

    def _on_first_token(self, attempt: TimedAttempt) -> None:
        attempt.has_token, outcome = True, attempt.request.outcome
        if outcome.ttft_s is None:
            outcome.ttft_s = outcome.total_s
            if not outcome.phases and attempt.started_s is not None:
                outcome.phases = {"prefill_s": self._clock.now_s - attempt.started_s}
        self._context.on_first_token(attempt.request)

    def _update_outcome(self, attempt: TimedAttempt, now_s: float) -> None:
        outcome = attempt.request.outcome
        outcome.output_tokens = len(attempt.sequence.tokens) - outcome.prompt_tokens
        outcome.total_s = now_s - outcome.at_s + self._context.conditions.costs.overhead_s
        if outcome.ttft_s is not None and outcome.output_tokens > 1:
            outcome.tbt_s = (outcome.total_s - outcome.ttft_s) / (outcome.output_tokens - 1)

    def _grow(self, attempt: TimedAttempt) -> bool:
        """Adds blocks for more of the answer. Returns False if it was itself preempted for them."""
        sequence, allocation = attempt.sequence, attempt.allocation
        length = min(len(sequence.tokens) + GROWTH_TOKENS, sequence.max_length)
        blocks = blocks_for(length, self._block_size) - len(allocation.blocks)
        while self._blocks.available < blocks:
            if self._preempt_newest() is attempt:
                return False
        allocation.grow(blocks)
        sequence.room = len(allocation.blocks) * self._block_size
        return True

    def _preempt_newest(self) -> TimedAttempt:
        """Preempts the newest request that has not been preempted before, and returns it."""
        attempts = *self._coasting.catch_up(), *self._active.values()
        candidates = [attempt for attempt in attempts if not attempt.request.outcome.retries]
        victim = max(candidates, key=lambda attempt: attempt.sequence.id)
        if victim.has_token:
            self._update_outcome(victim, self._clock.now_s)
        self._coasting.discard(victim)
        digests = victim.request.digests
        self._being_computed -= {(EXACT.form, digests[index]) for index in victim.unpublished}
        self._remove(victim)
        self._context.on_preemption(victim.request)
        return victim

    def _remove(self, attempt: TimedAttempt) -> None:
        self._active.pop(attempt.sequence.id, None)
        attempt.allocation.unpin()
