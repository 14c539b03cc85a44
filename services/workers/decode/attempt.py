"""One attempt at a request on a decode worker: get the prompt's blocks, then make tokens."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.engine.model import Model
from shoal.services.engine.sampling import Sampling
from shoal.services.errors import DeadlineError, PreemptedError, ShoalError
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.blocks import out_of_sight
from shoal.services.kv_cache.handoff_state import HandoffState, hopes_for, need_for
from shoal.services.kv_cache.keys import chain, reusable_blocks, reusable_chain, under
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.attempts import GROWTH_TOKENS
from shoal.services.workers.common.setup import WorkerSetup, owner_of
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.grammar import Grammars
from shoal.services.workers.decode.handoff import Handoffs
from shoal.services.workers.decode.handoff_layout import HandoffLayout
from shoal.services.workers.decode.job import DecodeJob, Update
from shoal.services.workers.decode.links import Links
from shoal.services.workers.decode.logits_processor import LogitsProcessor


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


class Attempt:
    def __init__(self, worker: DecodeWorker, request: pb.DecodeRequest, timeout_s: float) -> None:
        self._worker = worker
        self._request = request
        self._deadline_s = time.monotonic() + timeout_s
        self._block_size = worker.setup.block_size
        self._owner = owner_of(request.scope, worker.setup.ranks("decode"))
        self._hands_off = request.placement.HasField("prefill")
        recipes = worker.setup.profile.recipes
        self._recipe = recipes[request.placement.recipe] if self._hands_off else EXACT
        # An exact request's answer is as good as its prompt, so both are shared, unless a narrow
        # model writes it.
        self._is_exact = self._recipe.form == EXACT.form
        self._narrow = worker.setup.decode_model
        protected = sum(span.end - span.start for span in request.keep)
        vocabulary = worker.setup.spec.vocabulary
        self._visual = sum(t >= vocabulary for t in request.tokens) if request.tiles else 0
        if self._recipe.prunes_pictures:
            protected += len(request.tokens) - self._visual
        self._layout = HandoffLayout(
            worker.model, worker.setup.cells, self._recipe, len(request.tokens), protected
        )
        self._dropped = 0  # tokens
        self._published = 0  # blocks
        self._last_digest = request.scope.root

    async def tokens(self) -> AsyncGenerator[pb.Token]:
        """The first carries the report. Tokens of earlier attempts are replayed, not repeated."""
        request, size = self._request, self._block_size
        known = [*request.tokens, *request.answer]
        processor = await self._chooser()
        digests = self._reusable(known)
        of_the_prompt = digests[: reusable_blocks(len(request.tokens), size)]
        blocks = self._layout.blocks(len(request.tokens) + request.answer_tokens)
        need = self._need(blocks, digests, of_the_prompt)
        async with self._worker.cached.allocate(need, self._owner) as allocation:
            computed, prompt_end = allocation.hits * size, len(request.tokens) - 1
            report = Report(
                recipe=request.placement.recipe,
                transport="none",
                cached_tokens=min(computed, prompt_end),
            )
            job = self._job(known, allocation, computed, processor)
            if self._hands_off and (computed < prompt_end or not computed):
                handoff = HandoffState(allocation, of_the_prompt)
                report = await self._hand_off(handoff, job)
            coming = need.prefix[job.computed // size :] if self._is_exact else ()
            with self._worker.cached.computing(allocation, coming):
                try:
                    async with aclosing(self._decode(job, allocation)) as tokens:
                        first = await anext(tokens)
                        first.report.CopyFrom(_timed(report, job))
                        first.report.visual_tokens = self._visual
                        first.report.decode_model = self._narrow.name if self._narrow else ""
                        if self._worker.setup.state_blocks:
                            allocation.shrink(blocks)
                        self._publish(job, allocation)
                        yield first
                        async for token in tokens:
                            yield token
                finally:
                    self._publish(job, allocation)

    def _reusable(self, known: Sequence[int]) -> Sequence[bytes]:
        """The digests of the blocks that may come from the cache."""
        request, size = self._request, self._block_size
        # A cached block holds no log-probabilities.
        if request.HasField("prompt_logprobs") or not self._recipe.is_shared_in_decode:
            return []
        tokens = known if self._is_exact and not self._narrow else request.tokens
        digests = reusable_chain(request.scope.root, tokens, size)
        return under(self._recipe, digests, len(request.tokens), size)

    def _need(
        self, blocks: int, digests: Sequence[bytes], of_the_prompt: Sequence[bytes]
    ) -> AllocationRequest:
        length, state_blocks = len(self._request.tokens), self._worker.setup.state_blocks
        if not state_blocks:
            start = self._recipe.decode_start(length) if self._hands_off else 0
            return need_for(blocks, self._recipe, digests, self._out_of_sight(start))
        if not self._hands_off:
            return AllocationRequest(blocks)
        # With no state to go on from, a cached block can only spare us reading it.
        arriving = self._layout.blocks(length) + state_blocks
        return AllocationRequest(max(blocks, arriving), (), hopes_for(self._recipe, of_the_prompt))

    async def _chooser(self) -> LogitsProcessor | None:
        request, guide = self._request, None
        if request.HasField("grammar"):
            guide = await self._worker.grammars.guide(request.grammar, request.answer)
        return LogitsProcessor(request, guide) if LogitsProcessor.is_needed(request) else None

    async def _hand_off(self, handoff: HandoffState, job: DecodeJob) -> Report:
        """Leaves the job ready for its first step."""
        layout = self._layout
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
        self._worker.cached.confirm(handoff, self._owner)
        job.computed = self._recipe.decode_start(len(request.tokens))
        job.opening = (
            0 if handoff.allocation.skipped else self._recipe.opening_rows(len(request.tokens))
        )
        job.state_blocks = layout.state_blocks(handoff.allocation.blocks, len(last.state_blocks))
        self._dropped = last.summary.dropped_tokens
        if not request.deterministic:
            filled = [range(span.start, span.end) for span in last.filled]
            job.mender = layout.mender(handoff.allocation.blocks, filled)
        return last.summary

    def _job(
        self,
        known: list[int],
        allocation: Allocation,
        computed: int,
        processor: LogitsProcessor | None,
    ) -> DecodeJob:
        request = self._request
        return DecodeJob(
            tokens=known,
            blocks=allocation.blocks,
            computed=computed,
            max_length=len(request.tokens) + request.max_tokens,
            sampling=Sampling(
                request.temperature, request.top_p, request.seed, request.top_k, request.min_p
            ),
            end_tokens=frozenset(request.end_tokens),
            tbt_target_s=request.tbt_target_s or None,
            expendability=None if request.preempted else (-request.priority, time.monotonic()),
            processor=processor,
            narrow_from=len(request.tokens) - 1 if self._narrow else 0,
        )

    async def _decode(self, job: DecodeJob, allocation: Allocation) -> AsyncGenerator[pb.Token]:
        steps = self._worker.steps

        def preempt() -> Allocation:
            """The least important of the requests that have not been preempted before."""
            rivals = [other for other in (*steps.jobs, job) if other.expendability]
            victim = max(rivals, key=lambda other: other.expendability or ())
            if victim is job:
                raise PreemptedError
            return steps.end(victim, PreemptedError())

        position = len(job.tokens)  # of the next token; the job itself may be steps ahead of us
        while True:
            job.bands = self._layout.bands(allocation.blocks, self._dropped)
            async with aclosing(steps.submit(job, allocation)) as updates:
                async for token in updates:
                    if token is None:
                        self._publish(job, allocation)
                        continue
                    if (passed := self._out_of_sight(position)) > allocation.skipped:
                        self._publish(job, allocation)
                        allocation.skip(passed)
                    position += 1
                    yield token
                    if token.finish_reason:
                        return
            if job.processor is not None and job.processor.guide is not None:
                await job.processor.guide.ready()
            if len(job.tokens) > job.room(self._block_size):
                length = min(len(job.tokens) + GROWTH_TOKENS, job.max_length)
                more = self._layout.blocks(length) - len(allocation.blocks)
                await self._worker.cached.grow(allocation, more, preempt)

    def _out_of_sight(self, position: int) -> int:
        """In blocks."""
        return out_of_sight(position, self._worker.setup.spec.window) // self._block_size

    def _publish(self, job: DecodeJob, allocation: Allocation) -> None:
        """The blocks below `computed` are never written again, even by a step still running."""
        shared = min(job.computed, job.narrow_from) if self._narrow else job.computed
        start, end = self._published, shared // self._block_size
        if self._is_exact and end > start:
            tokens = job.tokens[start * self._block_size : end * self._block_size]
            digests = chain(self._last_digest, tokens, self._block_size)
            keys = [(EXACT.form, digest) for digest in digests]
            self._worker.cached.publish(allocation, keys, start, self._owner)
            self._published, self._last_digest = end, digests[-1]


def _timed(report: Report, job: DecodeJob) -> Report:
    computing_s = time.monotonic() - (job.started_s or time.monotonic())
    if report.transport == "none":
        report.prefill_s = computing_s
    else:
        report.first_token_s = computing_s
    return report
