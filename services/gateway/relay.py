"""Gets a request's tokens from the workers, over as many attempts as that takes."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from shoal.proto import worker_pb2 as pb
from shoal.services.gateway.admin.request_timer import RequestTimer
from shoal.services.gateway.decode_streams import DecodeStreams
from shoal.services.gateway.scheduler_client import Booking, SchedulerClient
from shoal.services.infra.errors import (
    DeadlineError,
    InvalidRequestError,
    LostError,
    UnavailableError,
)
from shoal.services.scheduler.core.attempts import Attempts
from shoal.services.scheduler.server.wire import write_demand

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RelayRequest:
    work: pb.DecodeRequest
    attempts: Attempts
    tier: str
    watch: RequestTimer
    deadline_s: float
    deliver: Callable[[pb.Token], None]

    @property
    def left_s(self) -> float:
        return self.deadline_s - time.monotonic()


class Relay:
    """An attempt is read from only until the next begins, so a stale one can add nothing."""

    def __init__(self, scheduler: SchedulerClient, lines: DecodeStreams) -> None:
        self._scheduler = scheduler
        self._lines = lines

    async def run(self, errand: RelayRequest) -> None:
        """Never waits for the client, so one that stops reading holds nothing on any worker."""
        attempts = errand.attempts
        try:
            async with asyncio.timeout(errand.left_s):
                while setback := await self._attempt(errand):
                    errand.watch.set_back(setback, errand.work.placement)
                    if setback.failed_worker:
                        logger.warning("an attempt at a request failed: %s", setback.reason)
                        await asyncio.sleep(attempts.failed(setback.failed_worker, setback.reason))
                    else:
                        attempts.preempted()
        except TimeoutError as error:
            raise DeadlineError("the deadline passed before the answer was complete") from error

    async def _attempt(self, errand: RelayRequest) -> pb.Setback | None:
        work, attempts = errand.work, errand.attempts

        def demand(timeout_s: float) -> pb.Demand:
            return write_demand(attempts.demand(timeout_s), errand.tier, work.trace)

        async with self._scheduler.book(demand, errand.deadline_s) as booking:
            if work.tiles and not booking.placement.HasField("prefill"):
                raise UnavailableError("pictures need a prefill worker, and none is available")
            work.placement.CopyFrom(booking.placement)
            if booking.placement.note:
                attempts.moved(booking.placement.recipe)
                errand.watch.note = booking.placement.note
            work.answer[:] = attempts.answer
            if attempts.answer:  # they came with the first token
                work.ClearField("prompt_logprobs")
            work.preempted = attempts.was_preempted
            work.answer_tokens = attempts.answer_tokens
            if attempts.deep_tokens is not None:
                work.deep_tokens = attempts.deep_tokens
            last = await self._decode(errand, booking)
        if isinstance(last, LostError):
            return pb.Setback(failed_worker=booking.placement.decode.name, reason=str(last))
        if last.refusal:
            raise InvalidRequestError(last.refusal)
        if last.HasField("setback"):
            return last.setback
        errand.deliver(last)  # only now, with the booking closed
        return None

    async def _decode(self, errand: RelayRequest, booking: Booking) -> pb.Token | LostError:
        """Returns how the attempt ended. Most tokens are passed on without waking this task."""
        news: asyncio.Queue[pb.Token | LostError | None] = asyncio.Queue()

        def hear(token: pb.Token | LostError) -> None:
            if isinstance(token, LostError) or token.refusal or token.HasField("setback"):
                news.put_nowait(token)
                return
            report = token.report
            errand.attempts.heard(token.id, report.recipe, report.deepened_tokens)
            errand.watch.heard(token, booking.placement)
            is_due = booking.count_token()
            if token.finish_reason:
                news.put_nowait(token)
                return
            errand.deliver(token)
            if is_due:
                news.put_nowait(None)

        with self._lines.attempt(errand.work, errand.left_s, hear):
            while (last := await news.get()) is None:
                await booking.tell()
        return last
