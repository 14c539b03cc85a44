"""Runs the attempts that gateways send, and returns their tokens or the reason for a retry."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from shoal.proto import worker_pb2 as pb
from shoal.proto import worker_pb2_grpc as stubs
from shoal.services.infra import rpc
from shoal.services.infra.errors import InvalidRequestError, PreemptedError, ShoalError, first_line
from shoal.services.infra.outbox import Outbox
from shoal.services.infra.tracing import Tracer
from shoal.services.infra.waiting import cancel_all
from shoal.services.workers.common.membership import Membership
from shoal.services.workers.decode.handoff import HandoffError

GenerateTokens = Callable[[pb.DecodeRequest, float], AsyncGenerator[pb.Token]]
"""Yields a request's tokens, given the request and its timeout in seconds."""

_LATE_S = 1  # the gateway cancels at the deadline, so ours is only for when it cannot
logger = logging.getLogger(__name__)


class DecodeServicer(stubs.DecodeServicer):
    """Serves each gateway's stream, with a task for each attempt on it."""

    def __init__(self, membership: Membership, generate: GenerateTokens, tracer: Tracer) -> None:
        self._membership = membership
        self._generate = generate
        self._tracer = tracer

    async def Generate(self, batches: AsyncIterator[pb.Batch], context: rpc.Context) -> None:
        outbox = Outbox()
        attempts: dict[int, asyncio.Task[None]] = {}

        def start(command: pb.Command) -> None:
            attempts[command.attempt] = task = asyncio.create_task(self._run(command, outbox))
            task.add_done_callback(lambda _: attempts.pop(command.attempt))

        sending = asyncio.create_task(outbox.send_for_ever(context.write))
        try:
            async for batch in batches:
                for command in map(pb.Command.FromString, batch.items):
                    if command.HasField("start"):
                        start(command)
                    elif command.attempt in attempts:
                        attempts[command.attempt].cancel()
        finally:
            # A second cancellation would interrupt the tidying after the first.
            running = [task for task in attempts.values() if not task.cancelling()]
            await cancel_all([sending, *running])

    async def _run(self, command: pb.Command, outbox: Outbox) -> None:
        request, timeout_s = command.start, command.timeout_s + _LATE_S
        try:
            with (
                self._tracer.span("decode", request.trace) as span,
                self._membership.serving(request.placement.decode_share),
            ):
                request.trace.CopyFrom(span.onward)
                span.note(replayed_tokens=len(request.answer))
                tokens = self._generate(request, timeout_s)
                async with asyncio.timeout(timeout_s), aclosing(tokens):
                    async for token in tokens:
                        token.attempt = command.attempt
                        outbox.put(token)
        except InvalidRequestError as error:
            outbox.put(pb.Token(attempt=command.attempt, refusal=str(error)))
        except Exception as error:
            if not isinstance(error, ShoalError | TimeoutError):
                logger.exception("an attempt failed")
            outbox.put(pb.Token(attempt=command.attempt, setback=_failure(error, request)))


def _failure(error: Exception, request: pb.DecodeRequest) -> pb.Setback:
    if isinstance(error, PreemptedError):
        return pb.Setback(reason="preempted")
    placement = request.placement
    failed = placement.prefill if isinstance(error, HandoffError) else placement.decode
    return pb.Setback(failed_worker=failed.name, reason=first_line(error))
