"""Turns a step's logits into tokens, log-probabilities and checks, with one wait for the device.

This is queued once the step before has been applied, while the forward pass still runs. The host
then knows every earlier token, so penalties and grammars need no state on the device.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

import torch
from torch import Tensor

from shoal.kernels.upload import download, upload
from shoal.services.engine.decoder import ModelOutput
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.streams import Fence
from shoal.services.engine.sampling.logprobs import BatchLogprobs, RowLogprobs
from shoal.services.engine.sampling.penalties import LogitEdits, edit_logits
from shoal.services.engine.sampling.sampler import sample_batch
from shoal.services.recipes.attended import AttendedRows
from shoal.services.recipes.checking import Attended
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.plan import SequencePlan, SequenceResult

Jobs = Mapping[int, DecodeJob]
"""The jobs of a step, by their sequences' ids."""


@dataclass(frozen=True)
class ForwardPass:
    """Some of a step's sequences, with the output of running them in this order."""

    sequences: Sequence[SequencePlan]
    output: ModelOutput

    def last_logits(self, count: Callable[[SequencePlan], int]) -> Tensor | None:
        """Selects each sequence's last `count` rows. A replay's rows are checked but not drawn."""
        kept, end, logits = [], 0, self.output.logits
        for rows in self.sequences:
            end += max(rows.drawn_rows, rows.checked_rows)
            kept += [*range(end - count(rows), end)]
        return _select(logits, kept) if kept and logits is not None else None


@dataclass(frozen=True)
class SequenceOutput:
    """A sequence's result for the core, and for each drawn row what only its request wants."""

    result: SequenceResult
    logprobs: Sequence[RowLogprobs]
    preferred: Sequence[int]  # the likeliest tokens before any penalty, for the audit


class StepSample:
    """Queues all the work that follows a step's forward passes."""

    def __init__(
        self, passes: Sequence[ForwardPass], jobs: Jobs, device: Device, masks_due_s: float
    ) -> None:
        """A sequence whose grammar has no mask by the time `masks_due_s` is `late`."""
        self._jobs = jobs
        self._sequences = [rows for one in passes for rows in one.sequences]
        self.late: set[int] = set()
        self.spans: dict[int, range] = {}  # each sequence's drawn rows, among `tokens`
        end = 0
        for rows in self._sequences:
            self.spans[rows.id] = range(end, end := end + rows.drawn_rows)
        self.tokens: Tensor | None = None  # on the device
        self._drawn: Tensor | None = None
        self._preferred: Tensor | None = None
        self._logprobs: BatchLogprobs | None = None
        self._audited = self._rows_where(lambda job: job.is_audited)
        self._scored = self._rows_where(lambda job: job.top_logprobs is not None)
        drawn = [one.last_logits(attrgetter("drawn_rows")) for one in passes]
        if parts := [part for part in drawn if part is not None]:
            self._draw(torch.cat(parts) if len(parts) > 1 else parts[0], device, masks_due_s)
        self._attended = [
            (one.sequences, AttendedRows(weights, logits))
            for one in passes
            if (weights := one.output.key_weights) is not None
            and (logits := one.last_logits(attrgetter("checked_rows"))) is not None
        ]
        self._fence = Fence(device.place)

    def wait(self) -> dict[int, SequenceOutput]:
        """Waits until the step has ended, and returns each sequence's output."""
        self._fence.wait()
        tokens = [] if self._drawn is None else self._drawn.tolist()
        preferred = [] if self._preferred is None else self._preferred.tolist()
        audited = dict(zip(self._audited, preferred, strict=True))
        scored = dict(
            zip(self._scored, self._logprobs.read() if self._logprobs else (), strict=True)
        )
        attended, outputs = self._read_attended(), {}
        for rows in self._sequences:
            span = range(0) if rows.id in self.late else self.spans[rows.id]
            outputs[rows.id] = SequenceOutput(
                SequenceResult(
                    tokens[span.start : span.stop], [*islice(attended, rows.checked_rows)]
                ),
                [scored[row] for row in span if row in scored],
                [audited[row] for row in span if row in audited],
            )
        return outputs

    def _draw(self, logits: Tensor, device: Device, masks_due_s: float) -> None:
        draws = [
            (self._jobs[rows.id].sampling, position + 1)
            for rows in self._sequences
            for position in range(rows.end - rows.drawn_rows, rows.end)
        ]
        edits = self._edits(masks_due_s)
        edited = edit_logits(logits, edits) if edits else logits
        self.tokens = sample_batch(edited, draws, device.kernels.exponential_noise)
        self._drawn = download(self.tokens)
        if self._audited:
            self._preferred = download(_select(logits, self._audited).argmax(1))
        if scored := self._scored:
            top = max(self._jobs[key].top_logprobs or 0 for key in self.spans)
            self._logprobs = BatchLogprobs(
                _select(logits, scored), _select(self.tokens, scored), top
            )

    def _edits(self, masks_due_s: float) -> dict[int, LogitEdits]:
        edits: dict[int, LogitEdits] = {}
        for rows in self._sequences:
            job = self._jobs[rows.id]
            # A row that ran ahead of a token which was then held back is dropped in any case.
            is_wanted = rows.drawn_rows and len(job.sequence.tokens) == rows.end - len(rows.draft)
            if not is_wanted or job.processor is None or not job.processor.edits_logits:
                continue
            if (own := job.processor.edits(job.sequence.tokens, rows.draft, masks_due_s)) is None:
                job.state.memories = job.state.marks[rows.end - 1]  # the last row is run again
                self.late.add(rows.id)
            else:
                edits.update(zip(self.spans[rows.id], own, strict=True))
        return edits

    def _rows_where(self, wants: Callable[[DecodeJob], bool]) -> list[int]:
        return [row for key, span in self.spans.items() if wants(self._jobs[key]) for row in span]

    def _read_attended(self) -> Iterator[Attended]:
        for sequences, attended in self._attended:
            thresholds = [
                checker.threshold
                for rows in sequences
                if (checker := self._jobs[rows.id].sequence.checker)
                for _ in range(rows.checked_rows)
            ]
            yield from attended.read(thresholds)


def _select(rows: Tensor, indexes: Sequence[int]) -> Tensor:
    """Returns the rows at these ascending indexes."""
    return rows if len(indexes) == len(rows) else rows.index_select(0, upload(indexes, rows.device))
