"""Lets a parser read an answer as if it were all there, though it comes a token at a time.

A parser is a generator. Each method here that may have to wait for more text is one too, and is
called with `yield from`. No character is looked at more than a few times.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A part of a parser. It yields whenever it needs more text."""
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the parser expects here."""


class Scanner:
    """The unread end of an answer.

    A tag that the vocabulary has a token for counts only where the model wrote that token. The
    same characters in other tokens are text that the model is quoting.
    """

    def __init__(self, token_tags: Collection[str]) -> None:
        self._token_tags = token_tags
        self._token_starts: set[int] = set()  # as offsets in the whole answer
        self._text = ""
        self._text_start = 0  # likewise
        self._at = 0  # in `_text`
        self._has_ended = False
        self._recorded: list[str] | None = None
        self._recorded_chars = 0

    @property
    def held_chars(self) -> int:
        """Counts the characters that are unread, or recorded."""
        return len(self._text) - self._at + self._recorded_chars

    def feed(self, piece: str, last: bool) -> None:
        self._text_start += self._at
        self._text, self._at, self._has_ended = self._text[self._at :] + piece, 0, last

    def mark_token(self, offset: int) -> None:
        """Notes that a tag's own token begins at this offset in the whole answer."""
        self._token_starts.add(offset)

    def record(self) -> None:
        """Keeps all that is read from here on, and forgets what was kept before."""
        self._recorded, self._recorded_chars = [], 0

    def stop_recording(self) -> str:
        """Returns what was read since `record`."""
        recorded, self._recorded, self._recorded_chars = self._recorded, None, 0
        return "".join(recorded or ())

    def peek(self, *tags: str) -> Reading[str]:
        """Returns the tag that comes next, or "" if none of them does."""
        while True:
            may_come = False
            for tag in tags:
                ahead = self._text[self._at : self._at + len(tag)]
                if ahead == tag and self._counts(tag, self._at):
                    return tag
                may_come |= len(ahead) < len(tag) and tag.startswith(ahead)
            if self._has_ended or not may_come:
                return ""
            yield

    def accept(self, *tags: str) -> Reading[str]:
        """Reads and returns the tag that comes next, or returns "" if none of them does."""
        return self._advance(len((yield from self.peek(*tags))))

    def expect(self, *tags: str) -> Reading[str]:
        """Reads any blank space, and then one of the tags."""
        yield from self.skip_space()
        if not (tag := (yield from self.accept(*tags))):
            raise MalformedError
        return tag

    def take(self, count: int) -> Reading[str]:
        while len(self._text) - self._at < count:
            if self._has_ended:
                raise MalformedError
            yield
        return self._advance(count)

    def copy_run(self, run: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Reads as much as matches a pattern of the form `[...]*`."""
        while True:
            match = run.match(self._text, self._at)
            if match and match[0]:
                emit(self._advance(len(match[0])))
            if self._at < len(self._text) or self._has_ended:
                return
            yield

    def read_run(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_run(run, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        return self.read_run(_SPACE)

    def copy_until(self, tags: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Reads up to the first of the tags, and returns it unread. At the end it returns ""."""
        pattern = _whole_or_begun(tags)
        while True:
            end, tag = self._find(pattern, tags)
            if end > self._at:
                emit(self._advance(end - self._at))
            if tag or self._has_ended:
                return tag
            yield

    def read_until(self, tags: tuple[str, ...]) -> Reading[str]:
        """Returns the text before the first of the tags, which must come."""
        pieces: list[str] = []
        if not (yield from self.copy_until(tags, pieces.append)):
            raise MalformedError
        return "".join(pieces)

    def _find(self, pattern: re.Pattern[str], tags: tuple[str, ...]) -> tuple[int, str]:
        """Returns where the first tag is, or may be beginning, and the tag if it is complete."""
        at = self._at
        while match := pattern.search(self._text, at):
            if match[0] not in tags:
                if not self._has_ended:
                    return match.start(), ""
            elif self._counts(match[0], match.start()):
                return match.start(), match[0]
            at = match.start() + 1
        return len(self._text), ""

    def _counts(self, tag: str, at: int) -> bool:
        return tag not in self._token_tags or self._text_start + at in self._token_starts

    def _advance(self, count: int) -> str:
        read = self._text[self._at : self._at + count]
        self._at += count
        if self._recorded is not None:
            self._recorded.append(read)
            self._recorded_chars += count
        return read


@cache
def _whole_or_begun(tags: tuple[str, ...]) -> re.Pattern[str]:
    """Matches any of the tags, or the beginning of one at the end of a text."""
    begun = [re.escape(tag[:end]) + r"\Z" for tag in tags for end in range(1, len(tag))]
    return re.compile("|".join([*map(re.escape, tags), *begun]) or "(?!)")
