"""Executes a prefill worker's plans. Every rank has a runner, and is given the same plans."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from shoal.proto import worker_pb2 as pb
from shoal.services.capacity.steps import StepSize, finish_size, kind_of, size_of
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.streams import Fence
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.common.speed import Speedometer
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.prefill.announcing import Announcer
from shoal.services.workers.prefill.caching import PromptCache
from shoal.services.workers.prefill.core import Position, PrefillPlan, PrefillResult, PrefillRows
from shoal.services.workers.prefill.job import PrefillJob


@dataclass(frozen=True)
class Executed:
    """A step's result, with the announcements of what decode workers may read after `wait`."""

    result: PrefillResult
    announcements: Mapping[PrefillJob, pb.Announcement]
    waits: Sequence[Callable[[], None]]

    def wait(self) -> None:
        """Returns once every rank's device has ended the step."""
        for wait in self.waits:
            wait()


@dataclass(frozen=True)
class PrefillRunner:
    """Runs on the step thread. A job owns its tensors, so none outlives its request."""

    prefiller: Prefiller
    prompt_cache: PromptCache
    announcer: Announcer
    meters: Mapping[str, Speedometer]  # by pace
    timer: StepTimer

    @property
    def device(self) -> Device:
        return next(iter(self.prefiller.models.values())).device

    @torch.inference_mode()
    def execute(self, plan: PrefillPlan, jobs: Mapping[int, PrefillJob]) -> Executed:
        work = {jobs[rows.job]: rows for rows in plan.rows}
        waits = self._advance(work) if plan.action == "chunk" else []
        announcements = {}
        for job, rows in work.items():
            if plan.action == "restore":
                self._restore(job, rows)
            elif plan.action == "deepen":
                self._deepen(job, rows)
            announcement = self._finish(job) if plan.action == "finish" else self._publish(job)
            if announcement is not None:
                announcements[job] = announcement
        positions = (Position(r.job, job.prompt.done, job.prompt.deep) for job, r in work.items())
        self.device.group.catch_up(self.device.place)
        waits.append(Fence(self.device.place).wait)
        return Executed(PrefillResult(plan.action, tuple(positions)), announcements, waits)

    def _advance(self, work: Mapping[PrefillJob, PrefillRows]) -> list[Callable[[], None]]:
        """Runs a batch for each recipe. Returns the calls that time those which are only queued."""
        timings: list[Callable[[], None]] = []
        for recipe in dict.fromkeys(job.prompt.recipe for job in work):
            spans = {job.prompt: r.lower for job, r in work.items() if job.prompt.recipe == recipe}
            for prompt, span in spans.items():
                self.prefiller.encode(prompt, span)  # now, so that the meter times only the layers
            queued_s = time.perf_counter()
            self.prefiller.advance({prompt: len(span) for prompt, span in spans.items()})
            fence = Fence(self.device.place)
            timings.append(partial(self._time, fence, recipe, spans.values(), queued_s))
            if not self.device.records_graphs:
                timings.pop()()
        return timings

    def _time(
        self, fence: Fence, recipe: Recipe, spans: Collection[range], queued_s: float
    ) -> None:
        started_s = max(queued_s, self.timer.last_s)
        fence.wait()
        self.timer.did(kind_of("chunk", recipe), size_of(spans))
        depth = recipe.split or self.prefiller.models[recipe.precision].spec.layers
        self.meters[recipe.pace].note(spans, depth, self.timer.last_s - started_s)

    def _restore(self, job: PrefillJob, rows: PrefillRows) -> None:
        gained = rows.lower.stop - job.prompt.done
        self.prompt_cache.restore(job, rows.lower, rows.upper)
        if not job.only_deepens:  # whose time is counted with the deepening that follows
            self.timer.did(kind_of("restore", job.prompt.recipe), StepSize(gained))

    def _deepen(self, job: PrefillJob, rows: PrefillRows) -> None:
        self.prefiller.deepen(job.prompt, len(rows.upper))
        self.timer.did(kind_of("deepen", job.prompt.recipe), size_of([rows.upper]))

    def _publish(self, job: PrefillJob) -> pb.Announcement | None:
        """Stores the prompt's whole blocks, and announces the new ones if it has a reader."""
        self.prompt_cache.keep(job, job.prompt.done)
        return None if job.only_deepens else self.announcer.progress(job)

    def _finish(self, job: PrefillJob) -> pb.Announcement:
        prompt = job.prompt
        outcome = self.prefiller.finish(prompt)
        self.prompt_cache.keep(job, prompt.computed_at_end)
        size = finish_size(prompt.recipe, len(prompt.tokens), prompt.deep)
        self.timer.did(kind_of("finish", prompt.recipe), size)
        return self.announcer.final(job, outcome)
