"""The one request path behind both APIs: check, relay, and turn tokens into replies."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateReply, Usage
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.errors import OverloadedError, ShoalError, UnavailableError
from shoal.services.gateway.overseer import Scaling
from shoal.services.gateway.relay import Errand, Relay
from shoal.services.gateway.requests import Offer, Request, prepare
from shoal.services.gateway.scheduler_link import SchedulerLink
from shoal.services.gateway.text import Detokenizer, StopMatcher
from shoal.services.gateway.watch import Watcher
from shoal.services.scheduler.tenants import Tenant
from shoal.services.waiting import aside_unless_small, wait_at_most

# Holds one answer at most, which bounds what a client that stops reading can cost.
_Inbox = asyncio.Queue[pb.Token | BaseException]


class Frontend:
    def __init__(
        self,
        offer: Offer,
        tokenizer: Tokenizer,
        scheduler: SchedulerLink,
        relay: Relay,
        watcher: Watcher,
        scaling: Scaling,
    ) -> None:
        self.offer = offer
        self._tokenizer = tokenizer
        self._scheduler = scheduler
        self._relay = relay
        self._watcher = watcher
        self._scaling = scaling
        self._open: dict[_Inbox, str] = {}  # and each one's tenant
        self._idle = asyncio.Event()
        self._idle.set()
        self._closed = ""  # why no request is taken

    def close(self) -> None:
        self._closed = "the service is stopping"

    async def wait_until_idle(self, timeout_s: float) -> None:
        await wait_at_most(self._idle, timeout_s)

    def stop(self) -> None:
        """Ends every open request with an error, and refuses new ones."""
        self.close()
        for inbox in self._open:
            inbox.put_nowait(UnavailableError(self._closed))

    async def stream(
        self, request: Request, tenant: Tenant, timeout_s: float | None = None
    ) -> AsyncGenerator[GenerateReply]:
        """One reply for each token. Closing the generator cancels the request everywhere."""
        with self._watcher.watching(tenant.tier) as watch, self._opened(tenant) as inbox:
            limit_s = self.offer.timeout_s
            timeout_s = limit_s if timeout_s is None else min(timeout_s, limit_s)
            work, attempts = await aside_unless_small(
                partial(prepare, request, tenant, self.offer, self._tokenizer), request.size
            )
            watch.prompt_tokens = len(work.tokens)
            prompt = () if request.messages else work.tokens
            detokenizer = Detokenizer(self._tokenizer.decode, prompt)
            stops = StopMatcher(request.stop)
            usage = Usage(prompt_tokens=len(work.tokens))
            errand = Errand(work, attempts, watch, watch.started_s + timeout_s, inbox.put_nowait)
            async with aclosing(self._tokens(errand, inbox)) as tokens:
                async for token in tokens:
                    usage.completion_tokens += 1
                    last = bool(token.finish_reason)
                    text = stops.push(detokenizer.push(token.id, last), last)
                    reply = GenerateReply(text=text, token_ids=[token.id])
                    if last or stops.stopped:
                        break
                    yield reply
            report = watch.report
            report.decode_s, report.retries = watch.last_s - watch.first_s, attempts.retries
            watch.finish_reason = reason = "stop" if stops.stopped else token.finish_reason
            reply.MergeFrom(GenerateReply(finish_reason=reason, usage=usage, report=report))
            yield reply

    async def generate(
        self, request: Request, tenant: Tenant, timeout_s: float | None = None
    ) -> GenerateReply:
        async with aclosing(self.stream(request, tenant, timeout_s)) as stream:
            replies = [reply async for reply in stream]
        whole = replies[-1]
        whole.text = "".join(reply.text for reply in replies)
        whole.token_ids[:] = [token for reply in replies for token in reply.token_ids]
        return whole

    async def problem(self) -> str | None:
        """Why no request could be served now, if that is so."""
        try:
            if not self._closed:
                await self._scheduler.health()
        except ShoalError as error:
            return str(error)
        return self._closed or None

    @contextmanager
    def _opened(self, tenant: Tenant) -> Iterator[_Inbox]:
        if self._closed:
            raise UnavailableError(self._closed)
        most = self.offer.max_open_requests * max(self._scaling.counts["decode"], 1)
        if len(self._open) >= most and list(self._open.values()).count(tenant.name) >= most:
            raise OverloadedError(f"too many open requests: the limit is {most}")
        inbox: _Inbox = asyncio.Queue()
        self._open[inbox] = tenant.name
        self._idle.clear()
        try:
            yield inbox
        finally:
            del self._open[inbox]
            if not self._open:
                self._idle.set()

    async def _tokens(self, errand: Errand, inbox: _Inbox) -> AsyncGenerator[pb.Token]:
        async def relay() -> None:
            try:
                await self._relay.run(errand)
            except Exception as error:
                inbox.put_nowait(error)

        relaying = asyncio.create_task(relay())
        try:
            while isinstance(item := await inbox.get(), pb.Token):
                yield item
            raise item
        finally:
            relaying.cancel()
