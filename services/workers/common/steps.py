"""Runs the model on a thread of its own, one step at a time, over whatever jobs there are."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from shoal.services.infra.errors import ShoalError, UnavailableError, first_line
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.workers.common.pool import pinned_until_done
from shoal.services.workers.common.timer import StepTimer

Job = TypeVar("Job")
Update = TypeVar("Update")
T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress(Generic[Update]):
    """What a step has done for one job. After the `last` update, the job has left the loop."""

    update: Update
    last: bool


class StepLoop(Generic[Job, Update]):
    """Calls `step` with the jobs, oldest first, and delivers the progress that it returns.

    Only `step` may change a job once that has been submitted. If it fails, so do its jobs, and
    `check_device` is called. If that fails too, the loop ends, and the worker with it.

    A step may leave the device working on some of its jobs, which `running` then names. Their
    blocks stay pinned until the next step has returned, and there is one even with no jobs left.
    """

    def __init__(
        self,
        step: Callable[[Sequence[Job]], dict[Job, Progress[Update]]],
        check_device: Callable[[], None],
        timer: StepTimer,
        running: Callable[[], Collection[Job]] = tuple,
    ) -> None:
        self._step = step
        self._check_device = check_device
        self._timer = timer
        self._running = running
        self._still_pinned: list[Allocation] = []
        self._jobs: dict[Job, tuple[Allocation, asyncio.Queue[Progress[Update] | ShoalError]]] = {}
        self._has_jobs = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "steps")
        self._step_started_s: float | None = None

    def step_age_s(self) -> float:
        """Returns how long the current step has been running, or 0 if none is."""
        started_s = self._step_started_s
        return 0 if started_s is None else time.monotonic() - started_s

    async def submit(self, job: Job, allocation: Allocation) -> AsyncGenerator[Update]:
        """Adds the job and yields its updates. Closing the generator withdraws the job."""
        # A job makes at most one update for each of its tokens, which bounds this queue.
        queue: asyncio.Queue[Progress[Update] | ShoalError] = asyncio.Queue()
        self._jobs[job] = allocation, queue
        self._has_jobs.set()
        try:
            while True:
                progress = await queue.get()
                if isinstance(progress, ShoalError):
                    raise progress
                yield progress.update
                if progress.last:
                    return
        finally:
            self._jobs.pop(job, None)

    async def between_steps(self, work: Callable[[], T], allocation: Allocation | None = None) -> T:
        """Runs work that belongs to no job on the step thread. It fails as a step would."""
        try:
            running = asyncio.wrap_future(self._thread.submit(work))
            return await (pinned_until_done(allocation, running) if allocation else running)
        except Exception as error:
            logger.exception("a step failed")
            await asyncio.wrap_future(self._thread.submit(self._check_device))
            raise UnavailableError(f"a step failed: {first_line(error)}") from error

    async def run(self) -> None:
        with self._thread as thread:
            while True:
                await self._has_jobs.wait()
                self._has_jobs.clear()
                self._timer.wake()
                while self._jobs or self._still_pinned:
                    await self._step_once(thread)

    async def _step_once(self, thread: ThreadPoolExecutor) -> None:
        jobs = dict(self._jobs)
        for allocation, _ in jobs.values():
            allocation.pin()
        outcomes: Mapping[Job, Progress[Update] | ShoalError]
        self._step_started_s = time.monotonic()
        try:
            outcomes = await asyncio.wrap_future(thread.submit(self._step, list(jobs)))
        except Exception as error:
            logger.exception("a step failed")
            await asyncio.wrap_future(thread.submit(self._check_device))
            reason = f"a step failed: {first_line(error)}"
            outcomes = {job: UnavailableError(reason) for job in jobs}
        self._step_started_s = None
        for job, outcome in outcomes.items():
            jobs[job][1].put_nowait(outcome)
            if isinstance(outcome, ShoalError) or outcome.last:
                self._jobs.pop(job, None)
        running, done = self._running(), self._still_pinned
        self._still_pinned = []
        for job, (allocation, _) in jobs.items():
            (self._still_pinned if job in running else done).append(allocation)
        for allocation in done:
            allocation.unpin()
