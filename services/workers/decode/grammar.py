"""Keeps answers within their grammars. All the work is on threads apart from the model's."""

import asyncio
import re
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.services.errors import InvalidRequestError, shortened

_LIMITS = LLParserLimits(verbose_errors=False)
# What an error says of our own grammar's text and options, which no client wrote or can change.
_OUR_GRAMMAR = re.compile(r"(?m)^at \d+\(\d+\): |^ *\d* \|.*|^ *\^+$|<non-verbose/>|Enable '.*")


class GrammarMatcher:
    """One answer's place in its grammar."""

    def __init__(
        self, matcher: LLMatcher, field: str, vocabulary: int, threads: ThreadPoolExecutor
    ) -> None:
        self._matcher = matcher
        self._field = field
        self._vocabulary = vocabulary
        self._threads = threads
        self._mask: Future[Tensor] = Future()

    def advance(self, tokens: Sequence[int]) -> None:
        """Starts on the mask for the token after these. The last mask must be complete."""
        self._mask = self._threads.submit(self._mask_after, list(tokens))

    def allowed(self, patience_s: float) -> Tensor | None:
        """A flag for each token; None if that is not known in time, or the grammar has failed."""
        done = wait([self._mask], patience_s).done
        return self._mask.result() if done and not self._mask.exception() else None

    async def ready(self) -> None:
        await asyncio.wrap_future(self._mask)

    def _mask_after(self, tokens: list[int]) -> Tensor:
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            reason = shortened(" ".join(_OUR_GRAMMAR.sub("", matcher.get_error()).split()), 300)
            raise InvalidRequestError(f"{self._field}: cannot be enforced: {reason}")
        flags = np.unpackbits(bits, count=self._vocabulary, bitorder="little")
        return torch.from_numpy(flags.view(np.bool_))


class Grammars:
    def __init__(
        self, folder: Path, vocabulary: int, end_tokens: Collection[int], most_answers: int
    ) -> None:
        self._vocabulary = vocabulary
        # One for each answer, so that a slow grammar holds up no other.
        self._threads = ThreadPoolExecutor(most_answers, "grammar")
        # Now, since no other thread can run while it loads.
        self._tokenizer: LLTokenizer | None = None
        with suppress(OSError, ValueError):
            definition = (folder / "tokenizer.json").read_text("utf-8")
            self._tokenizer = LLTokenizer(definition, vocabulary, sorted(end_tokens) or None)

    async def guide(self, grammar: pb.Grammar, answer: Sequence[int]) -> GrammarMatcher:
        """With its first mask ready. `answer` is what earlier attempts made."""
        matcher = await asyncio.wrap_future(self._threads.submit(self._compile, grammar))
        guide = GrammarMatcher(matcher, grammar.field, self._vocabulary, self._threads)
        guide.advance(answer)
        await guide.ready()
        return guide

    def _compile(self, grammar: pb.Grammar) -> LLMatcher:
        if self._tokenizer is None:
            raise InvalidRequestError(
                f"{grammar.field}: this needs a usable tokenizer.json, which the model lacks"
            )
        definition = LLMatcher.grammar_from_lark(grammar.lark)
        return LLMatcher(self._tokenizer, definition, log_level=0, limits=_LIMITS)
