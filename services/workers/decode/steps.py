"""Runs one decode step: the core plans it, the runner executes it and the core applies it."""

import time
from collections.abc import Collection, Sequence

from shoal.proto import worker_pb2 as pb
from shoal.services.capacity.steps import DECODE, MIXED, size_of
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.steps import Progress
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.plan import DecodePlan, DecodeResult, SequenceEvent
from shoal.services.workers.decode.runner import DecodeRunner, Launch
from shoal.services.workers.decode.sampling import SequenceOutput, StepSample

Update = Sequence[pb.Token]
"""The tokens that a step has released for a job, which may be none."""

_MASK_SHARE = 0.5  # of a step that runs ahead, for which sampling may wait for grammars


class DecodeStep:
    """Runs a step each time it is called, and returns the jobs' progress.

    Where steps run ahead, a call samples the running step, launches the next, and only then waits
    for the first. The device keeps working while the host streams tokens and plans again.
    """

    def __init__(
        self, core: DecodeCore, runner: DecodeRunner, meter: Speedometer, timer: StepTimer
    ) -> None:
        self._core = core
        self._runner = runner
        self._meter = meter
        self._timer = timer
        self._launch: Launch | None = None
        self._collected_s = 0.0

    def running(self) -> Collection[DecodeJob]:
        """Returns the jobs of the last call whose blocks the device may still write."""
        return () if self._launch is None else set(self._launch.jobs.values())

    def __call__(self, jobs: Sequence[DecodeJob]) -> dict[DecodeJob, Progress[Update]]:
        by_id = {job.sequence.id: job for job in jobs}
        current, self._launch = self._launch, None
        sample, late = None, set[int]()
        if current is not None:
            due_s = self._started_s(current) + _MASK_SHARE * self._core.stream_step_s
            late = (sample := self._runner.sample(current, due_s)).late
        sequences, running = [job.sequence for job in jobs], current.plan if current else None
        plan = self._core.plan(sequences, self._meter.speed, running, late)
        for rows in plan.sequences:
            by_id[rows.id].started_s = by_id[rows.id].started_s or time.monotonic()
        launch = self._runner.launch(plan, by_id) if plan.sequences else None
        if launch is not None and not plan.runs_ahead:
            current, sample, launch = launch, self._runner.sample(launch), None
        progress = self._collect(current, sample) if current and sample else {}
        self._launch = launch
        return progress

    def _started_s(self, launch: Launch) -> float:
        """Returns when the device began on a step."""
        return max(launch.at_s, self._collected_s)

    def _collect(self, launch: Launch, sample: StepSample) -> dict[DecodeJob, Progress[Update]]:
        plan, started_s, outputs = launch.plan, self._started_s(launch), sample.wait()
        results = [outputs[rows.id].result for rows in plan.sequences]
        result = DecodeResult(plan, results, time.monotonic() - started_s)
        self._record_step(plan)
        self._collected_s = time.monotonic()
        other_s = self._core.stream_step_s * any(rows.is_stream for rows in plan.sequences)
        prompts_s = self._collected_s - started_s - other_s
        self._meter.note(_prompt_spans(plan), self._core.layers, prompts_s)
        return {
            launch.jobs[event.id]: _progress(event, launch.jobs[event.id], outputs[event.id])
            for event in self._core.apply(result)
        }

    def _record_step(self, plan: DecodePlan) -> None:
        spans, streams = _prompt_spans(plan), [rows for rows in plan.sequences if rows.is_stream]
        count, context = sum(rows.drawn_rows for rows in streams), sum(rows.end for rows in streams)
        self._timer.did(MIXED if spans else DECODE, size_of(spans, count, context))


def _progress(event: SequenceEvent, job: DecodeJob, output: SequenceOutput) -> Progress[Update]:
    tokens = [pb.Token(id=token) for token in event.tokens]
    if tokens:
        tokens[0].mended_tokens, tokens[-1].finish_reason = event.mended, event.finish_reason
    if job.preferred is not None:
        job.preferred += output.preferred[: len(tokens)]
    if job.processor is not None:
        for row, token in enumerate(tokens):
            job.processor.chose(token, output.logprobs[row] if output.logprobs else None)
    return Progress(tokens, last=bool(event.finish_reason) or event.must_wait)


def _prompt_spans(plan: DecodePlan) -> list[range]:
    return [range(rows.start, rows.end) for rows in plan.sequences if not rows.is_stream]
