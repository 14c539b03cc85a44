"""Turns an answer's tokens into text, piece by piece, and ends it at a stop string."""

from collections.abc import Callable, Sequence

CONTEXT_TOKENS = 4
_MOST_HELD_TOKENS = 64  # or bytes that never make a character would be decoded again and again
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes tokens incrementally, each after a few of those before it.

    A token's text depends on its neighbours: a character may span several tokens, and a leading
    space may vanish at the start of a text.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt[-CONTEXT_TOKENS:])
        self._emitted = len(self._window)  # tokens of the window whose text has gone out

    def push(self, token: int | None, last: bool) -> str:
        """Returns the text that a token completes. Pass None for one whose text is left out."""
        if token is not None:
            self._window.append(token)
        before = self._decode(self._window[: self._emitted])
        text = self._decode(self._window)
        may_wait = not last and len(self._window) - self._emitted < _MOST_HELD_TOKENS
        if may_wait and (len(text) <= len(before) or text.endswith(_INCOMPLETE)):
            return ""
        self._window = self._window[self._emitted :]
        self._emitted = len(self._window)
        if not text.startswith(before):  # the prompt ended inside a character
            before = before.rstrip(_INCOMPLETE)
        return text[len(before) :]


class StopMatcher:
    """Holds text back while it could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], includes_stop: bool = False) -> None:
        self.stop = ""  # the one that has ended the text
        self._stops = stops
        self._includes_stop = includes_stop
        self._held = ""

    @property
    def held_chars(self) -> int:
        return len(self._held)

    def push(self, piece: str, last: bool, may_stop: bool = True) -> str:
        """Returns the text that is safe to send. Of several stops, the first to complete wins."""
        if not self._stops:
            return piece
        text = self._held + piece
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if found and may_stop:
            end, start = min(found)
            self.stop = text[start:end]
            return text[: end if self._includes_stop else start]
        safe = len(text) if last else partial_match_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


def partial_match_start(text: str, targets: Sequence[str]) -> int:
    """Returns where the longest suffix starts that more text could turn into a target."""
    starts = range(max(len(text) - max(map(len, targets)) + 1, 0), len(text))
    possible = (at for at in starts if any(target.startswith(text[at:]) for target in targets))
    return next(possible, len(text))
