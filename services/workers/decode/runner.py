"""Executes a decode worker's plans on the device."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

import torch
from torch import Tensor

from shoal.kernels.upload import upload
from shoal.services.engine.decoder import Decoder, ModelOutput, SequenceChunk, weigh_checked
from shoal.services.engine.graphs import DecodeGraphs, DecodeInput, Sampled
from shoal.services.engine.hardware.streams import Download
from shoal.services.engine.model import Model
from shoal.services.engine.sampling.penalties import LogitEdits, edit_logits
from shoal.services.engine.sampling.sampler import sample_batch
from shoal.services.engine.state import unpacked_state
from shoal.services.recipes.attended import attended_by_row
from shoal.services.recipes.checking import Attended, Repair
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.plan import (
    DecodePlan,
    DecodeResult,
    SequencePlan,
    SequenceResult,
)

Jobs = Mapping[int, DecodeJob]
"""The jobs of a step, by their sequences' ids."""


@dataclass(frozen=True)
class Launch:
    """A step that the device may still be running."""

    plan: DecodePlan
    jobs: Sequence[DecodeJob]
    tokens: Download
    at_s: float


class DecodeRunner:
    """Turns a plan into model inputs, runs them and samples, as vLLM's model runner does."""

    def __init__(
        self,
        decoder: Decoder,
        full: Decoder,
        run_repairs: Callable[[Model, Sequence[Repair]], None],
        graphs: DecodeGraphs | None = None,
    ) -> None:
        """Under OverFill `decoder` is the narrow model. Otherwise it is `full`."""
        self._decoder = decoder
        self._full = full
        self._run_repairs = run_repairs
        self._graphs = graphs
        self._collected_s = 0.0
        # The raw logits of the latest step's drawn rows, by sequence, unless it ran ahead.
        self.logits: dict[int, Tensor] = {}

    @torch.inference_mode()
    def execute(self, plan: DecodePlan, jobs: Jobs) -> DecodeResult:
        """Runs a plan's repairs and then its rows, and waits for the result."""
        started_s = time.monotonic()
        if plan.repairs:
            self._run_repairs(self._full.model, plan.repairs)
        for rows in plan.sequences:
            self._load_state(jobs[rows.id])
        output = self._forward(plan, jobs)
        drawn, attended = self._sample(plan, jobs, output.logits), _attended(plan, jobs, output)
        results = [
            SequenceResult(drawn.get(rows.id, ()), [*islice(attended, rows.checked_rows)])
            for rows in plan.sequences
        ]
        return DecodeResult(plan, results, time.monotonic() - started_s)

    def launch(self, plan: DecodePlan, jobs: Jobs) -> Launch:
        """Queues a plan that runs ahead, and does not wait for it."""
        assert self._graphs is not None
        at_s, planned_jobs = time.monotonic(), [jobs[rows.id] for rows in plan.sequences]
        return Launch(plan, planned_jobs, self._graphs.launch(_graph_inputs(plan, jobs)), at_s)

    def collect(self, launch: Launch) -> DecodeResult:
        """Waits for a launched step, and returns its result."""
        results = [SequenceResult([token]) for token in launch.tokens.wait()]
        started_s, self._collected_s = max(launch.at_s, self._collected_s), time.monotonic()
        return DecodeResult(launch.plan, results, self._collected_s - started_s)

    def _load_state(self, job: DecodeJob) -> None:
        """Moves a handed-off recurrent state out of its cache blocks and into the job."""
        spec, cache = self._full.model.spec, self._full.model.cache
        if job.state_blocks:
            pages = cache.read(job.state_blocks, range(spec.planes))
            job.state.memories = unpacked_state(spec, range(spec.layers), pages)
            job.state_blocks = ()

    def _forward(self, plan: DecodePlan, jobs: Jobs) -> ModelOutput:
        chunks = [_chunk(rows, jobs[rows.id]) for rows in plan.sequences]
        openings = [_opening_chunk(rows, jobs[rows.id]) for rows in plan.sequences if rows.opening]
        graphs = self._graphs
        only_streams = all(rows.is_stream for rows in plan.sequences) and not openings
        if graphs and only_streams and not any(chunk.bands for chunk in chunks):
            inputs = _graph_inputs(plan, jobs)
            if len(inputs) <= graphs.most_rows:
                logits = graphs.next_logits(inputs)
                return ModelOutput(
                    logits, weigh_checked(self._decoder.model, chunks, graphs.queries)
                )
        if self._full is self._decoder:
            return self._decoder.forward([*chunks, *openings])
        pairs = [*zip(plan.sequences, chunks, strict=True)]
        if prompt_chunks := [chunk for rows, chunk in pairs if not rows.is_narrow] + openings:
            self._full.forward(prompt_chunks)
        narrow = [chunk for rows, chunk in pairs if rows.is_narrow]
        return self._decoder.forward(narrow) if narrow else ModelOutput()

    def _sample(self, plan: DecodePlan, jobs: Jobs, logits: Tensor | None) -> dict[int, list[int]]:
        """Returns the sampled tokens by sequence. One whose grammar mask is not ready has none."""
        self.logits, drawing = {}, [rows for rows in plan.sequences if rows.drawn_rows]
        if logits is None or not drawing:
            return {}
        logits = _last_rows(plan, logits, attrgetter("drawn_rows"))
        first, waiting = 0, set()
        edits: dict[int, LogitEdits] = {}
        for rows in drawing:
            job, span = jobs[rows.id], slice(first, first := first + rows.drawn_rows)
            self.logits[rows.id] = logits[span]
            if job.processor is None:
                continue
            if (own := job.processor.edits(job.sequence.tokens, rows.draft)) is None:
                job.state.memories = job.state.marks[rows.end - 1]  # the last row is run again
                waiting.add(rows.id)
            else:
                edits.update(enumerate(own, span.start))
        processed = edit_logits(logits, edits) if edits else logits
        draws = [
            (jobs[rows.id].sampling, position + 1)
            for rows in drawing
            for position in range(rows.end - rows.drawn_rows, rows.end)
        ]
        noise = self._decoder.model.device.kernels.exponential_noise
        tokens = iter(sample_batch(processed, draws, noise).tolist())
        drawn = {rows.id: [*islice(tokens, rows.drawn_rows)] for rows in drawing}
        return {key: ids for key, ids in drawn.items() if key not in waiting}


def _chunk(rows: SequencePlan, job: DecodeJob) -> SequenceChunk:
    processor, sampled_rows = job.processor, max(rows.drawn_rows, rows.checked_rows)
    may_rerun = rows.drawn_rows and processor and processor.guide
    job.state.marks = {rows.end - 1: {}} if may_rerun else {}
    return SequenceChunk(
        [*rows.tokens, *rows.draft],
        rows.start,
        rows.blocks,
        job.sampling if sampled_rows else None,
        processor.score_prompt if processor and processor.scores_prompt else None,
        job.bands,
        job.state,
        sampled_rows,
        is_checked=rows.checked_rows > 0,
    )


def _opening_chunk(rows: SequencePlan, job: DecodeJob) -> SequenceChunk:
    return SequenceChunk(job.sequence.tokens[: rows.opening], 0, rows.blocks, bands=job.bands)


def _graph_inputs(plan: DecodePlan, jobs: Jobs) -> list[DecodeInput]:
    """Returns a CUDA graph's inputs, in which each draft row is a sequence on the same blocks."""
    inputs = []
    for rows in plan.sequences:
        tokens: list[int | Sampled] = [*rows.tokens, *rows.draft]
        if rows.follows_row is not None:
            tokens = [Sampled(rows.follows_row)]
        for position, token in enumerate(tokens, rows.start):
            inputs.append(DecodeInput(token, position, rows.blocks, jobs[rows.id].sampling))
    return inputs


def _last_rows(plan: DecodePlan, logits: Tensor, count: Callable[[SequencePlan], int]) -> Tensor:
    """Selects each sequence's last `count` rows. A replay's rows are checked but not drawn."""
    kept, end = [], 0
    for rows in plan.sequences:
        end += max(rows.drawn_rows, rows.checked_rows)
        kept += [*range(end - count(rows), end)]
    return logits if len(kept) == end else logits.index_select(0, upload(kept, logits.device))


def _attended(plan: DecodePlan, jobs: Jobs, output: ModelOutput) -> Iterator[Attended]:
    """Yields what each checked row attends to, in the plan's order."""
    thresholds = [
        checker.threshold
        for rows in plan.sequences
        if (checker := jobs[rows.id].sequence.checker)
        for _ in range(rows.checked_rows)
    ]
    if output.key_weights is not None and output.logits is not None:
        logits = _last_rows(plan, output.logits, attrgetter("checked_rows"))
        yield from attended_by_row(output.key_weights, logits, thresholds)
