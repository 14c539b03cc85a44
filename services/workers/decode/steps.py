"""Runs one decode step: the core plans it, the runner executes it and the core applies it."""

import time
from collections.abc import Collection, Sequence

from shoal.proto import worker_pb2 as pb
from shoal.services.capacity.steps import DECODE, MIXED, size_of
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.steps import Progress
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.decode.audit import AUDITED_TOKENS
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.job import DecodeJob
from shoal.services.workers.decode.plan import DecodePlan, DecodeResult, SequenceEvent
from shoal.services.workers.decode.runner import DecodeRunner, Jobs, Launch

Update = Sequence[pb.Token]
"""The tokens that a step has released for a job, which may be none."""


class DecodeStep:
    """Runs a step each time it is called, and returns the jobs' progress.

    A plan that runs ahead is queued before the running one is collected. The device then keeps
    working while the host streams tokens and plans again.
    """

    def __init__(
        self, core: DecodeCore, runner: DecodeRunner, meter: Speedometer, timer: StepTimer
    ) -> None:
        self._core = core
        self._runner = runner
        self._meter = meter
        self._timer = timer
        self._launch: Launch | None = None

    def running(self) -> Collection[DecodeJob]:
        """Returns the jobs of the last call whose blocks the device may still write."""
        return () if self._launch is None else self._launch.jobs

    def __call__(self, jobs: Sequence[DecodeJob]) -> dict[DecodeJob, Progress[Update]]:
        by_id = {job.sequence.id: job for job in jobs}
        previous, self._launch = self._launch, None
        sequences = [job.sequence for job in jobs]
        plan = self._core.plan(sequences, self._meter.speed, previous.plan if previous else None)
        for rows in plan.sequences:
            by_id[rows.id].started_s = by_id[rows.id].started_s or time.monotonic()
        launch = result = None
        if plan.sequences and plan.runs_ahead:
            launch = self._runner.launch(plan, by_id)
        elif plan.sequences:
            result = self._execute(plan, by_id)
        if previous is not None:
            result = self._runner.collect(previous)
            self._record_step(previous.plan)
        self._launch = launch
        events = [] if result is None else self._core.apply(result)
        return {by_id[event.id]: self._progress(event, by_id[event.id]) for event in events}

    def _execute(self, plan: DecodePlan, jobs: Jobs) -> DecodeResult:
        has_streams = any(rows.is_stream for rows in plan.sequences)
        other_s = self._core.stream_step_s if has_streams else 0
        with self._meter.timing(_prompt_spans(plan), self._core.layers, other_s):
            result = self._runner.execute(plan, jobs)
            self._record_step(plan)
        return result

    def _record_step(self, plan: DecodePlan) -> None:
        spans, streams = _prompt_spans(plan), [rows for rows in plan.sequences if rows.is_stream]
        count, context = sum(rows.drawn_rows for rows in streams), sum(rows.end for rows in streams)
        self._timer.did(MIXED if spans else DECODE, size_of(spans, count, context))

    def _progress(self, event: SequenceEvent, job: DecodeJob) -> Progress[Update]:
        tokens = [pb.Token(id=token) for token in event.tokens]
        if tokens:
            tokens[0].mended_tokens, tokens[-1].finish_reason = event.mended, event.finish_reason
        if tokens and job.preferred is not None and len(job.preferred) < AUDITED_TOKENS:
            job.preferred += self._runner.logits[event.id][: len(tokens)].argmax(1).tolist()
        if job.processor is not None:
            for row, token in enumerate(tokens):
                job.processor.chose(token, self._runner.logits[event.id][row])
        return Progress(tokens, last=bool(event.finish_reason) or event.must_wait)


def _prompt_spans(plan: DecodePlan) -> list[range]:
    return [range(rows.start, rows.end) for rows in plan.sequences if not rows.is_stream]
