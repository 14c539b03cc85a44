"""What every call goes through, on either API: its id, key and seat, its span and its log line."""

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
from shoal.services.gateway.admin.request_timer import Watcher, Watches
from shoal.services.gateway.admission.stream_limiter import StreamLimiter
from shoal.services.gateway.admission.sweeper import Sweeper
from shoal.services.infra.tracing import CONTEXT_HEADERS, Tracer, Value
from shoal.services.scheduler.core.tenants import Tenant

REQUEST_ID = "x-request-id"
logger = logging.getLogger(__name__)


@dataclass
class ApiCall:
    tenant: Tenant
    trace: pb.Trace
    watches: Watches
    # Over all the answers so far. Each prompt counts once, however many answers it has.
    usage: Usage = field(default_factory=Usage)
    cached_tokens: int = 0


def request_id_in(headers: Mapping[str, str]) -> str:
    """The client's, if that is fit for a log and a header."""
    given = headers.get(REQUEST_ID, "")
    return given if re.fullmatch(r"[\w.:/+=@-]{1,128}", given, re.ASCII) else uuid.uuid4().hex


class RequestScope:
    def __init__(
        self, door: Authenticator, seats: StreamLimiter, watcher: Watcher, tracer: Tracer
    ) -> None:
        self.door = door
        self.sweeper = Sweeper()
        self._seats = seats
        self._watcher = watcher
        self._tracer = tracer

    @contextmanager
    def receive(
        self, route: str, headers: Mapping[str, str], request_id: str, client: str
    ) -> Iterator[ApiCall]:
        context = {name: headers[name] for name in CONTEXT_HEADERS if name in headers}
        context = {name: value for name, value in context.items() if value.isascii()}
        started_s, call, outcome = time.monotonic(), None, "abandoned"
        with self._tracer.span("request", pb.Trace(request_id=request_id, context=context)) as span:
            try:
                tenant = self.door.access.tenant(headers.get("authorization"))
                with self._watcher.watching(tenant.tier) as watches:
                    call = ApiCall(tenant, span.onward, watches)
                    with self._seats.taken(tenant.name, 1):
                        yield call
                outcome = "ok" if watches.are_finished else outcome
            except Exception as error:  # whose message may quote the prompt
                outcome = type(error).__name__
                raise
            finally:
                facts = {"route": route, "client": client, "outcome": outcome, **_facts_of(call)}
                span.note(**facts)
                took = {"duration_s": round(time.monotonic() - started_s, 4)}
                logger.info("request", extra={"fields": facts | took})


def _facts_of(call: ApiCall | None) -> dict[str, Value]:
    if call is None:
        return {}
    facts: dict[str, Value] = {"tenant": call.tenant.name}
    if begun := [watch for watch in call.watches.all if watch.answer_tokens]:
        facts |= {
            "recipe": begun[0].report.recipe,
            "answers": len(call.watches.all),
            "prompt_tokens": call.usage.prompt_tokens,
            "cached_tokens": call.cached_tokens,
            "completion_tokens": call.usage.completion_tokens,
            "ttft_s": round(min(watch.ttft_s for watch in begun), 4),
        }
    return facts
