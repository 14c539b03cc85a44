"""Turns an answer's tokens into text, piece by piece, and ends it at a stop string."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """A token's text depends on its neighbours: a character may span several tokens, and a
    leading space may vanish at the start of a text. So each is decoded after those before it.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt[-_CONTEXT_TOKENS:])
        self._given = len(self._window)  # tokens of the window whose text has gone out

    def push(self, token: int | None, last: bool) -> str:
        """None stands for a token whose text is not part of the answer."""
        if token is not None:
            self._window.append(token)
        before = self._decode(self._window[: self._given])
        text = self._decode(self._window)
        if not last and (len(text) <= len(before) or text.endswith(_INCOMPLETE)):
            return ""
        self._window = self._window[self._given :]
        self._given = len(self._window)
        if not text.startswith(before):  # the prompt ended inside a character
            before = before.rstrip(_INCOMPLETE)
        return text[len(before) :]


class StopMatcher:
    """Holds text back while it could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    @property
    def held_chars(self) -> int:
        return len(self._held)

    def push(self, piece: str, last: bool, may_stop: bool = True) -> str:
        """The stop that is complete first wins, so that the tokens' boundaries do not matter."""
        if not self._stops:
            return piece
        text = self._held + piece
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if found and may_stop:
            self.stopped = True
            return text[: min(found)[1]]
        safe = len(text) if last else unfinished_from(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


def unfinished_from(text: str, wanted: Sequence[str]) -> int:
    """Where the longest end of the text begins that more text could make one of the wanted."""
    starts = range(max(len(text) - max(map(len, wanted)) + 1, 0), len(text))
    possible = (at for at in starts if any(one.startswith(text[at:]) for one in wanted))
    return next(possible, len(text))
