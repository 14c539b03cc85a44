"""Converts between the worker protocol's messages and the values that workers use."""

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import TokenSpan
from shoal.services.kv_cache.block_manager import Owner


def to_span(rows: range) -> TokenSpan:
    return TokenSpan(start=rows.start, end=rows.stop)


def to_range(span: TokenSpan) -> range:
    return range(span.start, span.end)


def owner_of(scope: pb.Scope, ranks: int = 1) -> Owner:
    """Returns the scope's tenant, with the share of its cache quota that falls to one rank."""
    return Owner(scope.owner, scope.cap_bytes // ranks if scope.HasField("cap_bytes") else None)
