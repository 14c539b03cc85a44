"""Fits repair during decode between a worker's steps."""

import time
from collections.abc import Mapping, Sequence
from itertools import accumulate

from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.model import LayerHook, LayerView
from shoal.services.scheduler.chunking import TARGET_SHARE
from shoal.services.workers.decode.job import DecodeJob


def watch_of(feeds: Mapping[DecodeJob, SequenceChunk]) -> LayerHook | None:
    """Shows each mender the row that makes its next token."""
    ends = accumulate(len(feed.tokens) for feed in feeds.values())
    watchers = [
        (job.mender, end - 1, feed.end - 1)
        for (job, feed), end in zip(feeds.items(), ends, strict=True)
        if job.mender is not None and feed.sampling is not None
    ]

    def watch(view: LayerView) -> None:
        for mender, row, position in watchers:
            mender.watch(view, row, position)

    return watch if watchers else None


class Mending:
    """At most one repair goes before a step, and none that would make a stream miss its target."""

    def __init__(self) -> None:
        self._steps = 0
        self._steps_per_repair = 1.0  # as the latest repair took

    def before_step(self, jobs: Sequence[DecodeJob], step_s: float) -> None:
        menders = [(job, job.mender) for job in jobs if job.mender is not None]
        if not menders:
            return
        self._steps += 1
        turn = self._steps % len(menders)
        targets_s = [job.tbt_target_s for job in jobs if job.tbt_target_s]
        needed_s = step_s * (1 + self._steps_per_repair)
        has_time = all(needed_s <= TARGET_SHARE * target_s for target_s in targets_s)
        if not has_time:  # one slow repair must not rule out all later ones
            self._steps_per_repair -= (self._steps_per_repair - 1) / 64
        for job, mender in menders[turn:] + menders[:turn]:
            started_s = time.monotonic()
            if rows := mender.mend(has_time):
                job.mended += rows
                has_time = False
                self._steps_per_repair = (time.monotonic() - started_s) / max(step_s, 1e-6)
