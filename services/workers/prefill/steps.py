"""One step of a prefill worker, as the step loop calls it: plan, execute, apply."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count
from weakref import WeakKeyDictionary

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import Report
from shoal.services.workers.common.steps import Progress
from shoal.services.workers.prefill.core import Ending, PrefillCore, PrefillPlan
from shoal.services.workers.prefill.job import PrefillJob
from shoal.services.workers.prefill.runner import Executed

Execute = Callable[[PrefillPlan, Mapping[int, PrefillJob]], Executed]


class PrefillStep:
    """Numbers the step loop's jobs for the core, and turns its results into announcements.

    With `runs_ahead`, a chunk is announced by the next call, which first queues the chunk after it.
    """

    def __init__(self, core: PrefillCore, execute: Execute, runs_ahead: bool = False) -> None:
        self._core = core
        self._execute = execute
        self._numbers: WeakKeyDictionary[PrefillJob, int] = WeakKeyDictionary()
        self._next_number = count()
        self._runs_ahead = runs_ahead
        self._queued: Executed | None = None
        self._running: Collection[PrefillJob] = ()

    def running(self) -> Collection[PrefillJob]:
        """Returns the jobs of the last call whose blocks the device may still write."""
        return self._running

    def __call__(self, jobs: Sequence[PrefillJob]) -> dict[PrefillJob, Progress[pb.Announcement]]:
        numbered = self._sync_jobs(jobs)
        earlier, self._queued, self._running = self._queued, None, ()
        plan = self._core.plan(time.monotonic()) if jobs else None
        # Any other step waits for the device itself, and the last chunk is to move meanwhile.
        if plan is None or (earlier is not None and plan.action != "chunk"):
            return _progress(earlier, jobs)
        executed = self._execute(plan, numbered)
        endings = self._core.apply(executed.result)
        if self._runs_ahead and plan.action == "chunk":  # which ends no prompt
            updates = _progress(earlier, jobs)
            self._queued, self._running = executed, [numbered[rows.job] for rows in plan.rows]
            return updates
        updates = _progress(executed, jobs)
        for ending in endings:
            job = numbered[ending.job]
            job.hot_tokens = ending.hot_tokens
            announcement = executed.announcements.get(job, pb.Announcement())
            announcement.summary.MergeFrom(_report(job, ending))
            updates[job] = Progress(announcement, last=True)
        return updates

    def _sync_jobs(self, jobs: Sequence[PrefillJob]) -> dict[int, PrefillJob]:
        """Tells the core of the jobs that have come and gone. Returns them all, by number."""
        for job in jobs:
            if job not in self._numbers:
                self._numbers[job] = next(self._next_number)
                self._core.add(self._numbers[job], job.request())
        numbered = {self._numbers[job]: job for job in jobs}
        for number in set(self._core.jobs).difference(numbered):
            self._core.remove(number)
        return numbered


def _progress(
    executed: Executed | None, jobs: Sequence[PrefillJob]
) -> dict[PrefillJob, Progress[pb.Announcement]]:
    """Waits for a step, and returns its announcements for the jobs that have not left since."""
    if executed is None:
        return {}
    executed.wait()
    announced = executed.announcements
    return {job: Progress(announced[job], last=False) for job in jobs if job in announced}


def _report(job: PrefillJob, ending: Ending) -> Report:
    return Report(
        queue_s=ending.started_s - job.arrived_s,
        prefill_s=time.monotonic() - ending.started_s,
        cached_tokens=ending.cached_tokens,
        encoder_s=job.prompt.images.encoder_s,
    )
