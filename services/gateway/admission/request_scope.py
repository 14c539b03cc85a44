"""Wraps every call on either API: authenticates it, counts it, traces it and logs it."""

import logging
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Usage
from shoal.services.config.authentication import Authenticator
from shoal.services.gateway.admin.request_timer import CallTimers, RequestStats
from shoal.services.gateway.admission.stream_limiter import StreamLimiter
from shoal.services.gateway.admission.sweeper import Sweeper
from shoal.services.infra.tracing import CONTEXT_HEADERS, Tracer, Value
from shoal.services.scheduler.core.tenants import Tenant

REQUEST_ID = "x-request-id"
logger = logging.getLogger(__name__)


@dataclass
class ApiCall:
    """What is known of a client's call besides its request: who made it, and how it is going."""

    tenant: Tenant
    trace: pb.Trace
    deadline_s: float
    timers: CallTimers
    # Over all the answers so far. Each prompt counts once, however many answers it has.
    usage: Usage = field(default_factory=Usage)
    cached_tokens: int = 0

    @property
    def left_s(self) -> float:
        return self.deadline_s - time.monotonic()


def request_id_in(headers: Mapping[str, str]) -> str:
    """Returns the client's request id if it is safe in a log and a header, or else a new one."""
    request_id = headers.get(REQUEST_ID, "")
    return (
        request_id
        if re.fullmatch(r"[\w.:/+=@-]{1,128}", request_id, re.ASCII)
        else uuid.uuid4().hex
    )


class RequestScope:
    """Opens and closes the `ApiCall` within which a request is served."""

    def __init__(
        self,
        authenticator: Authenticator,
        limiter: StreamLimiter,
        stats: RequestStats,
        tracer: Tracer,
        timeout_s: float,
    ) -> None:
        self.authenticator = authenticator
        self.sweeper = Sweeper()
        self._limiter = limiter
        self._stats = stats
        self._tracer = tracer
        self._timeout_s = timeout_s

    @contextmanager
    def receive(
        self,
        route: str,
        headers: Mapping[str, str],
        request_id: str,
        client: str,
        timeout_s: float | None = None,
    ) -> Iterator[ApiCall]:
        """Admits a call, and logs its outcome on leaving. `timeout_s` is the client's own."""
        timeout_s = self._timeout_s if timeout_s is None else min(timeout_s, self._timeout_s)
        context = {name: headers[name] for name in CONTEXT_HEADERS if name in headers}
        context = {name: value for name, value in context.items() if value.isascii()}
        started_s, call, outcome = time.monotonic(), None, "abandoned"
        with self._tracer.span("request", pb.Trace(request_id=request_id, context=context)) as span:
            try:
                tenant = self.authenticator.access.tenant(headers.get("authorization"))
                with self._stats.time_call(tenant.tier) as timers:
                    call = ApiCall(tenant, span.onward, started_s + timeout_s, timers)
                    with self._limiter.hold(tenant.name, 1):
                        yield call
                outcome = "ok" if timers.are_finished else outcome
            except Exception as error:  # whose message may quote the prompt
                outcome = type(error).__name__
                raise
            finally:
                if call is not None and call.usage.completion_tokens:
                    self._count_tokens(call)
                fields = {"route": route, "client": client, "outcome": outcome, **_log_fields(call)}
                span.note(**fields)
                duration = {"duration_s": round(time.monotonic() - started_s, 4)}
                logger.info("request", extra={"fields": fields | duration})

    def _count_tokens(self, call: ApiCall) -> None:
        usage = call.usage
        self._stats.private_metrics.count_tokens(
            call.tenant.name, usage.prompt_tokens, call.cached_tokens, usage.completion_tokens
        )


def _log_fields(call: ApiCall | None) -> dict[str, Value]:
    if call is None:
        return {}
    fields: dict[str, Value] = {"tenant": call.tenant.name}
    if started := [timer for timer in call.timers.answers if timer.answer_tokens]:
        fields |= {
            "recipe": started[0].report.recipe,
            "answers": len(call.timers.answers),
            "prompt_tokens": call.usage.prompt_tokens,
            "cached_tokens": call.cached_tokens,
            "completion_tokens": call.usage.completion_tokens,
            "ttft_s": round(min(timer.ttft_s for timer in started), 4),
        }
    return fields
