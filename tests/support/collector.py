"""An OTLP collector that keeps what it is sent."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []  # each with its service's name

    def Export(self, request, context):
        for batch in request.resource_spans:
            named = {one.key: one.value.string_value for one in batch.resource.attributes}
            spans = [span for scope in batch.scope_spans for span in scope.spans]
            self.spans += [(named["service.name"], span) for span in spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None).wait()
