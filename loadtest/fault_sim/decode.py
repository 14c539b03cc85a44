"""A simulated decode worker: the real core, pool and handoff state, with a runner of labels."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from shoal.loadtest.fault_sim import model
from shoal.loadtest.fault_sim.model import BLOCK_SIZE, LAYERS, SPEED, LabelledRequest
from shoal.loadtest.fault_sim.prefill import BlockAnnouncement, PrefillProcess
from shoal.loadtest.fault_sim.worker import AttemptMessage, StepOutput, WorkerProcess
from shoal.loadtest.fault_sim.world import TIMEOUT_S, SimulatedRpc, World, calling, require
from shoal.services.engine.sampling.drafter import Drafter
from shoal.services.infra.errors import LostError, PreemptedError
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.handoff_state import HandoffState, need_for
from shoal.services.kv_cache.keys import chain, reusable_blocks, reusable_chain
from shoal.services.recipes.checking import Attended, Checker
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.workers.common.pool import pinned_until_done
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.plan import (
    DecodePlan,
    DecodeResult,
    SequenceEvent,
    SequencePlan,
    SequenceResult,
)
from shoal.services.workers.decode.sequence import DecodeSequence

_STEP_S = 0.06  # beyond the time of its rows
_STEPS_PER_EVENT = 4, 32  # at most one of these, since an event costs far more than a step
_NOT_SHARP = Attended((), 0.5)


@dataclass(frozen=True)
class TokenBatch:
    """Tokens of an answer, and the cache that they came from."""

    tokens: Sequence[int]
    recipe: str
    deep_tokens: int
    is_last: bool


@dataclass(frozen=True)
class FailureNotice:
    """Ends an attempt that another must follow."""

    failed_worker: str | None  # None for a preemption


@dataclass(eq=False)
class _Job:
    attempt: AttemptMessage
    allocation: Allocation
    sequence: DecodeSequence
    filled: bytearray = field(default_factory=bytearray)  # the checker's flags for the prompt
    # The events of one or more steps, or None once the job has been preempted.
    updates: asyncio.Queue[list[SequenceEvent] | None] = field(default_factory=asyncio.Queue)

    @property
    def request(self) -> LabelledRequest:
        return self.attempt.request


class DecodeProcess(WorkerProcess):
    """Pulls each prompt's blocks or prefills it, and then decodes with drafts and checks."""

    def __init__(self, world: World, name: str, workers: Mapping[str, WorkerProcess]) -> None:
        rng = world.random
        super().__init__(world, name, "decode", rng.choice([1, 1, 2]) * model.CONTEXT // BLOCK_SIZE)
        self._workers = workers
        self._speculative_tokens = rng.choice([0, 3, 8, 8])
        self._core = DecodeCore(
            LAYERS,
            BLOCK_SIZE,
            model.CHUNK_TOKENS,
            max_batch=rng.choice([2, 8]),
            speculative_tokens=self._speculative_tokens,
            can_run_ahead=rng.random() < 0.5,
        )
        self._jobs: dict[int, _Job] = {}  # those in the step loop, by sequence id
        self._launched: DecodeResult | None = None  # of a step that runs ahead

    async def generate(self, rpc: SimulatedRpc) -> None:
        attempt: AttemptMessage = await rpc.up.receive()
        request, placement = attempt.request, attempt.placement
        recipe, length = model.RECIPES[placement.recipe], len(request.prompt)
        shareable = [*request.prompt, *attempt.answer] if recipe == EXACT else request.prompt
        digests = reusable_chain(request.root_digest, shareable, BLOCK_SIZE)
        if attempt.was_preempted and recipe.decode_repair:
            digests = []  # unsharing a block takes a new one, and could preempt it again
        blocks = blocks_for(length + attempt.answer_tokens, BLOCK_SIZE)
        with self._reporting_load(placement.decode_share):
            async with self._allocate(need_for(blocks, recipe, digests)) as allocation:
                job = _Job(attempt, allocation, self._new_sequence(attempt, allocation))
                try:
                    deep_tokens = 0
                    if placement.prefill and job.sequence.computed < length - 1:
                        of_prompt = digests[: reusable_blocks(length, BLOCK_SIZE)]
                        handoff = HandoffState(allocation, of_prompt)
                        deep_tokens = await self._pull(placement.prefill, attempt, handoff)
                        job.sequence.computed = length - 1
                    if recipe.decode_repair:
                        job.filled = request.filled_flags(deep_tokens)
                        job.sequence.checker = Checker(recipe, job.filled)
                    await self._decode(rpc, job, deep_tokens)
                except LostError:
                    rpc.down.send(FailureNotice(placement.prefill))
                except PreemptedError:
                    rpc.down.send(FailureNotice(None))
                finally:
                    self._jobs.pop(job.sequence.id, None)

    def _new_sequence(self, attempt: AttemptMessage, allocation: Allocation) -> DecodeSequence:
        request = attempt.request
        tokens = [*request.prompt, *attempt.answer]
        max_length = len(request.prompt) + request.max_tokens
        drafts = self._speculative_tokens > 0
        return DecodeSequence(
            tokens,
            allocation.blocks,
            computed=allocation.hits * BLOCK_SIZE,
            max_length=max_length,
            room=0,
            end_tokens=[model.END_TOKEN],
            tbt_target_s=request.tenant.tier.tbt_target_s,
            drafter=Drafter(tokens, max_length, model.VOCABULARY) if drafts else None,
        )

    async def _pull(self, source_name: str, attempt: AttemptMessage, handoff: HandoffState) -> int:
        """Reads the prompt's blocks as they are announced. Returns how many rows are deep."""
        source, allocation = self._workers[source_name], handoff.allocation
        assert isinstance(source, PrefillProcess)
        with calling(self, source, source.handoff) as rpc:
            rpc.up.send(attempt)
            deep_tokens: int | None = None
            while deep_tokens is None:
                announcement: BlockAnnouncement = await rpc.down.receive()
                reads = [
                    (block, allocation.blocks[index], read_from)
                    for index, block, form, first_layer in announcement.blocks
                    if (read_from := handoff.announced(index, form, first_layer)) is not None
                ]
                await pinned_until_done(allocation, self.spawn(self._read(source, reads)))
                rpc.up.send("read")
                deep_tokens = announcement.deep_tokens
            await rpc.down.receive()
        handoff.confirmed(attempt.request.owner)
        self.pool.notify()
        return deep_tokens

    async def _read(self, source: WorkerProcess, reads: Sequence[tuple[int, int, int]]) -> None:
        """Like NIXL's, a read cannot be cancelled, and writes whenever a frozen source wakes."""
        await asyncio.sleep(TIMEOUT_S + 2 if self.world.chance(0.02) else self.world.delay_s())
        await source.running.wait()
        if not source.alive:
            raise LostError("the source died")
        for source_block, block, first_layer in reads:
            self._copy(source, source_block, block, first_layer)

    def _copy(self, source: WorkerProcess, source_block: int, block: int, first_layer: int) -> None:
        self.upper.blocks[block] = source.upper.blocks[source_block].copy()
        if not first_layer:
            self.lower.blocks[block] = source.lower.blocks[source_block].copy()

    async def _decode(self, rpc: SimulatedRpc, job: _Job, deep_tokens: int) -> None:
        """The job leaves the step loop whenever it needs blocks, and then returns to it."""
        sequence, allocation, recipe = job.sequence, job.allocation, job.attempt.placement.recipe
        fails_midway = self.world.chance(0.15)
        while True:
            sequence.room = len(allocation.blocks) * BLOCK_SIZE
            sequence.shared = allocation.shared_places() if sequence.checker else ()
            self._jobs[sequence.id] = job
            self._has_work.set()
            must_wait = False
            while not must_wait:
                if (events := await job.updates.get()) is None:
                    raise PreemptedError
                is_last, must_wait = bool(events[-1].finish_reason), events[-1].must_wait
                if recipe == "exact":
                    self._publish(job)
                if tokens := [token for event in events for token in event.tokens]:
                    rpc.down.send(TokenBatch(tokens, recipe, deep_tokens, is_last))
                if is_last:
                    return
                if tokens and fails_midway:
                    self.world.record("failed steps", f"a step of {self.name} fails")
                    rpc.down.send(FailureNotice(self.name))
                    return
            await self._get_blocks(job)

    def _publish(self, job: _Job) -> None:
        final_tokens = job.sequence.tokens[: job.sequence.computed]
        for index, digest in enumerate(chain(job.request.root_digest, final_tokens, BLOCK_SIZE)):
            job.allocation.publish(index, (EXACT.form, digest), job.request.owner)

    async def _get_blocks(self, job: _Job) -> None:
        """Grows the table if it is full, and unshares the blocks that the next repair writes."""
        sequence, allocation, preempt = job.sequence, job.allocation, partial(self._preempt, job)
        if len(sequence.tokens) > sequence.room:
            length = min(len(sequence.tokens) + GROWTH_TOKENS, sequence.max_length)
            blocks = blocks_for(length, BLOCK_SIZE) - len(allocation.blocks)
            await self.pool.grow(allocation, blocks, preempt)
        if indexes := sequence.blocks_to_unshare(BLOCK_SIZE):
            allocation.settle()
            keys = allocation.borrowed()
            in_use = [index for index in indexes if not allocation.take_over(keys[index])]
            await self.pool.make_room(len(in_use), preempt)
            sequence.copies = [allocation.replace(index) for index in in_use]

    def _preempt(self, needy: _Job) -> Allocation:
        """Ends the newest request that has not been preempted before."""
        candidates = [job for job in (*self._jobs.values(), needy) if not job.attempt.was_preempted]
        victim = max(candidates, key=lambda job: job.sequence.id)
        if victim is needy:
            raise PreemptedError
        del self._jobs[victim.sequence.id]
        victim.updates.put_nowait(None)
        return victim.allocation

    def _step(self) -> StepOutput | None:
        if not self._jobs and self._launched is None:
            return None
        jobs, seconds = dict(self._jobs), 0.0
        events: dict[_Job, list[SequenceEvent]] = {}
        for _ in range(self.world.random.choice(_STEPS_PER_EVENT)):
            if (result := self._plan_and_execute()) is None:
                continue
            seconds += result.duration_s
            for event in self._core.apply(result):
                self._check_tokens(jobs[event.id], event.tokens)
                events.setdefault(jobs[event.id], []).append(event)
                if event.finish_reason or event.must_wait:
                    del self._jobs[event.id]
            if len(self._jobs) < len(jobs) or not jobs:
                break
        require(seconds > 0, "a worker with requests takes steps")
        for job in events:
            self._check_cache(job)
        return seconds, [partial(job.updates.put_nowait, new) for job, new in events.items()]

    def _plan_and_execute(self) -> DecodeResult | None:
        """Returns the result to apply. That of a plan which runs ahead comes one call later."""
        earlier, self._launched = self._launched, None
        sequences = [job.sequence for job in self._jobs.values()]
        plan = self._core.plan(sequences, SPEED, earlier.plan if earlier else None)
        result = self._execute(plan, earlier) if plan.sequences else None
        if plan.runs_ahead:
            self._launched, result = result, None
        return earlier or result

    def _execute(self, plan: DecodePlan, earlier: DecodeResult | None) -> DecodeResult:
        counts, seconds, results = self.world.counts, _STEP_S, []
        for repair in plan.repairs:
            counts.update({"decode repairs": 1, "blocks copied": len(repair.copies)})
            for source_block, block in repair.copies:
                self._copy(self, source_block, block, first_layer=0)
            for row in repair.positions:
                self.upper.write(repair.blocks, row, [self.lower.at(repair.blocks, row)])
        for rows in plan.sequences:
            tokens = [*rows.tokens, *rows.draft]
            if rows.follows_row is not None and earlier is not None:
                tokens = [*earlier.sequences[rows.follows_row].drawn]
                counts["rows run ahead"] += 1
            counts["drafted tokens"] += len(rows.draft)
            results.append(self._run_rows(self._jobs[rows.id], rows, tokens))
            seconds += LAYERS * SPEED.span_s(rows.start, rows.end)
        return DecodeResult(plan, results, seconds)

    def _run_rows(self, job: _Job, rows: SequencePlan, tokens: Sequence[int]) -> SequenceResult:
        """A row that attends to a filled one draws a wrong token, and gets a wrong upper label."""
        table, last_of_prompt = rows.blocks, len(job.request.prompt) - 1
        labels = self._run_lower_layers(job.request, table, rows.start, tokens)
        self.upper.write(table, rows.start, labels)
        if job.attempt.placement.prefill is None and rows.end > last_of_prompt:
            self._die_if_poisoned(job.request)
        drawn, attended = [], []
        for position in range(max(rows.start, last_of_prompt), rows.end):
            label, token = labels[position - rows.start], tokens[position - rows.start]
            drawn.append(model.next_token(label, token))
            target = model.attended_position(label, position)
            attended.append(_NOT_SHARP if target is None else Attended([(target, 1.0)], 0.5))
            if target is not None and self.upper.at(table, target) != self.lower.at(table, target):
                drawn[-1] += 1
                self.upper.write(table, position, [~label])
        return SequenceResult(
            drawn[len(drawn) - rows.drawn_rows :], attended[len(drawn) - rows.checked_rows :]
        )

    def _check_tokens(self, job: _Job, tokens: Sequence[int]) -> None:
        end = len(job.sequence.tokens) - len(job.request.prompt)
        if [*tokens] != job.request.answer[end - len(tokens) : end]:
            self._check_lower_layers(job)
            require(False, "a released token is the one that the exact model draws")

    def _check_lower_layers(self, job: _Job) -> list[int]:
        labels = self.lower.read(job.sequence.blocks, range(job.sequence.computed))
        is_right = labels == job.request.labels[: job.sequence.computed]
        require(is_right, "a sequence's cache holds only its own tokens' rows")
        return labels

    def _check_cache(self, job: _Job) -> None:
        sequence, labels = job.sequence, self._check_lower_layers(job)
        pairs = zip(labels, job.filled, strict=False)
        labels[: len(job.filled)] = [~label if is_filled else label for label, is_filled in pairs]
        launched = self._launched.plan.repairs if self._launched else ()
        if not any(repair.positions is sequence.repair for repair in launched):
            for row in sequence.repair:  # the checker has cleared their flags already
                labels[row] = ~labels[row]
        is_right = self.upper.read(sequence.blocks, range(sequence.computed)) == labels
        require(is_right, "a row is filled exactly where its sequence takes it to be")
