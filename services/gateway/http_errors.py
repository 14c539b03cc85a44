"""Turns our errors into HTTP statuses, with bodies in OpenAI's form."""

from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from shoal.services.infra import errors
from shoal.services.infra.errors import quoted

_STATUSES: dict[type[errors.ShoalError], int] = {
    errors.TooLargeError: 413,
    errors.InvalidRequestError: 400,
    errors.UnauthenticatedError: 401,
    errors.UnknownModelError: 404,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}


def status_of(error: errors.ShoalError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answers an error from any handler with its status, headers and JSON body."""
    headers = {}
    try:
        return await handler(request)
    except errors.ShoalError as error:
        status, message = status_of(error), str(error)
        if isinstance(error, errors.OverloadedError):
            headers["Retry-After"] = str(error.retry_after_s)
        if isinstance(error, errors.UnauthenticatedError):
            headers["WWW-Authenticate"] = "Bearer"
    except TimeoutError:
        if request.writer.output_size and request.transport:  # it has stopped reading its stream
            request.transport.abort()
        status, message = 504, "the deadline passed while waiting for the client"
    except web.HTTPException as error:
        status, message = error.status, f"{request.method} {quoted(request.path)}: {error.reason}"
    return web.json_response(error_body(status, message), status=status, headers=headers)
