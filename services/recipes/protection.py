"""Finds the tokens that pruning must keep: the system prompt, the question, and marked spans."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from shoal.services.engine.tokenizer import Tokenizer

QUESTION_TOKENS = 512  # a longer message or paragraph is taken to be mostly a document
_BLANK_LINE = re.compile(rb"\n\s*\n")


class Spelling:
    """A prompt's bytes, in which text is found whatever tokens it has become."""

    def __init__(self, tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
        spelt = {token: tokenizer.bytes_of(token) for token in {*tokens}}
        self._text = b"".join(spelt[token] for token in tokens)
        self._starts = [0, *accumulate(len(spelt[token]) for token in tokens)]
        self._first_picture = next((at for at, one in enumerate(tokens) if not spelt[one]), None)

    def holds(self, text: str) -> bool:
        return _encoded(text) in self._text

    def protected(self, turns: Sequence[tuple[str, str]], marked: Iterable[str]) -> list[range]:
        """In order, and apart. `turns` are each message's role and content, if there are any."""
        system = [content for role, content in turns if role == "system"]
        spans = [span for text in (*system, *marked) for span in self._everywhere(text)]
        spans += [self._opening(turns), self._question(turns)]
        merged: list[range] = []
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        return merged

    def _opening(self, turns: Sequence[tuple[str, str]]) -> range:
        """What the template put before the first message: tools, or a system prompt of its own."""
        at = 0
        for role, content in turns:
            at = max(self._text.find(_encoded(content), at), at)
            if role != "system":
                break
            at += len(_encoded(content))
        return self._tokens(0, at)[: self._first_picture]

    def _question(self, turns: Sequence[tuple[str, str]]) -> range:
        """The user's last message if it is short, or else the last paragraph if that is."""
        asked = [_encoded(content) for role, content in turns if role == "user"]
        message = asked[-1] if asked else self._text.strip()
        for text in (message, _BLANK_LINE.split(message)[-1]):
            at = self._text.rfind(text)
            if at >= 0 and len(span := self._tokens(at, at + len(text))) <= QUESTION_TOKENS:
                return span
        return range(0)

    def _everywhere(self, text: str) -> Iterator[range]:
        wanted, at = _encoded(text), 0
        while wanted and (at := self._text.find(wanted, at)) >= 0:
            yield self._tokens(at, at := at + len(wanted))

    def _tokens(self, start: int, end: int) -> range:
        return range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))


def _encoded(text: str) -> bytes:
    """A template may trim it."""
    return text.strip().encode(errors="replace")
