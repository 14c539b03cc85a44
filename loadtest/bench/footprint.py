"""Measures a service's start-up time, its memory and its use of the processor while idle."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from shoal.loadtest.service import ChildService

_SETTLE_S = 3
_IDLE_S = 15


@dataclass(frozen=True)
class Footprint:
    """Gives what an idle service costs."""

    start_s: float
    memory_gib: float  # shared pages are counted once
    idle_share_of_core: float


def measure_footprint(service: ChildService) -> Footprint:
    """Watches every process of the service that is on this machine, Ray's included."""
    time.sleep(_SETTLE_S)
    processes = service.processes()
    before = {process: _cpu_s(process) for process in processes}
    started_s = time.monotonic()
    time.sleep(_IDLE_S)
    used_s = sum(max(_cpu_s(process) - cpu_s, 0) for process, cpu_s in before.items())
    idle = used_s / (time.monotonic() - started_s)
    return Footprint(service.start_s, memory_gib(processes, "pss"), idle)


def memory_gib(processes: Iterable[psutil.Process], kind: str) -> float:
    """Adds up the `rss`, `pss` or `uss` of those processes that are still alive."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            # The resident size alone is quick enough to sample while a service works.
            memory = process.memory_info() if kind == "rss" else process.memory_full_info()
            total += getattr(memory, kind, memory.rss)
    return total / 2**30


def _cpu_s(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:2])
    return 0.0
