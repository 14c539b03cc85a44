"""Compiles a grammar and computes its masks. This runs in a sandbox, and so without torch."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shoal.services.infra.errors import InvalidRequestError, shortened

_LIMITS = LLParserLimits(verbose_errors=False)
_CACHED_GRAMMARS = 8
# An answer whose masks take more than this runs at a lower priority from then on.
_FREE_S, _FREE_PER_TOKEN_S = 0.1, 0.005
_NICENESS = 10
# What an error says of our own grammar's text and options, which no client wrote or can change.
_OUR_GRAMMAR = re.compile(r"(?m)^at \d+\(\d+\): |^ *\d* \|.*|^ *\^+$|<non-verbose/>|Enable '.*")
SIMPLIFY = "use fewer alternatives, optional parts, repetitions or references"
_IN_PLAIN_WORDS = {
    "^NoExtension": "no text matches it, or none that begins as the answer has",
    r"^(?!.*Unsatisfiable).{0,80}(TooComplex|fuel|too many (states|expr|item)|too (big|large)|"
    r"Current row has)": f"it is too complex; {SIMPLIFY}",
}


class Masker:
    """Computes the token masks of one answer at a time. A mask has a bit for each token."""

    def __init__(self, definition: bytes, vocabulary: int, end_tokens: list[int]) -> None:
        """`definition` is the model's tokenizer.json."""
        self._tokenizer: LLTokenizer | None = None
        with suppress(ValueError):
            self._tokenizer = LLTokenizer(definition.decode(), vocabulary, end_tokens or None)
        self._compile_cached = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._matcher: LLMatcher | None = None
        self._field = ""
        self._free_s = _FREE_S

    def begin(self, lark: str, field: str, scope: bytes | None) -> bytes:
        """Returns the first mask. Only answers of one `scope` share a compiled grammar."""
        self._field, self._free_s = field, _FREE_S
        compiled = (self._compile if scope is None else self._compile_cached)(lark, scope)
        self._matcher = compiled.deep_copy()
        return self._mask(self._matcher)

    def advance(self, tokens: Sequence[int]) -> bytes:
        """Returns the mask for the token after these."""
        assert self._matcher is not None
        started_s, was_free = time.process_time(), self._free_s > 0
        self._matcher.consume_tokens(list(tokens))
        mask = self._mask(self._matcher)
        if was_free:
            self._free_s += len(tokens) * _FREE_PER_TOKEN_S - (time.process_time() - started_s)
            if self._free_s <= 0:
                os.nice(_NICENESS)
        return mask

    def _compile(self, lark: str, scope: bytes | None) -> LLMatcher:
        if self._tokenizer is None:
            raise InvalidRequestError(
                f"{self._field}: this needs a usable tokenizer.json, which the model lacks"
            )
        definition = LLMatcher.grammar_from_lark(lark)
        return LLMatcher(self._tokenizer, definition, log_level=0, limits=_LIMITS)

    def _mask(self, matcher: LLMatcher) -> bytes:
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            reason = _explained(matcher.get_error())
            raise InvalidRequestError(f"{self._field}: cannot be enforced: {reason}")
        return mask


def _explained(error: str) -> str:
    reason = shortened(" ".join(_OUR_GRAMMAR.sub("", error).split()), 300)
    known = (words for pattern, words in _IN_PLAIN_WORDS.items() if re.search(pattern, reason))
    return next(known, reason)
