"""A request's way through a decode worker: allocate, prefill or hand off, then step to its end."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.model import Model
from shoal.services.infra.errors import DeadlineError, ShoalError
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.kv_cache.threads import off_event_loop
from shoal.services.recipes.checking import filled_flags
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.workers.common.setup import WorkerSetup
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.wire import to_range
from shoal.services.workers.decode.attempt import Attempt, Prefilled, make_job, prepare_attempt
from shoal.services.workers.decode.audit import Auditor
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.disk import DecodeDisk
from shoal.services.workers.decode.grammar import Grammars
from shoal.services.workers.decode.handoff import HandoffError, Handoffs
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.links import Links
from shoal.services.workers.decode.logits_processor import LogitsProcessor
from shoal.services.workers.decode.preemption import Claim, Preemptor
from shoal.services.workers.decode.reuse import PrefixReuse
from shoal.services.workers.decode.steps import Update


@dataclass(frozen=True)
class DecodeWorker:
    """Serves attempts on the event loop. It holds the worker's parts, and nothing of a request."""

    setup: WorkerSetup
    model: Model
    cache: DecodeCache
    steps: StepLoop[DecodeJob, Update]
    links: Links
    handoffs: Handoffs
    grammars: Grammars
    auditor: Auditor
    preemptor: Preemptor
    disk: DecodeDisk | None = None

    async def generate(
        self, request: pb.DecodeRequest, timeout_s: float
    ) -> AsyncGenerator[pb.Token]:
        """Yields the tokens that follow those of earlier attempts. The first carries the report.

        The caller must not wait for anything between two tokens, since preemption cancels its task.
        """
        deadline_s = time.monotonic() + timeout_s
        async with AsyncExitStack() as stack:
            enter, enter_async = stack.enter_context, stack.enter_async_context
            enter(self.auditor.giving_way())
            attempt = await self._prepare(request, deadline_s)
            if self.disk is not None and (local := await self.disk.load(attempt)) is not None:
                attempt = await self._prepare(local, deadline_s)
            processor = await enter_async(self._logits_processor(request))
            prefix = await enter_async(PrefixReuse.allocate(self.cache, attempt.keys))
            allocation = prefix.allocation
            claim = enter(self.preemptor.claim(allocation, request.priority, request.preempted))

            prefilled = await self._prefill(attempt, prefix)
            if prefix.warm_tokens:  # the prefill worker counted rows of blocks that were not read
                prefilled.report.warm_tokens = prefix.warm_tokens
                prefilled.report.filled_tokens = prefix.filled.count(1)
            job = make_job(attempt, prefix, prefilled, processor)
            claim.is_decoding = True
            if self.disk is not None:
                stack.callback(self.disk.save, prefix)  # once the answer's blocks are shared too
            enter(prefix.sharing(job.sequence))
            if not prefix.is_exact:
                enter(self.auditor.watching(request, job))

            tokens = await enter_async(
                aclosing(self._decode(attempt, prefix, claim, job, prefilled.report))
            )
            first = await anext(tokens)
            first.report.CopyFrom(_completed(prefilled.report, attempt, job))
            if len(allocation.blocks) > attempt.blocks:  # for a recurrent state to arrive in
                allocation.shrink(attempt.blocks)
            prefix.publish(job.sequence)
            if self.disk is not None:
                self.disk.save(prefix)
            yield first
            async for token in tokens:
                yield token

    async def _prepare(self, request: pb.DecodeRequest, deadline_s: float) -> Attempt:
        prepare = partial(prepare_attempt, self.setup, self.model, request, deadline_s)
        return await off_event_loop(len(request.tokens) + len(request.answer), prepare)

    @asynccontextmanager
    async def _logits_processor(
        self, request: pb.DecodeRequest
    ) -> AsyncIterator[LogitsProcessor | None]:
        vocabulary = self.setup.spec.vocabulary
        if request.HasField("grammar"):
            matcher = await self.grammars.matcher(request.grammar, request.answer, request.scope)
            with closing(matcher):
                yield LogitsProcessor(request, matcher, vocabulary)
        elif LogitsProcessor.is_needed(request):
            yield LogitsProcessor(request, None, vocabulary)
        else:
            yield None

    async def _prefill(self, attempt: Attempt, prefix: PrefixReuse) -> Prefilled:
        """Hands the prompt off if that is planned and still needed. The steps run what is left."""
        cached = prefix.allocation.hits * self.setup.block_size
        last_position = len(attempt.request.tokens) - 1
        if attempt.order is not None and (cached < last_position or not cached):
            return await self._hand_off(attempt, attempt.order, prefix, cached)
        is_exact = prefix.is_exact and attempt.order is None
        recipe = "exact" if is_exact else attempt.request.placement.recipe
        report = Report(recipe=recipe, transport="none", cached_tokens=min(cached, last_position))
        return Prefilled(report, cached)

    async def _hand_off(
        self, attempt: Attempt, order: pb.Order, prefix: PrefixReuse, cached: int
    ) -> Prefilled:
        layout, allocation = attempt.layout, prefix.allocation
        state = HandoffState(allocation, attempt.keys.handoff_digests)
        try:
            source = self.links.source(attempt.request.placement.prefill.name)
            timeout_s = attempt.deadline_s - time.monotonic()
            last = await self.handoffs.pull(source, order, state, layout, timeout_s)
        except DeadlineError:
            raise
        except ShoalError as error:
            raise HandoffError(str(error)) from error
        self.cache.confirm(state, attempt.keys.owner)
        filled = filled_flags(len(layout.tokens), map(to_range, last.filled))
        prefix.filled[cached:] = filled[cached:]
        return Prefilled(
            last.summary,
            max(layout.decode_start, cached),
            0 if allocation.hits else layout.opening_rows,
            layout.state_blocks(allocation.blocks, len(last.state_blocks)),
        )

    async def _decode(
        self, attempt: Attempt, prefix: PrefixReuse, claim: Claim, job: DecodeJob, report: Report
    ) -> AsyncGenerator[pb.Token]:
        """Steps the job. It leaves the step loop whenever it must wait, and is submitted again."""
        sequence, allocation, layout = job.sequence, prefix.allocation, attempt.layout
        preempt = partial(self.preemptor.preempt, claim)
        position = len(sequence.tokens)  # of the next token; the job may be steps ahead of us
        while True:
            sequence.shared = allocation.shared_places() if sequence.checker else ()
            async with aclosing(self.steps.submit(job, allocation)) as updates:
                async for tokens in updates:
                    if not tokens:
                        prefix.publish(sequence)
                    for token in tokens:
                        prefix.slide_window(sequence, position)
                        position += 1
                        yield token
                        if token.finish_reason:
                            return
            if job.processor is not None:
                await job.processor.ready()
            if len(sequence.tokens) > sequence.room:
                length = min(len(sequence.tokens) + GROWTH_TOKENS, sequence.max_length)
                lacking = layout.blocks_needed(length) - len(allocation.blocks)
                await self.cache.grow(allocation, lacking, preempt)
                sequence.room = layout.capacity(len(allocation.blocks))
                job.bands = layout.bands(allocation.blocks, report)
            if indexes := sequence.blocks_to_unshare(self.setup.block_size):
                sequence.copies = await self.cache.unshare(allocation, indexes, preempt)


def _completed(report: Report, attempt: Attempt, job: DecodeJob) -> Report:
    """Adds what only the decode worker knows to the report, once the first token is made."""
    report.visual_tokens, report.decode_model = attempt.image_tokens, attempt.layout.answer_model
    computing_s = time.monotonic() - (job.started_s or time.monotonic())
    if report.transport == "none":
        report.prefill_s = computing_s
    else:
        report.first_token_s = computing_s
    return report
