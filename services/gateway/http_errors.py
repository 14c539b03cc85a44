"""Turns our errors into HTTP statuses, with bodies in OpenAI's form or Anthropic's."""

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
    errors.NotFoundError: 404,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}
MESSAGES_PATH = "/v1/messages"
_MESSAGES_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def status_of(error: errors.ShoalError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_body(path: str, status: int, error: Exception | str) -> dict[str, Any]:
    """Returns an error in the form of the API that the path belongs to."""
    is_overlong = isinstance(error, errors.ContextLengthError)
    if path.startswith(MESSAGES_PATH):  # whose clients know an overlong prompt by these words
        message = f"prompt is too long: {error}" if is_overlong else str(error)
        kind = _MESSAGES_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "context_length_exceeded" if is_overlong else status
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answers an error from any handler with its status, headers and JSON body."""
    headers = {}
    problem: Exception | str
    try:
        return await handler(request)
    except errors.ShoalError as error:
        status, problem = status_of(error), error
        if isinstance(error, errors.OverloadedError):
            headers["Retry-After"] = str(error.retry_after_s)
        if isinstance(error, errors.UnauthenticatedError):
            headers["WWW-Authenticate"] = "Bearer"
    except TimeoutError:
        if request.writer.output_size and request.transport:  # it has stopped reading its stream
            request.transport.abort()
        status, problem = 504, "the deadline passed while waiting for the client"
    except web.HTTPException as error:
        status, problem = error.status, f"{request.method} {quoted(request.path)}: {error.reason}"
    body = error_body(request.path, status, problem)
    return web.json_response(body, status=status, headers=headers)
