"""One attempt at a request on a decode worker: get the prompt's blocks, then make tokens."""

import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing, nullcontext
from dataclasses import dataclass
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.model import Model
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.infra.errors import DeadlineError, PreemptedError, ShoalError
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.recipes.checking import Checker, filled_flags
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.decode.audit import Auditor
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.grammar import Grammars
from shoal.services.workers.decode.handoff import Handoffs
from shoal.services.workers.decode.handoff_layout import HandoffLayout
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.links import Links
from shoal.services.workers.decode.logits_processor import LogitsProcessor
from shoal.services.workers.decode.reuse import PrefixReuse
from shoal.services.workers.decode.sequence import DecodeSequence
from shoal.services.workers.decode.speculation import Drafter
from shoal.services.workers.decode.steps import Update


class HandoffError(ShoalError):
    pass


@dataclass(frozen=True)
class DecodeWorker:
    setup: WorkerSetup
    model: Model
    cached: DecodeCache
    steps: StepLoop[DecodeJob, Update]
    links: Links
    handoffs: Handoffs
    grammars: Grammars
    auditor: Auditor


class Attempt:
    def __init__(self, worker: DecodeWorker, request: pb.DecodeRequest, timeout_s: float) -> None:
        self._worker = worker
        self._request = request
        self._deadline_s = time.monotonic() + timeout_s
        self._block_size = worker.setup.block_size
        self._hands_off = request.placement.HasField("prefill")
        self._recipe = {"exact": EXACT, **worker.setup.profile.recipes}[request.placement.recipe]
        self._narrow = worker.setup.decode_model
        protected = sum(span.end - span.start for span in request.keep)
        vocabulary = worker.setup.spec.vocabulary
        self._visual = sum(t >= vocabulary for t in request.tokens) if request.tiles else 0
        if self._recipe.prunes_pictures:
            protected += len(request.tokens) - self._visual
        self._layout = HandoffLayout(
            worker.model, worker.setup.cells, self._recipe, len(request.tokens), protected
        )
        self._reuse = PrefixReuse(worker.setup, worker.cached, request, self._layout)
        self._dropped = 0  # tokens
        self._state_room = 0  # blocks that are held only for a recurrent state to arrive in

    async def tokens(self) -> AsyncGenerator[pb.Token]:
        """The first carries the report. Tokens of earlier attempts are replayed, not repeated."""
        with ExitStack() as ending:
            processor = await self._logits_processor(ending)
            async with aclosing(self._tokens(processor)) as tokens:
                async for token in tokens:
                    yield token

    async def _tokens(self, processor: LogitsProcessor | None) -> AsyncGenerator[pb.Token]:
        request, reuse = self._request, self._reuse
        blocks = self._layout.blocks(len(request.tokens) + request.answer_tokens)
        async with reuse.allocate(blocks) as allocation:
            job = self._job(allocation, processor)
            sequence = job.sequence
            if self._worker.setup.state_blocks:
                self._state_room = len(allocation.blocks) - blocks
            report = await self._prefill(job, allocation)
            report.visual_tokens = self._visual
            report.decode_model = self._narrow.name if self._narrow else ""
            if self._recipe.decode_repair:
                sequence.checker = Checker(self._recipe, reuse.filled)
            ran_exactly = report.recipe == "exact" or self._recipe.form == EXACT.form
            auditing = nullcontext() if ran_exactly else self._worker.auditor.watching(request, job)
            with reuse.sharing(sequence, allocation), auditing:
                async with aclosing(self._decode(job, allocation)) as tokens:
                    first = await anext(tokens)
                    first.report.CopyFrom(_timed(report, job))
                    if self._state_room:
                        allocation.shrink(blocks)
                        self._state_room = 0
                    reuse.publish(sequence, allocation)
                    yield first
                    async for token in tokens:
                        yield token

    async def _logits_processor(self, ending: ExitStack) -> LogitsProcessor | None:
        request, guide = self._request, None
        if request.HasField("grammar"):
            guide = await self._worker.grammars.guide(
                request.grammar, request.answer, request.scope
            )
            ending.enter_context(closing(guide))
        return LogitsProcessor(request, guide) if LogitsProcessor.is_needed(request) else None

    def _job(self, allocation: Allocation, processor: LogitsProcessor | None) -> DecodeJob:
        request, setup = self._request, self._worker.setup
        known, max_length = (
            [*request.tokens, *request.answer],
            len(request.tokens) + request.max_tokens,
        )
        # Neither a recurrent state nor a grammar can go back over a draft that has failed.
        can_go_back = not setup.spec.recurrence and not request.HasField("grammar")
        sequence = DecodeSequence(
            tokens=known,
            blocks=allocation.blocks,
            computed=allocation.hits * self._block_size,
            max_length=max_length,
            room=0,
            end_tokens=frozenset(request.end_tokens),
            tbt_target_s=request.tbt_target_s or None,
            narrow_from=len(request.tokens) - 1 if self._narrow else 0,
            scores_prompt=request.HasField("prompt_logprobs"),
            can_run_ahead=processor is None and not self._recipe.drops,
            drafter=Drafter(known, max_length, setup.spec.vocabulary)
            if setup.speculative_tokens and can_go_back
            else None,
        )
        sampling = SamplingParams(
            request.temperature, request.top_p, request.seed, request.top_k, request.min_p
        )
        expendability = None if request.preempted else (-request.priority, time.monotonic())
        return DecodeJob(sequence, sampling, expendability, processor)

    async def _prefill(self, job: DecodeJob, allocation: Allocation) -> Report:
        """Leaves the job ready for its first step, which runs whatever a handoff has not."""
        request, reuse = self._request, self._reuse
        cached, prompt_end = job.sequence.computed, len(request.tokens) - 1
        if self._hands_off and (cached < prompt_end or not cached):
            report = await self._hand_off(HandoffState(allocation, reuse.of_handoff), job)
        else:
            is_exact = reuse.is_exact and not self._hands_off
            name = "exact" if is_exact else request.placement.recipe
            report = Report(recipe=name, transport="none", cached_tokens=min(cached, prompt_end))
        if reuse.warm_tokens:
            # The prefill worker's account of these rows is of blocks that were not read.
            report.warm_tokens, report.filled_tokens = reuse.warm_tokens, reuse.filled.count(1)
        return report

    async def _hand_off(self, handoff: HandoffState, job: DecodeJob) -> Report:
        layout, allocation = self._layout, handoff.allocation
        request, placement = self._request, self._request.placement
        order = pb.Order(
            tokens=request.tokens,
            recipe=placement.recipe,
            scope=request.scope,
            deep_tokens=request.deep_tokens if request.HasField("deep_tokens") else None,
            share=placement.prefill_share,
            trace=request.trace,
            keep=request.keep,
            tiles=request.tiles,
        )
        try:
            source = self._worker.links.source(placement.prefill.name)
            timeout_s = self._deadline_s - time.monotonic()
            last = await self._worker.handoffs.pull(source, order, handoff, layout, timeout_s)
        except DeadlineError:
            raise
        except ShoalError as error:
            raise HandoffError(str(error)) from error
        self._worker.cached.confirm(handoff, self._reuse.owner)
        sequence, length, held = job.sequence, len(request.tokens), job.sequence.computed
        sequence.computed = max(self._recipe.decode_start(length), held)
        sequence.opening = 0 if allocation.hits else self._recipe.opening_rows(length)
        job.state_blocks = layout.state_blocks(allocation.blocks, len(last.state_blocks))
        self._dropped = last.summary.dropped_tokens
        filled = filled_flags(length, (range(span.start, span.end) for span in last.filled))
        self._reuse.filled[held:] = filled[held:]
        return last.summary

    async def _decode(self, job: DecodeJob, allocation: Allocation) -> AsyncGenerator[pb.Token]:
        """The job leaves the step loop whenever it must wait for something, and then returns."""
        sequence, size = job.sequence, self._block_size
        position = len(sequence.tokens)  # of the next token; the job may be steps ahead of us
        while True:
            job.bands = self._layout.bands(allocation.blocks, self._dropped)
            table = job.bands[0].blocks if job.bands else allocation.blocks
            sequence.room = (len(table) - self._state_room) * size
            sequence.shared = allocation.shared_places() if sequence.checker else ()
            async with aclosing(self._worker.steps.submit(job, allocation)) as updates:
                async for tokens in updates:
                    if not tokens:
                        self._reuse.publish(sequence, allocation)
                    for token in tokens:
                        self._reuse.leave_behind(sequence, allocation, position)
                        position += 1
                        yield token
                        if token.finish_reason:
                            return
            await self._make_ready(job, allocation)

    async def _make_ready(self, job: DecodeJob, allocation: Allocation) -> None:
        sequence, cached, preempt = job.sequence, self._worker.cached, partial(self._preempt, job)
        if job.processor is not None and job.processor.guide is not None:
            await job.processor.guide.ready()
        if len(sequence.tokens) > sequence.room:
            length = min(len(sequence.tokens) + GROWTH_TOKENS, sequence.max_length)
            more = self._layout.blocks(length) - len(allocation.blocks)
            await cached.grow(allocation, more, preempt)
        if places := sequence.blocks_to_unshare(self._block_size):
            sequence.copies = await cached.unshare(allocation, places, preempt)

    def _preempt(self, job: DecodeJob) -> Allocation:
        """Ends the least important of the requests that have not been preempted before."""
        steps = self._worker.steps
        rivals = [other for other in (*steps.jobs, job) if other.expendability]
        victim = max(rivals, key=lambda other: other.expendability or ())
        if victim is job:
            raise PreemptedError
        return steps.end(victim, PreemptedError())


def _timed(report: Report, job: DecodeJob) -> Report:
    computing_s = time.monotonic() - (job.started_s or time.monotonic())
    if report.transport == "none":
        report.prefill_s = computing_s
    else:
        report.first_token_s = computing_s
    return report
