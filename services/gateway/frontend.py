"""The one request path behind both APIs: plan, relay, and turn tokens into replies."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateReply, GenerateRequest, Usage
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admin.request_timer import RequestTimer
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.admission.stream_limiter import StreamLimiter
from shoal.services.gateway.inputs.media import pixel_bytes
from shoal.services.gateway.inputs.media_reader import MediaReader
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.prompts import check_counts
from shoal.services.gateway.inputs.validation import check_options
from shoal.services.gateway.outputs.answers import AnswerStream, ReplyCollector
from shoal.services.gateway.planner import PlannedRequest, RequestPlanner
from shoal.services.gateway.relay import Relay, RelayRequest
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.infra.errors import ShoalError, UnavailableError

# Holds one request's answers at most, which bounds what a client that stops reading can cost.
_Inbox = asyncio.Queue[tuple[int, pb.Token] | Exception]


class Frontend:
    def __init__(
        self,
        offer: ServedModel,
        tokenizer: Tokenizer,
        scheduler: SchedulerClient,
        relay: Relay,
        seats: StreamLimiter,
        media: MediaReader,
        offload: Offload,
    ) -> None:
        self.offer = offer
        self.tokenizer = tokenizer
        self.offload = offload
        self._media = media
        self._scheduler = scheduler
        self._relay = relay
        self._seats = seats
        self._inboxes: set[_Inbox] = set()

    def stop(self) -> None:
        """Ends every open request with an error, and refuses new ones."""
        self._seats.close()
        for inbox in self._inboxes:
            inbox.put_nowait(UnavailableError(self._seats.closed))

    async def stream(
        self,
        request: GenerateRequest,
        call: ApiCall,
        timeout_s: float | None = None,
        default_max_tokens: int | None = None,
    ) -> AsyncGenerator[GenerateReply]:
        """One reply for each token. Closing the generator cancels the request everywhere."""
        limit_s = self.offer.timeout_s
        deadline_s = call.watches.started_s + min(
            limit_s if timeout_s is None else timeout_s, limit_s
        )
        inbox: _Inbox = asyncio.Queue()
        relays: list[asyncio.Task[None]] = []
        self._inboxes.add(inbox)
        try:
            works = await self._plan(request, call, default_max_tokens)
            samples, dialect = max(request.n, 1), self.offload.planner.prompts.dialect
            call.usage.prompt_tokens = sum(len(work.request.tokens) for work in works[::samples])
            with self._seats.taken(call.tenant.name, len(works) - 1):
                answers, unfinished = [], len(works)
                for index, work in enumerate(works):
                    prompt = work.request.tokens
                    answers.append(AnswerStream(request, index, prompt, self.tokenizer, dialect))
                    relays.append(self._start(index, work, call, deadline_s, inbox))
                while unfinished:
                    if isinstance(item := await inbox.get(), Exception):
                        raise item
                    index, token = item
                    answer, watch = answers[index], call.watches.all[index]
                    if answer.finish_reason:  # at a stop string, which its worker cannot see
                        continue
                    if token.prompt_logprobs:
                        replying = partial(answer.reply_to, token)
                        reply = await self.offload.call(call.tenant.name, replying)
                    else:
                        reply = answer.reply_to(token)
                    call.usage.completion_tokens += 1
                    if answer.tokens == 1 and index % samples == 0:
                        call.cached_tokens += watch.report.cached_tokens
                    if answer.finish_reason:
                        relays[index].cancel()
                        _conclude(reply, answer, works[index], watch)
                        unfinished -= 1
                    yield reply
        finally:
            self._inboxes.remove(inbox)
            for relay in relays:
                relay.cancel()

    async def generate(
        self,
        request: GenerateRequest,
        call: ApiCall,
        timeout_s: float | None = None,
        default_max_tokens: int | None = None,
    ) -> list[GenerateReply]:
        """Each answer, whole."""
        gatherer = ReplyCollector()
        async with aclosing(self.stream(request, call, timeout_s, default_max_tokens)) as replies:
            async for reply in replies:
                gatherer.add(reply)
        return gatherer.answers()

    async def problem(self) -> str | None:
        """Why no request could be served now, if that is so."""
        try:
            if not self._seats.closed:
                await self._scheduler.health()
        except ShoalError as error:
            return str(error)
        return self._seats.closed or None

    async def _plan(
        self, request: GenerateRequest, call: ApiCall, max_tokens: int | None
    ) -> list[PlannedRequest]:
        tenant = call.tenant
        check_counts(request)
        check_options(request, self.offer)
        decoded = await self._media.decode(request, tenant.name)
        planning = partial(
            RequestPlanner.plan,
            request=request,
            tenant=tenant,
            default_max_tokens=max_tokens,
            decoded=decoded,
        )
        return await self.offload.read(tenant.name, planning, request, pixel_bytes(decoded))

    def _start(
        self, index: int, work: PlannedRequest, call: ApiCall, deadline_s: float, inbox: _Inbox
    ) -> asyncio.Task[None]:
        def deliver(token: pb.Token) -> None:
            inbox.put_nowait((index, token))

        async def relay() -> None:
            try:
                await self._relay.run(errand)
            except Exception as error:
                inbox.put_nowait(error)

        work.request.trace.CopyFrom(call.trace)
        watch, tier = call.watches.add(len(work.request.tokens)), call.tenant.tier.name
        errand = RelayRequest(work.request, work.attempts, tier, watch, deadline_s, deliver)
        return asyncio.create_task(relay())


def _conclude(
    last: GenerateReply, answer: AnswerStream, work: PlannedRequest, watch: RequestTimer
) -> None:
    watch.finish_reason = answer.finish_reason
    last.usage.CopyFrom(Usage(prompt_tokens=watch.prompt_tokens, completion_tokens=answer.tokens))
    last.report.CopyFrom(watch.report)
    last.report.decode_s = watch.last_s - watch.first_s
    last.report.note = work.note or watch.note
    last.report.retries = work.attempts.retries
    last.report.request_id = work.request.trace.request_id
