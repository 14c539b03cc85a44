"""The live audit: an idle decode worker replays a share of its answers under `exact`.

The replay is teacher-forced with the answer that was served. A flip is a position where `exact` is
sure of a token and the served run's own logits preferred another. What was sampled there does not
count, so sampling, penalties and grammars cause none.

Tokens wait in memory only, and for a bounded time. A replay runs in private blocks, and neither
reads the prefix cache nor adds to it. Only counts leave the worker.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import one_hot

from shoal.kernels.upload import upload
from shoal.proto import worker_pb2 as pb
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.state import RecurrentState
from shoal.services.evaluation.flips import Flips, count_flips
from shoal.services.infra.errors import UnavailableError
from shoal.services.infra.waiting import cancel_all
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.decode.caching import DecodeCache
from shoal.services.workers.decode.job import AUDITED_TOKENS, DecodeJob

_MOST_WAITING = 16  # samples; a new one pushes out the oldest
_KEPT_S = 600  # a sample that has not been replayed by then is dropped
_QUIET_S = 0.1  # without a request, before the worker counts as idle
_IDLE_STEPS_PER_CHUNK = 8  # a replay takes small steps, since a request waits for one to end


@dataclass(frozen=True, repr=False)
class _Sample:
    recipe: str
    tokens: Sequence[int]  # the prompt, then the answer up to the last audited place
    preferred: Sequence[int]  # by the served run, after each of the last tokens
    deadline_s: float


class Replayer:
    """Runs the steps of a replay. It is used from the step thread only."""

    def __init__(self, full: Decoder, answering: Decoder) -> None:
        """`answering` is `full`, except under OverFill, where `exact` too has a narrow model."""
        self._full = full
        self._answering = answering
        self.block_size = full.model.cache.block_size

    def prefill(self, chunk: SequenceChunk) -> None:
        self._full.step([chunk])

    @torch.inference_mode()
    def compare(self, chunk: SequenceChunk, preferred: Sequence[int]) -> Flips:
        """Runs the chunk, and counts where the served run preferred another token than `exact`."""
        logits = self._answering.logits(chunk)
        served = one_hot(upload(list(preferred), logits.device).long(), logits.shape[1])
        return count_flips(logits, served)


class Auditor:
    """Samples answers, replays them, and adds to each recipe's `counts`, on the event loop."""

    def __init__(
        self,
        share: float,
        chunk_tokens: int,
        replayer: Replayer,
        cache: DecodeCache,
        steps: StepLoop[Any, Any],
        counts: MutableMapping[str, pb.AuditCounts],
    ) -> None:
        self._share = share
        self._step_tokens = max(chunk_tokens // _IDLE_STEPS_PER_CHUNK, 1)
        self._replayer = replayer
        self._cache = cache
        self._steps = steps
        self._counts = counts
        self._seen: dict[str, int] = {}  # requests, by recipe
        self._samples: deque[_Sample] = deque(maxlen=_MOST_WAITING)
        self._requests = 0
        self._quiet_from_s = 0.0
        self._changed = asyncio.Event()

    @contextmanager
    def watching(self, request: pb.DecodeRequest, job: DecodeJob) -> Iterator[None]:
        """Watches the decoding of a request that did not run exactly, and may keep it as a sample.

        A decode worker cannot read images, or tell what an earlier attempt preferred.
        """
        recipe, sequence, start = request.placement.recipe, job.sequence, len(request.tokens)
        if request.tiles or request.answer or not self._is_sampled(recipe):
            yield
            return
        if request.temperature or request.HasField("penalties") or request.HasField("grammar"):
            job.preferred = []
        try:
            yield
        finally:  # a stop string ends an answer by cancelling it
            answer = sequence.tokens[start : start + AUDITED_TOKENS]
            if preferred := answer if job.preferred is None else job.preferred[: len(answer)]:
                tokens = sequence.tokens[: start + len(preferred) - 1]
                self._samples.append(_Sample(recipe, tokens, preferred, time.monotonic() + _KEPT_S))
                self._changed.set()

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Keeps any further step of a replay from starting while a request is in this context."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._quiet_from_s = time.monotonic() + _QUIET_S
            self._changed.set()

    async def run(self) -> None:
        while True:
            while not self._samples:
                await self._change()
            await self._audit(self._samples.popleft())

    def _is_sampled(self, recipe: str) -> bool:
        """Picks the share of a recipe's requests, evenly spaced."""
        seen = self._seen[recipe] = self._seen.get(recipe, 0) + 1
        return int(seen * self._share) > int((seen - 1) * self._share)

    async def _audit(self, sample: _Sample) -> None:
        """Replays the sample before its deadline, starting again whenever it loses its blocks."""
        with suppress(TimeoutError, UnavailableError):  # a failed step has been logged
            async with asyncio.timeout(sample.deadline_s - time.monotonic()):
                while True:
                    replay = asyncio.create_task(self._replay(sample))
                    try:
                        await asyncio.wait([replay])
                    finally:
                        await cancel_all([replay])
                    if not replay.cancelled():
                        return self._count(sample.recipe, replay.result())

    async def _replay(self, sample: _Sample) -> list[Flips]:
        tokens, replayer, state, flips = sample.tokens, self._replayer, RecurrentState(), []
        first = len(tokens) - len(sample.preferred)  # the prompt's last token
        await self._idle()
        blocks = blocks_for(len(tokens), replayer.block_size)
        async with self._cache.allocate_idly(blocks) as allocation:
            for rows in (*self._spans(0, first), *self._spans(first, len(tokens))):
                chunk = SequenceChunk(tokens[rows], rows.start, allocation.blocks, state=state)
                await self._idle()
                if rows.start < first:
                    await self._steps.between_steps(partial(replayer.prefill, chunk), allocation)
                else:
                    preferred = sample.preferred[rows.start - first : rows.stop - first]
                    compare = partial(replayer.compare, chunk, preferred)
                    flips.append(await self._steps.between_steps(compare, allocation))
        return flips

    def _spans(self, start: int, end: int) -> list[slice]:
        step = self._step_tokens
        return [slice(position, min(position + step, end)) for position in range(start, end, step)]

    def _count(self, recipe: str, flips_by_step: Sequence[Flips]) -> None:
        counts = self._counts.setdefault(recipe, pb.AuditCounts())
        counts.answers += 1
        counts.flipped_answers += any(flips.flipped_tokens for flips in flips_by_step)
        counts.sure_tokens += sum(flips.sure_tokens for flips in flips_by_step)
        counts.flipped_tokens += sum(flips.flipped_tokens for flips in flips_by_step)

    async def _idle(self) -> None:
        while self._requests or time.monotonic() < self._quiet_from_s:
            if self._requests:
                await self._change()
            else:
                await asyncio.sleep(self._quiet_from_s - time.monotonic())

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
