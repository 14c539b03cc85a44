"""One step of a decode worker: a token for every running request, and a chunk of prompts."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.services.capacity.steps import DECODE, MIXED, size_of
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs
from shoal.services.engine.sampling import sample_batch
from shoal.services.engine.state import unpacked_state
from shoal.services.engine.streams import Download
from shoal.services.scheduler.chunking import paced_budget, plan_chunks
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.steps import Progress
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.job import DecodeJob, Update
from shoal.services.workers.decode.mending import Mending, watch_of

Outcomes = dict[DecodeJob, Progress[Update]]

# Of a chunk. Only a decode worker scores a prompt, however long, and its streams wait meanwhile.
_SCORING_SHARE = 1 / 8


@dataclass(frozen=True)
class _Launch:
    """A step that the device may still be running."""

    rows: dict[DecodeJob, int]
    tokens: Download
    at_s: float


class DecodeStep:
    """With `graphs`, steps that have only plain streams in them run one ahead.

    Each call then queues a step, and only afterwards collects the tokens of the one before. The
    device works on while the host streams those and plans again. A job that ends unforeseen has
    one more token made, which is dropped.
    """

    def __init__(
        self,
        decoder: Decoder,
        meter: Speedometer,
        timer: StepTimer,
        chunk_tokens: int,
        max_batch: int,
        graphs: DecodeGraphs | None = None,
        full: Decoder | None = None,
    ) -> None:
        """Under OverFill `decoder` is the narrow model, and `full` runs the prompts."""
        self._decoder = decoder
        self._full = full or decoder
        self._meter = meter
        self._timer = timer
        self._chunk_tokens = chunk_tokens
        self._max_batch = max_batch
        self._plain_step_s = 0.0  # the latest with no prompt in it
        self._graphs = graphs
        self._mending = Mending()
        self._launch: _Launch | None = None
        self._collected_s = 0.0

    def running(self) -> Collection[DecodeJob]:
        """Of the last call's jobs, those whose blocks the device may still write."""
        return () if self._launch is None else self._launch.rows

    def __call__(self, jobs: Sequence[DecodeJob]) -> Outcomes:
        jobs = jobs[: self._max_batch]
        prompts = [job for job in jobs if job.remaining > 1]
        earlier, self._launch = self._launch, None
        in_step = bool(prompts) or any(job.processor or not job.is_plain for job in jobs)
        if self._graphs is None or (in_step and earlier is None):
            return self._step(jobs, prompts)
        launch = None if in_step else self._queue(self._graphs, jobs, earlier)
        progress = {} if earlier is None else self._collect(earlier, jobs)
        self._launch = launch
        return progress

    def _queue(
        self, graphs: DecodeGraphs, jobs: Sequence[DecodeJob], earlier: _Launch | None
    ) -> _Launch | None:
        rows, size = earlier.rows if earlier else {}, self._decoder.model.cache.block_size
        going = [job for job in jobs if job not in rows or job.outlasts_next_token(size)]
        if not going:
            return None
        now_s = time.monotonic()
        for job in going:
            job.started_s = job.started_s or now_s
        tokens = graphs.launch([job.single(rows.get(job)) for job in going])
        return _Launch({job: row for row, job in enumerate(going)}, tokens, now_s)

    def _collect(self, launch: _Launch, jobs: Sequence[DecodeJob]) -> Outcomes:
        tokens, progress = launch.tokens.wait(), {}
        started_s, self._collected_s = max(launch.at_s, self._collected_s), time.monotonic()
        self._plain_step_s = self._collected_s - started_s
        context = sum(len(job.tokens) for job in launch.rows)
        self._timer.did(DECODE, size_of([], len(launch.rows), context))
        size = self._decoder.model.cache.block_size
        for job in jobs:
            if job in launch.rows:
                job.computed += 1
                progress[job] = job.append(tokens[launch.rows[job]], size)
        return progress

    def _step(self, jobs: Sequence[DecodeJob], prompts: Sequence[DecodeJob]) -> Outcomes:
        self._take_states(jobs)
        self._mending.before_step(jobs, self._plain_step_s)
        chunks = plan_chunks([job.remaining for job in prompts], self._budget(jobs, prompts))
        counts = dict.fromkeys(jobs, 1) | dict(zip(prompts, chunks, strict=True))
        feeds = {job: job.feed(count) for job, count in counts.items() if count}
        started_s = time.monotonic()
        for job in feeds:
            job.started_s = job.started_s or started_s
        model = self._decoder.model
        spans = [range(feeds[job].start, feeds[job].end) for job in prompts if job in feeds]
        contexts = [len(job.tokens) for job in jobs if job.remaining == 1]
        with self._meter.timing(spans, model.spec.layers, self._plain_step_s if contexts else 0):
            if self._graphs is None or prompts or not all(job.is_plain for job in feeds):
                logits = self._run(feeds)
            else:
                logits = self._graphs.next_logits([job.single(None) for job in feeds])
            for job, feed in feeds.items():
                job.computed, job.opening = feed.end, 0
            progress: Outcomes = dict.fromkeys(feeds, Progress(None, last=False))
            if logits is not None:
                progress |= self._draw([job for job in feeds if feeds[job].sampling], logits)
            size = size_of(spans, len(contexts), sum(contexts))
            self._timer.did(MIXED if spans else DECODE, size)
        if not prompts:
            self._plain_step_s = time.monotonic() - started_s
        return progress

    def _take_states(self, jobs: Sequence[DecodeJob]) -> None:
        spec, cache = self._full.model.spec, self._full.model.cache
        for job in jobs:
            if job.state_blocks:
                pages = cache.read(job.state_blocks, range(spec.planes))
                job.state.memories = unpacked_state(spec, range(spec.layers), pages)
                job.state_blocks = ()

    def _run(self, feeds: Mapping[DecodeJob, SequenceChunk]) -> Tensor | None:
        openings = [job.opening_feed() for job in feeds if job.opening]
        if self._full is self._decoder:
            return self._decoder.next_logits([*feeds.values(), *openings], watch_of(feeds))
        narrow = {job: feed for job, feed in feeds.items() if feed.start >= job.narrow_from}
        if of_prompts := [feed for job, feed in feeds.items() if job not in narrow] + openings:
            self._full.next_logits(of_prompts)
        return self._decoder.next_logits([*narrow.values()], watch_of(narrow)) if narrow else None

    @torch.inference_mode()
    def _draw(self, jobs: Sequence[DecodeJob], logits: Tensor) -> Outcomes:
        """A job whose grammar is not ready leaves the batch, and later runs its token again."""
        model, progress = self._decoder.model, Outcomes()
        steered = logits
        if any(job.processor for job in jobs):
            steered = logits.to(torch.float32, copy=True)
        for row, job in enumerate(jobs):
            if job.processor is None:
                continue
            if (own := job.processor.steer(logits[row], job.tokens)) is None:
                job.go_back()
                progress[job] = Progress(None, last=True)
            else:
                steered[row] = own
        draws = [(job.sampling, len(job.tokens)) for job in jobs]
        tokens = sample_batch(steered, draws, model.device.kernels.exponential_noise).tolist()
        for row, job in enumerate(jobs):
            if job not in progress:
                progress[job] = made = job.append(tokens[row], model.cache.block_size)
                if job.processor is not None and made.update is not None:
                    job.processor.chose(made.update, logits[row])
        return progress

    def _budget(self, jobs: Sequence[DecodeJob], prompts: Sequence[DecodeJob]) -> int:
        targets_s = [job.tbt_target_s for job in jobs if job.tbt_target_s and job.remaining == 1]
        if not targets_s or not prompts:
            scoring = any(job.processor and job.processor.scores_prompt for job in prompts)
            has_streams = len(jobs) > len(prompts)
            share = _SCORING_SHARE if scoring and has_streams else 1
            return max(int(share * self._chunk_tokens), 1)
        furthest = max(job.computed for job in prompts)
        token_s = self._decoder.model.spec.layers * self._meter.speed.span_s(furthest, furthest + 1)
        return paced_budget(self._chunk_tokens, min(targets_s), self._plain_step_s, token_s)
