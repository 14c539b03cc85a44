"""Errors that a user can act on. Each message is one line that names the cause."""

import difflib
import math
from collections.abc import Iterable

_QUOTED_CHARS = 80


class ShoalError(Exception):
    """Shown as it is, without a traceback."""


class InvalidRequestError(ShoalError):
    """Bad, overlong or unsupported input. The message starts with the field."""


class TooLargeError(InvalidRequestError):
    """A body past the limit."""


class UnknownModelError(ShoalError):
    pass


class UnauthenticatedError(ShoalError):
    pass


class OverloadedError(ShoalError):
    """A queue or a quota is full; the same request may succeed later."""

    def __init__(self, message: str, retry_after_s: float = 1) -> None:
        super().__init__(message)
        self.retry_after_s = max(math.ceil(retry_after_s), 1)


class UnavailableError(ShoalError):
    """No worker can serve the request, or the one that did has gone."""


class LostError(UnavailableError):
    """The other process did not say why a call ended: it may be dead, frozen or cut off."""


class PreemptedError(ShoalError):
    """A decode worker took a request's blocks back. The client never sees this."""


class DeadlineError(ShoalError):
    pass


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def shortened(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else text[:most_chars] + "..."


def quoted(text: str) -> str:
    """A client's text, made fit for a one-line message and for a gRPC trailer."""
    return repr(shortened(text, _QUOTED_CHARS))


def nearest(name: str, known: Iterable[str]) -> str:
    """An ending for the message about an unknown name."""
    near = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {near[0]}?" if near else ""
