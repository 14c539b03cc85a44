"""Constrains answers to their grammars. Each runs in a sandbox, so none can harm the worker."""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.services.infra.sandbox.budget import MIB, SandboxBudget
from shoal.services.infra.sandbox.pool import Sandbox, SandboxPool
from shoal.services.workers.decode.masks import SIMPLIFY, Masker

_CPU_S = 1  # for compiling, and again for each mask
_REPLAY_S = 0.001  # more for each token that an earlier attempt made
_MEMORY_BYTES = 256 * MIB  # for the whole answer


class GrammarMatcher:
    """Follows one answer through its grammar, and computes each token mask in the background."""

    def __init__(
        self, sandbox: Sandbox[Masker], field: str, vocabulary: int, threads: ThreadPoolExecutor
    ) -> None:
        self._sandbox = sandbox
        self._field = field
        self._vocabulary = vocabulary
        self._threads = threads
        self._mask: Future[Tensor] = Future()

    async def begin(self, lark: str, scope: bytes | None, answer: Sequence[int]) -> None:
        """Compiles the grammar, and makes the mask for the token after `answer`."""
        compiling = partial(Masker.begin, lark=lark, field=self._field, scope=scope)
        bits = await self._sandbox.run(compiling, self._budget("compiling"))
        if answer:
            replaying = partial(Masker.advance, tokens=list(answer))
            bits = await self._sandbox.run(replaying, self._budget("following", len(answer)))
        self._mask.set_result(self._unpack(bits))

    def advance(self, tokens: Sequence[int]) -> None:
        """Starts on the mask for the token after these. The last mask must be complete."""
        self._mask = self._threads.submit(self._mask_after, list(tokens))

    def allowed(self, timeout_s: float) -> Tensor | None:
        """Returns a flag for each token, or None if the mask is late or the grammar has failed."""
        mask = self._mask
        is_known = wait([mask], timeout_s).done and not mask.cancelled() and not mask.exception()
        return mask.result() if is_known else None

    async def ready(self) -> None:
        """Waits for the next mask, and raises if the grammar has failed."""
        await asyncio.wrap_future(self._mask)

    def close(self) -> None:
        """Ends the work on any mask. A step that is still running finds that it has failed."""
        self._sandbox.close()

    def _mask_after(self, tokens: list[int]) -> Tensor:
        advancing = partial(Masker.advance, tokens=tokens)
        return self._unpack(self._sandbox.call(advancing, self._budget("following")))

    def _budget(self, work: str, replayed_tokens: int = 0) -> SandboxBudget:
        cpu_s = _CPU_S + _REPLAY_S * replayed_tokens
        return SandboxBudget(cpu_s, _MEMORY_BYTES, f"{self._field}: {work} it", SIMPLIFY)

    def _unpack(self, bits: bytes) -> Tensor:
        packed = np.frombuffer(bits, np.uint8)
        flags = np.unpackbits(packed, count=self._vocabulary, bitorder="little")
        return torch.from_numpy(flags.view(np.bool_))


class Grammars:
    """Holds a decode worker's grammar sandboxes, and opens a matcher for each answer."""

    def __init__(
        self, folder: Path, vocabulary: int, end_tokens: Collection[int], max_answers: int
    ) -> None:
        self._vocabulary = vocabulary
        # One waits for each answer's sandbox, so that a slow grammar holds up no other.
        self._threads = ThreadPoolExecutor(max_answers, "grammar")
        definition = b""
        with suppress(OSError):
            definition = (folder / "tokenizer.json").read_bytes()
        self._pool = SandboxPool(partial(Masker, definition, vocabulary, sorted(end_tokens)))

    async def matcher(
        self, grammar: pb.Grammar, answer: Sequence[int], scope: pb.Scope | None = None
    ) -> GrammarMatcher:
        """Returns a matcher with its first mask ready, which the caller closes.

        `answer` is what earlier attempts made. `scope` says whose turn the compiling takes, and
        with which requests the result may be shared.
        """
        async with self._pool.opening(scope.owner if scope else "") as sandbox:
            matcher = GrammarMatcher(sandbox, grammar.field, self._vocabulary, self._threads)
            await matcher.begin(grammar.lark, scope.root if scope else None, answer)
        return matcher

    def close(self) -> None:
        self._pool.close()
