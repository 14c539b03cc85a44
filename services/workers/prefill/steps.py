"""One step of a prefill worker, as the step loop calls it: plan, execute, apply."""

import time
from collections.abc import Callable, Mapping, Sequence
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
    """Numbers the step loop's jobs for the core, and turns its results into announcements."""

    def __init__(self, core: PrefillCore, execute: Execute) -> None:
        self._core = core
        self._execute = execute
        self._numbers: WeakKeyDictionary[PrefillJob, int] = WeakKeyDictionary()
        self._next_number = count()

    def __call__(self, jobs: Sequence[PrefillJob]) -> dict[PrefillJob, Progress[pb.Announcement]]:
        numbered = self._sync_jobs(jobs)
        plan = self._core.plan(time.monotonic())
        result, announcements = self._execute(plan, numbered)
        updates = {
            job: Progress(announcement, last=False) for job, announcement in announcements.items()
        }
        for ending in self._core.apply(result):
            job = numbered[ending.job]
            job.hot_tokens = ending.hot_tokens
            announcement = announcements.get(job, pb.Announcement())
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


def _report(job: PrefillJob, ending: Ending) -> Report:
    return Report(
        queue_s=ending.started_s - job.arrived_s,
        prefill_s=time.monotonic() - ending.started_s,
        cached_tokens=ending.cached_tokens,
        encoder_s=job.prompt.pictures.encoder_s,
    )
