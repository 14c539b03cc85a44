"""Gets one answer's tokens from the workers, over as many attempts as that takes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from shoal.proto import worker_pb2 as pb
from shoal.services.gateway.admin.request_timer import RequestTimer
from shoal.services.gateway.admission.request_scope import ApiCall
from shoal.services.gateway.decode_streams import DecodeStreams
from shoal.services.gateway.planner import PlannedRequest
from shoal.services.gateway.scheduler_client import Reservation, SchedulerClient
from shoal.services.infra.errors import (
    DeadlineError,
    InvalidRequestError,
    LostError,
    UnavailableError,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RelayRequest:
    """One answer to get, and where its tokens go."""

    plan: PlannedRequest
    call: ApiCall
    timer: RequestTimer
    deliver: Callable[[pb.Token], None]


class Relay:
    """Runs attempts. Each is read only until the next begins, so a stale one can add nothing."""

    def __init__(self, scheduler: SchedulerClient, streams: DecodeStreams) -> None:
        self._scheduler = scheduler
        self._streams = streams

    async def run(self, request: RelayRequest) -> None:
        """Delivers the whole answer. It never waits for the client, so no worker does either."""
        attempts = request.plan.attempts
        try:
            async with asyncio.timeout(request.call.left_s):
                while failure := await self._attempt(request):
                    if failure.failed_worker:
                        logger.warning("an attempt at a request failed: %s", failure.reason)
                        await asyncio.sleep(attempts.failed(failure.failed_worker, failure.reason))
                    else:
                        attempts.preempted()
        except TimeoutError as error:
            raise DeadlineError("the deadline passed before the answer was complete") from error

    async def _attempt(self, request: RelayRequest) -> pb.Setback | None:
        """Places and runs one attempt. Returns why another is needed, if it is."""
        plan = request.plan
        async with self._scheduler.reserve(plan.attempts, request.call) as reservation:
            placement = reservation.placement
            if plan.request.tiles and not placement.HasField("prefill"):
                raise UnavailableError("images need a prefill worker, and none is available")
            if placement.note:
                plan.attempts.recipe_replaced(placement.recipe)
                request.timer.notes.append(placement.note)
            last = await self._decode(request, reservation)
        if last.refusal:
            raise InvalidRequestError(last.refusal)
        if last.HasField("setback"):
            request.timer.on_failure(last.setback, placement)
            return last.setback
        request.deliver(last)  # only now, so that the client's next request finds this one gone
        return None

    async def _decode(self, request: RelayRequest, reservation: Reservation) -> pb.Token:
        """Returns the attempt's last message. The others are delivered without waking this task."""
        placement = reservation.placement
        events: asyncio.Queue[pb.Token | None] = asyncio.Queue()  # None asks for a progress report

        def on_token(token: pb.Token | LostError) -> None:
            if isinstance(token, LostError):
                failure = pb.Setback(failed_worker=placement.decode.name, reason=str(token))
                token = pb.Token(setback=failure)
            if token.refusal or token.HasField("setback"):
                events.put_nowait(token)
                return
            request.plan.attempts.heard(token.id, token.report.recipe, token.report.deepened_tokens)
            request.timer.on_token(token, placement)
            is_report_due = reservation.count_token()
            if reservation.is_spent and not token.finish_reason:
                token.finish_reason = "length"
                request.timer.notes.append(reservation.refusal)
                cancel()
            if token.finish_reason:
                events.put_nowait(token)
                return
            request.deliver(token)
            if is_report_due:
                events.put_nowait(None)

        cancel = self._streams.start(_start_command(request, placement), on_token)
        try:
            while (last := await events.get()) is None:
                await reservation.report_progress()
                await reservation.extend_if_due()
        finally:
            cancel()
        return last


def _start_command(request: RelayRequest, placement: pb.Placement) -> pb.Command:
    """Returns a copy of the planned request, completed with what is particular to this attempt."""
    attempts = request.plan.attempts
    command = pb.Command(start=request.plan.request, timeout_s=request.call.left_s)
    command.start.MergeFrom(
        pb.DecodeRequest(
            placement=placement,
            trace=request.call.trace,
            answer=attempts.answer,
            answer_tokens=attempts.answer_tokens,
            deep_tokens=attempts.deep_tokens,
            preempted=attempts.was_preempted,
        )
    )
    if attempts.answer:  # they came with the first token
        command.start.ClearField("prompt_logprobs")
    return command
