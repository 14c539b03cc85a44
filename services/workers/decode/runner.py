"""Executes a decode worker's plans on the device, in three stages: launch, sample and collect."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from shoal.services.engine.decoder import Decoder, ModelOutput, SequenceChunk
from shoal.services.engine.graphs import DecodeGraphs
from shoal.services.engine.model import Model
from shoal.services.engine.state import unpacked_state
from shoal.services.recipes.checking import Repair
from shoal.services.recipes.seams import by_split
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.plan import DecodePlan, SequencePlan
from shoal.services.workers.decode.sampling import ForwardPass, Jobs, StepSample


@dataclass(frozen=True)
class Launch:
    """A step whose forward passes the device may still be running."""

    plan: DecodePlan
    jobs: Jobs
    passes: Sequence[ForwardPass]
    at_s: float


class DecodeRunner:
    """Turns a plan into model inputs, runs them and samples, as vLLM's model runner does.

    With graphs, all that fits one is a single replay. Long chunks take a forward pass of their own.
    """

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
        self._sampled_rows: dict[int, range] = {}  # of the last step, by sequence

    @torch.inference_mode()
    def launch(self, plan: DecodePlan, jobs: Jobs) -> Launch:
        """Queues a plan's repairs and then its rows. The step before must have been sampled."""
        at_s, jobs = time.monotonic(), {rows.id: jobs[rows.id] for rows in plan.sequences}
        if plan.repairs:
            self._repair(plan.repairs)
        for job in jobs.values():
            self._load_state(job)
        chunks = {rows.id: _chunk(rows, jobs[rows.id]) for rows in plan.sequences}
        passes, others = [], plan.sequences
        if self._graphs is not None:
            able = [rows for rows in plan.sequences if _is_recordable(rows, jobs[rows.id])]
            if fitting := self._graphs.fitting([chunks[rows.id] for rows in able]):
                recorded = [able[index] for index in fitting]
                passes.append(self._replay(recorded, [chunks.pop(rows.id) for rows in recorded]))
                others = [rows for rows in plan.sequences if rows.id in chunks]
        if others:
            passes.append(ForwardPass(others, self._forward(others, [*chunks.values()], jobs)))
        return Launch(plan, jobs, passes, at_s)

    @torch.inference_mode()
    def sample(self, launch: Launch, masks_due_s: float = 0) -> StepSample:
        """Queues a launched step's sampling. The step before must have been applied."""
        sample = StepSample(launch.passes, launch.jobs, self._decoder.model.device, masks_due_s)
        if self._graphs and launch.plan.runs_ahead and sample.tokens is not None:
            self._graphs.keep_sampled(sample.tokens)
            self._sampled_rows = sample.spans
        return sample

    def _repair(self, repairs: Sequence[Repair]) -> None:
        if self._graphs is None:
            self._run_repairs(self._full.model, repairs)
            return
        if copying := [replace(one, positions=(), blocks=()) for one in repairs if one.copies]:
            self._run_repairs(self._full.model, copying)
        for split, batch in by_split(repairs).items():
            self._graphs.repair(split, batch)

    def _load_state(self, job: DecodeJob) -> None:
        """Moves a handed-off recurrent state out of its cache blocks and into the job."""
        spec, cache = self._full.model.spec, self._full.model.cache
        if job.state_blocks:
            pages = cache.read(job.state_blocks, range(spec.planes))
            job.state.memories = unpacked_state(spec, range(spec.layers), pages)
            job.state_blocks = ()

    def _replay(
        self, sequences: Sequence[SequencePlan], chunks: Sequence[SequenceChunk]
    ) -> ForwardPass:
        assert self._graphs is not None
        follows = {
            index: self._sampled_rows[rows.id][-1]
            for index, rows in enumerate(sequences)
            if rows.follows_row is not None
        }
        hidden, key_weights = self._graphs.forward(chunks, follows)
        logits = self._decoder.head(hidden) if len(hidden) else None
        return ForwardPass(sequences, ModelOutput(logits, key_weights))

    def _forward(
        self, sequences: Sequence[SequencePlan], chunks: Sequence[SequenceChunk], jobs: Jobs
    ) -> ModelOutput:
        openings = [_opening_chunk(rows, jobs[rows.id]) for rows in sequences if rows.opening]
        if self._full is self._decoder:
            return self._decoder.forward([*chunks, *openings])
        pairs = [*zip(sequences, chunks, strict=True)]
        if prompt_chunks := [chunk for rows, chunk in pairs if not rows.is_narrow] + openings:
            self._full.forward(prompt_chunks)
        narrow = [chunk for rows, chunk in pairs if rows.is_narrow]
        return self._decoder.forward(narrow) if narrow else ModelOutput()


def _is_recordable(rows: SequencePlan, job: DecodeJob) -> bool:
    needs_all_logits = job.sequence.scores_prompt and not rows.is_stream
    is_plain = job.sequence.can_run_ahead and rows.is_narrow and not rows.opening
    return is_plain and not needs_all_logits


def _chunk(rows: SequencePlan, job: DecodeJob) -> SequenceChunk:
    processor, sampled_rows = job.processor, max(rows.drawn_rows, rows.checked_rows)
    may_rerun = rows.drawn_rows and processor and processor.guide
    job.state.marks = {rows.end - 1: {}} if may_rerun else {}
    return SequenceChunk(
        [*rows.tokens, *rows.draft]
        or [0],  # a row that follows another gets its token on the device
        rows.start,
        rows.blocks,
        job.sampling if sampled_rows else None,
        processor.score_prompt if processor and processor.scores_prompt else None,
        job.bands,
        job.state,
        sampled_rows,
        is_checked=rows.checked_rows > 0,
        adapter=job.adapter,
    )


def _opening_chunk(rows: SequencePlan, job: DecodeJob) -> SequenceChunk:
    return SequenceChunk(job.sequence.tokens[: rows.opening], 0, rows.blocks, bands=job.bands)
