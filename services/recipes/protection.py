"""Finds the tokens that pruning must keep: the system prompt, the question, and marked spans."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from shoal.services.engine.tokenizer import Tokenizer

QUESTION_TOKENS = 512  # a longer message or paragraph is taken to be mostly a document
_BLANK_LINE = re.compile(rb"\n\s*\n")


class Spelling:
    """A prompt as bytes, so that a text can be found however it was tokenised."""

    def __init__(self, tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
        token_bytes = {token: tokenizer.bytes_of(token) for token in {*tokens}}
        self._text = b"".join(token_bytes[token] for token in tokens)
        self._starts = [0, *accumulate(len(token_bytes[token]) for token in tokens)]
        visual = (at for at, token in enumerate(tokens) if not token_bytes[token])
        self._first_visual_token = next(visual, None)

    def holds(self, text: str) -> bool:
        """Says whether the prompt contains this text."""
        return _stripped_bytes(text) in self._text

    def protected(self, messages: Sequence[tuple[str, str]], marked: Iterable[str]) -> list[range]:
        """Returns the token ranges to keep, sorted and disjoint.

        `messages` has each message's role and content, and is empty for a plain prompt.
        """
        system = [content for role, content in messages if role == "system"]
        spans = [span for text in (*system, *marked) for span in self._occurrences(text)]
        spans += [self._preamble(messages), self._question(messages)]
        merged: list[range] = []
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        return merged

    def _preamble(self, messages: Sequence[tuple[str, str]]) -> range:
        """Finds what the template put before the first message: tools, or its system prompt."""
        at = 0
        for role, content in messages:
            at = max(self._text.find(_stripped_bytes(content), at), at)
            if role != "system":
                break
            at += len(_stripped_bytes(content))
        return self._token_range(0, at)[: self._first_visual_token]

    def _question(self, messages: Sequence[tuple[str, str]]) -> range:
        """Finds the user's last message if it is short, or else its last paragraph if that is."""
        asked = [_stripped_bytes(content) for role, content in messages if role == "user"]
        message = asked[-1] if asked else self._text.strip()
        for text in (message, _BLANK_LINE.split(message)[-1]):
            at = self._text.rfind(text)
            if at >= 0 and len(span := self._token_range(at, at + len(text))) <= QUESTION_TOKENS:
                return span
        return range(0)

    def _occurrences(self, text: str) -> Iterator[range]:
        wanted, at = _stripped_bytes(text), 0
        while wanted and (at := self._text.find(wanted, at)) >= 0:
            yield self._token_range(at, at := at + len(wanted))

    def _token_range(self, start: int, end: int) -> range:
        return range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))


def _stripped_bytes(text: str) -> bytes:
    """Encodes a text without the outer whitespace, which a chat template may trim."""
    return text.strip().encode(errors="replace")
