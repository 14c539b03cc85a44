"""One step of a prefill worker."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.capacity.steps import StepSize, finish_size, kind_of, size_of
from shoal.services.kv_cache.keys import Key
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.chunking import plan_chunks
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.steps import Progress
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.prefill.announcing import Announcer
from shoal.services.workers.prefill.caching import PromptCache
from shoal.services.workers.prefill.job import PrefillJob

Outcomes = dict[PrefillJob, Progress[pb.Announcement]]

_RESTORED_CHUNKS = 4  # in one step, since a hit costs little beside computing
_IDLE_STEPS_PER_CHUNK = 8  # deepening takes small steps, since real work waits for one to end


@dataclass(frozen=True)
class PrefillStep:
    prefiller: Prefiller
    cached: PromptCache
    announcer: Announcer
    meters: Mapping[str, Speedometer]  # by pace
    timer: StepTimer
    block_size: int
    chunk_tokens: int
    deepen_after_hits: int

    @torch.inference_mode()
    def __call__(self, jobs: Sequence[PrefillJob]) -> Outcomes:
        """Does the first of these that it can: deepen, finish, restore, or compute a chunk."""
        if all(job.only_deepens for job in jobs):
            return {jobs[0]: Progress(pb.Announcement(), last=not self._deepen_idly(jobs[0]))}
        jobs = [job for job in jobs if not job.only_deepens]
        now_s = time.monotonic()
        for job in jobs:
            if job.owed_deep > 0:
                self._deepen(job, self.chunk_tokens)
                return self._ready([job], now_s)
            # Ending a prompt is a step of its own, so that its last chunk moves during the repair.
            if job.prompt.remaining == 0:
                return {job: self._finish(job, now_s)}
        most_blocks = max(_RESTORED_CHUNKS * self.chunk_tokens // self.block_size, 1)
        for job in jobs:
            done = job.prompt.done
            if self.cached.restore(job, most_blocks):
                self.timer.did(
                    kind_of("restore", job.prompt.recipe), StepSize(job.prompt.done - done)
                )
                return self._ready([job], now_s)
        return self._ready(self._advance(self._leaders(jobs)), now_s)

    def _leaders(self, jobs: Sequence[PrefillJob]) -> list[PrefillJob]:
        """Of prompts that need the same block next, one computes it. The rest then find it."""
        first: dict[Key | PrefillJob, PrefillJob] = {}
        for job in jobs:
            first.setdefault(next(iter(self.cached.wanted(job, 1)), job), job)
        return list(first.values())

    def _advance(self, jobs: Sequence[PrefillJob]) -> list[PrefillJob]:
        counts = plan_chunks([job.prompt.remaining for job in jobs], self.chunk_tokens)
        chosen = {job: job.prompt.chunk(n) for job, n in zip(jobs, counts, strict=True) if n}
        for recipe in dict.fromkeys(job.prompt.recipe for job in chosen):
            batch = {job.prompt: n for job, n in chosen.items() if job.prompt.recipe == recipe}
            spans = [range(prompt.done, prompt.done + n) for prompt, n in batch.items()]
            for prompt, span in zip(batch, spans, strict=True):
                self.prefiller.encode(prompt, span)  # now, so that the meter times only the layers
            with self.meters[recipe.pace].timing(spans, self._depth(recipe)):
                self.prefiller.advance(batch)
                self.timer.did(kind_of("chunk", recipe), size_of(spans))
        return list(chosen)

    def _deepen(self, job: PrefillJob, most_rows: int) -> None:
        prompt = job.prompt
        rows = range(prompt.deep, prompt.deep + min(job.owed_deep, most_rows))
        self.prefiller.deepen(prompt, len(rows))
        self.timer.did(kind_of("deepen", prompt.recipe), size_of([rows]))

    def _depth(self, recipe: Recipe) -> int:
        return recipe.split or self.prefiller.models[recipe.precision].spec.layers

    def _ready(self, jobs: Sequence[PrefillJob], started_s: float) -> Outcomes:
        outcomes = {}
        for job in jobs:
            job.started_s = job.started_s or started_s
            self.cached.keep(job, job.prompt.done)
            if (announcement := self.announcer.so_far(job)) is not None:
                outcomes[job] = Progress(announcement, last=False)
        return outcomes

    def _finish(self, job: PrefillJob, now_s: float) -> Progress[pb.Announcement]:
        prompt = job.prompt
        started_s = job.started_s or now_s
        outcome = self.prefiller.finish(prompt)
        self.cached.keep(job, prompt.computed_at_end)
        size = finish_size(prompt.recipe, len(prompt.tokens), prompt.deep)
        self.timer.did(kind_of("finish", prompt.recipe), size)
        if self.deepen_after_hits and prompt.recipe.split and job.deep_tokens is None:
            job.hot_tokens = self.cached.hot_tokens(job, self.deepen_after_hits)
        announcement = self.announcer.last(job, outcome)
        announcement.summary.MergeFrom(
            Report(
                queue_s=started_s - job.arrived_s,
                prefill_s=time.monotonic() - started_s,
                cached_tokens=job.cached_tokens,
                encoder_s=prompt.pictures.encoder_s,
            )
        )
        return Progress(announcement, last=True)

    def _deepen_idly(self, job: PrefillJob) -> bool:
        """Whether there is more to do. It gives up on what is evicted, or does not fit."""
        prompt = job.prompt
        if job.owed_deep == 0:
            most_blocks = max(self.chunk_tokens // self.block_size, 1)
            return self.cached.restore(job, most_blocks) and prompt.deep != job.deep_tokens
        rows = max(self.chunk_tokens // _IDLE_STEPS_PER_CHUNK, self.block_size)
        self._deepen(job, rows - rows % self.block_size)
        self.cached.keep(job, prompt.done)
        return self.cached.holds_deep(job) and prompt.deep != job.deep_tokens
