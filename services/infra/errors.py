"""Defines the errors that a user can act on. Each message is one line that names the cause."""

import math
import re
from collections.abc import Iterable

_QUOTED_CHARS = 80


class ShoalError(Exception):
    """An error of this kind is shown as it is, without a traceback."""


class InvalidRequestError(ShoalError):
    """The input is malformed, too long or unsupported. The message starts with the field."""


class TooLargeError(InvalidRequestError):
    """A request's body is over the limit."""


class ContextLengthError(InvalidRequestError):
    """A prompt, or a prompt and its answer, cannot fit the model's context."""


class UnknownModelError(ShoalError):
    """The model that was named is not served, or cannot be found."""


class NotFoundError(ShoalError):
    """A stored response has expired, or never was this tenant's."""


class UnauthenticatedError(ShoalError):
    """A key or the cluster secret is missing or wrong."""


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
    """A request's deadline passed before it was answered."""


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def shortened(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else text[:most_chars] + "..."


def quoted(text: str) -> str:
    """Quotes a client's text so that it fits a one-line message and a gRPC trailer."""
    return repr(shortened(text, _QUOTED_CHARS))


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns an ending for the message about an unknown name, if it misspells a known one.

    A name with another word in it gets none, since it may well mean the opposite.
    """
    given = _words(name)
    near = [
        (typos, candidate)
        for candidate in known
        if (typos := _typos(given, _words(candidate))) is not None
    ]
    return f"; did you mean {min(near)[1]}?" if near else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _typos(given: list[str], meant: list[str]) -> int | None:
    """Counts the misspelt words, or returns None if any is a different word."""
    if "".join(given) == "".join(meant):
        return 0
    if len(given) != len(meant):
        return 1 if _is_typo("".join(given), "".join(meant)) else None
    wrong = [(word, other) for word, other in zip(given, meant, strict=True) if word != other]
    return len(wrong) if all(_is_typo(*pair) for pair in wrong) else None


def _is_typo(given: str, meant: str) -> bool:
    """Says whether one letter is extra, missing or wrong, or two have changed places."""
    if len(given) == len(meant) == 1:  # top_a is not a misspelling of top_p
        return False
    pairs = enumerate(zip(given, meant, strict=False))
    at = next((at for at, (letter, other) in pairs if letter != other), min(len(given), len(meant)))
    given, meant = given[at:], meant[at:]
    is_swap = given[1::-1] + given[2:] == meant
    return is_swap or given[1:] in (meant, meant[1:]) or given == meant[1:]
