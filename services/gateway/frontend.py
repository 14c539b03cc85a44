"""The request path behind every API: plan a request, relay each answer, and make the replies.

    an API's routes.py, or grpc_api/servicer.py    GenerateRequest, with its ApiCall
    frontend.py
    inputs/processor.py, which runs planner.py     one PlannedRequest for each answer
    relay.py                                       one attempt after another
    scheduler_client.py, then decode_streams.py    a Placement, then a DecodeRequest

Tokens come back the same way, and outputs/answers.py turns them into replies.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateReply, GenerateRequest, Usage
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.admin.request_timer import RequestTimer
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.admission.stream_limiter import StreamLimiter
from shoal.services.gateway.inputs.offload import Offload
from shoal.services.gateway.inputs.processor import InputProcessor
from shoal.services.gateway.outputs.answers import AnswerStream, ReplyCollector
from shoal.services.gateway.planner import PlannedRequest
from shoal.services.gateway.relay import Relay, RelayRequest
from shoal.services.gateway.scheduler_client import SchedulerClient
from shoal.services.infra.errors import ShoalError, UnavailableError

# Tokens, each with its answer's index. An inbox holds one request's answers at most, which bounds
# the memory that a client can take by not reading.
_Inbox = asyncio.Queue[tuple[int, pb.Token] | Exception]


class Frontend:
    """Serves generation requests, whichever API they came by."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        inputs: InputProcessor,
        relay: Relay,
        scheduler: SchedulerClient,
        limiter: StreamLimiter,
        offload: Offload,
    ) -> None:
        self._tokenizer = tokenizer
        self._inputs = inputs
        self._relay = relay
        self._scheduler = scheduler
        self._limiter = limiter
        self._offload = offload
        self._inboxes: set[_Inbox] = set()

    async def generate(
        self, request: GenerateRequest, call: ApiCall, default_max_tokens: int | None = None
    ) -> list[GenerateReply]:
        """Returns one whole reply for each answer."""
        collector = ReplyCollector()
        async with aclosing(self.stream(request, call, default_max_tokens)) as replies:
            async for reply in replies:
                collector.add(reply)
        return collector.answers()

    async def stream(
        self, request: GenerateRequest, call: ApiCall, default_max_tokens: int | None = None
    ) -> AsyncGenerator[GenerateReply]:
        """Yields a reply for each token. Closing the generator cancels the request everywhere."""
        tenant, samples = call.tenant.name, max(request.n, 1)
        inbox: _Inbox = asyncio.Queue()
        relays: list[asyncio.Task[None]] = []
        self._inboxes.add(inbox)
        try:
            plans = await self._inputs.plan(request, call.tenant, default_max_tokens)
            call.usage.prompt_tokens = sum(len(plan.request.tokens) for plan in plans[::samples])
            with self._limiter.hold(tenant, len(plans) - 1):  # the call itself holds one
                answers = [self._answer(request, at, plan) for at, plan in enumerate(plans)]
                relays += [self._start(at, plan, call, inbox) for at, plan in enumerate(plans)]
                unfinished = len(plans)
                while unfinished:
                    if isinstance(item := await inbox.get(), Exception):
                        raise item
                    index, token = item
                    answer, timer = answers[index], call.timers.answers[index]
                    if answer.finish_reason:  # at a stop string, which its worker cannot see
                        continue
                    if token.prompt_logprobs:
                        reply = await self._offload.run(tenant, partial(answer.reply_to, token))
                    else:
                        reply = answer.reply_to(token)
                    call.usage.completion_tokens += 1
                    if answer.tokens == 1 and index % samples == 0:
                        call.cached_tokens += timer.report.cached_tokens
                    if answer.finish_reason:
                        relays[index].cancel()
                        _finish(reply, answer, plans[index], timer, call)
                        unfinished -= 1
                    yield reply
        finally:
            self._inboxes.remove(inbox)
            for relay in relays:
                relay.cancel()

    async def health_problem(self) -> str | None:
        """Returns the reason why no request could be served now, if there is one."""
        try:
            if not self._limiter.closed_reason:
                await self._scheduler.health()
        except ShoalError as error:
            return str(error)
        return self._limiter.closed_reason or None

    def stop(self) -> None:
        """Ends every open request with an error, and refuses new ones."""
        self._limiter.close()
        for inbox in self._inboxes:
            inbox.put_nowait(UnavailableError(self._limiter.closed_reason))

    def _answer(self, request: GenerateRequest, index: int, plan: PlannedRequest) -> AnswerStream:
        prompt, chat = plan.request.tokens, self._inputs.chat
        return AnswerStream(request, index, prompt, self._tokenizer, chat, plan.thought)

    def _start(
        self, index: int, plan: PlannedRequest, call: ApiCall, inbox: _Inbox
    ) -> asyncio.Task[None]:
        """Starts a task that puts one answer's tokens, or its error, in the inbox."""
        timer = call.timers.add(len(plan.request.tokens))
        request = RelayRequest(plan, call, timer, lambda token: inbox.put_nowait((index, token)))

        async def relay() -> None:
            try:
                await self._relay.run(request)
            except Exception as error:
                inbox.put_nowait(error)

        return asyncio.create_task(relay())


def _finish(
    last: GenerateReply,
    answer: AnswerStream,
    plan: PlannedRequest,
    timer: RequestTimer,
    call: ApiCall,
) -> None:
    """Adds the usage and the report to an answer's last reply."""
    timer.finish_reason = answer.finish_reason
    last.usage.CopyFrom(Usage(prompt_tokens=timer.prompt_tokens, completion_tokens=answer.tokens))
    last.usage.reasoning_tokens = answer.reasoning_tokens
    call.usage.reasoning_tokens += answer.reasoning_tokens
    last.report.CopyFrom(timer.report)
    last.report.decode_s = timer.last_s - timer.first_s
    last.report.note = "; ".join(dict.fromkeys(filter(None, [plan.note, *timer.notes])))
    last.report.retries = plan.attempts.retries
    last.report.request_id = call.trace.request_id
