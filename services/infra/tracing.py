"""Records OpenTelemetry spans.

They hold our own counts, times and names, and nothing that a client wrote but its request's id.
Parents are passed by hand, since a request's work outlives its tasks.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shoal import __version__
from shoal.proto import worker_pb2 as pb
from shoal.services.infra import rpc
from shoal.services.infra.logs import about_request

Value = str | int | float | bool
CONTEXT_HEADERS = ("traceparent", "tracestate")
_EXPORT_TIMEOUT_S = 2  # which is also what a collector that is down adds to stopping
_W3C = TraceContextTextMapPropagator()


class Span:
    """Represents one span of a request. `onward` is the context to send to the next process."""

    def __init__(self, inner: trace.Span, request_id: str) -> None:
        self._inner = inner
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(inner))
        self.onward = pb.Trace(request_id=request_id, context=carrier)

    def note(self, **values: Value) -> None:
        """Sets attributes in Shoal's own namespace."""
        self.set({f"shoal.{name}": value for name, value in values.items()})

    def set(self, attributes: Mapping[str, Value]) -> None:
        self._inner.set_attributes(attributes)


class Tracer:
    """Starts spans, which are exported only if there is a collector."""

    def __init__(self, inner: trace.Tracer | None = None) -> None:
        self._inner = inner

    @contextmanager
    def span(self, name: str, parent: pb.Trace) -> Iterator[Span]:
        """Opens a span.

        What is logged within it names the request, whether or not it is exported.
        """
        inner: trace.Span = trace.INVALID_SPAN
        if self._inner is not None:
            context = _W3C.extract(dict(parent.context))
            attributes = {"gen_ai.request.id": parent.request_id}
            inner = self._inner.start_span(name, context, trace.SpanKind.SERVER, attributes)
        try:
            with about_request(parent.request_id, inner.get_span_context().trace_id):
                yield Span(inner, parent.request_id)
        except Exception as error:  # whose message may quote the client
            inner.set_status(trace.StatusCode.ERROR)
            inner.set_attribute("error.type", type(error).__name__)
            raise
        finally:
            inner.end()


@asynccontextmanager
async def open_tracer(part: str, endpoint: str | None) -> AsyncIterator[Tracer]:
    """Yields a tracer for one part of the service.

    Spans go out in batches, from a thread whose queue drops what it has no room for.
    """
    if endpoint is None:
        yield Tracer()
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": f"shoal-{part}", "service.version": __version__})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = OTLPSpanExporter(
        endpoint,
        insecure=endpoint.startswith("http://"),
        timeout=_EXPORT_TIMEOUT_S,
        channel_options=rpc.CHANNEL_OPTIONS,  # type: ignore[arg-type]
    )
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield Tracer(provider.get_tracer("shoal"))
    finally:
        await asyncio.to_thread(provider.shutdown)
