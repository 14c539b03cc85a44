"""Sets up gRPC channels and servers, and carries Shoal's errors across them."""

import asyncio
import logging
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from shoal.services.infra.errors import (
    DeadlineError,
    InvalidRequestError,
    LostError,
    OverloadedError,
    ShoalError,
    UnauthenticatedError,
    UnavailableError,
    UnknownModelError,
    first_line,
    shortened,
)
from shoal.services.infra.waiting import cancel_all

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

_INTERNAL_MESSAGE_BYTES = 64 * 2**20
_MOST_PENDING_CALLS = 2**16
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # a proxy in the environment is not an address we were given
    ("grpc.max_receive_message_length", _INTERNAL_MESSAGE_BYTES),
)
_CODES: dict[type[ShoalError], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_ERRORS = {code: kind for kind, code in _CODES.items()}
_SHOAL_ERROR = "shoal-error"  # a trailer that marks a status whose message we wrote
_RETRY_AFTER = "retry-after"
# The last is raised when gRPC's core has ended a call, and Python has yet to hear of it.
_CALL_HAS_ENDED = asyncio.InvalidStateError, grpc.RpcError, grpc.aio.InternalError
logger = logging.getLogger(__name__)


def join_address(host: str, port: int) -> str:
    """Returns HOST:PORT, with brackets around an IPv6 host."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class RunningServer:
    """Represents a running server, as its supervisor sees it."""

    address: str
    is_healthy: Callable[[], bool]
    # Stops taking work, and waits for what it has: so many seconds, or with None the usual time.
    drain: Callable[[float | None], Awaitable[None]]


Serve = Callable[[str], AbstractAsyncContextManager[RunningServer]]
"""Given the host to listen on, yields the server once it is ready."""


def new_server(
    host: str,
    port: int = 0,
    max_message_bytes: int = _INTERNAL_MESSAGE_BYTES,
    options: Sequence[tuple[str, int]] = (),
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    credentials: grpc.ServerCredentials | None = None,
) -> tuple[grpc.aio.Server, str]:
    """Returns a bound server that is not yet started, and its address."""
    options = (
        *options,
        ("grpc.so_reuseport", 0),  # or two services would share a port without a word
        ("grpc.max_receive_message_length", max_message_bytes),
        # Clients ping while they wait out a long prefill; by default gRPC hangs up on them.
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        # Past 1,000 calls that are yet to reach Python, gRPC would cancel some without a reason.
        ("grpc.server.max_pending_requests", _MOST_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _MOST_PENDING_CALLS),
    )
    server = grpc.aio.server(options=options, interceptors=interceptors)
    try:
        if credentials is None:
            bound = server.add_insecure_port(join_address(host, port))
        else:
            bound = server.add_secure_port(join_address(host, port), credentials)
    except RuntimeError as error:
        raise ShoalError(f"cannot listen on {join_address(host, port)}") from error
    return server, join_address(host, bound)


@asynccontextmanager
async def running(
    server: grpc.aio.Server, *loops: Coroutine[Any, Any, None]
) -> AsyncIterator[Callable[[], bool]]:
    """Runs a server with its background loops.

    Yields a function that says if all are still alive.
    """
    tasks = [asyncio.create_task(logged(loop)) for loop in loops]
    try:
        await server.start()
        yield lambda: not any(task.done() for task in tasks)
    finally:
        await server.stop(grace=None)
        await cancel_all(tasks)


async def logged(loop: Coroutine[Any, Any, None]) -> None:
    """Runs a task that nobody awaits, and logs its failure."""
    try:
        await loop
    except Exception:
        logger.exception("a server cannot go on")


def built(kind: type[M], fields: Mapping[str, Any]) -> M:
    """Builds a message.

    If protobuf refuses a value, such as too large a number, the error names its field.
    """
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (ValueError, OverflowError, TypeError) as error:
            raise InvalidRequestError(f"{name}: {shortened(first_line(error), 200)}") from error
    return message


def as_dict(message: Message) -> dict[str, Any]:
    """Converts a message for JSON, with the proto's own field names and with zeros written out."""
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


@asynccontextmanager
async def reporting_errors(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status that belongs to one of our errors."""
    try:
        yield
    except ShoalError as error:
        codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
        trailers = [(_SHOAL_ERROR, "1")]
        if isinstance(error, OverloadedError):
            trailers.append((_RETRY_AFTER, str(error.retry_after_s)))
        await context.abort(next(codes, grpc.StatusCode.INTERNAL), str(error), tuple(trailers))


@contextmanager
def calling(peer: str) -> Iterator[None]:
    """Turns a failed call back into one of our errors."""
    try:
        yield
    except grpc.RpcError as error:
        call: Any = error
        code, details = call.code(), call.details()
        trailers = {name: value for name, value in call.trailing_metadata() or ()}  # noqa: C416
        if _RETRY_AFTER in trailers:
            raise OverloadedError(details, int(trailers[_RETRY_AFTER])) from error
        if _SHOAL_ERROR in trailers:
            raise _ERRORS.get(code, ShoalError)(details) from error
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise DeadlineError(f"the deadline passed while waiting for {peer}") from error
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise InvalidRequestError(f"too large for {peer}: {details}") from error
        raise LostError(f"{peer} is not answering ({details})") from error


@contextmanager
def stream_to(peer: str, call: Any) -> Iterator[Any]:
    """Guards a streaming call: translates its errors, and cancels it however the block ends."""
    try:
        with calling(peer):
            yield call
    finally:
        call.cancel()


async def exchange(call: Any, message: Any) -> Any:
    """Sends one message on a two-way stream, and reads the one that answers it."""
    await send(call, message)
    reply = await call.read()
    if reply is grpc.aio.EOF:
        raise LostError("the other end closed a call early")
    return reply


async def send(call: Any, message: Any) -> None:
    """Writes to a stream.

    If the call has ended the message is dropped, and the next read says why.
    """
    with suppress(*_CALL_HAS_ENDED):
        await call.write(message)


async def stop_sending(call: Any) -> None:
    """Closes our side of a stream, unless the call has ended."""
    with suppress(*_CALL_HAS_ENDED):
        await call.done_writing()
