"""Shares the cores and GPUs at hand out among the workers' processes."""

import math
import os
from dataclasses import dataclass

from shoal.services.config.settings import Settings
from shoal.services.infra.errors import ShoalError

_MOST_THREADS_BESIDE_A_GPU = 4


@dataclass(frozen=True)
class Node:
    """Gives one machine's cores and GPUs."""

    cores: int
    gpus: int


@dataclass(frozen=True)
class ProcessResources:
    """Gives the device, the cores and the threads of each rank's process."""

    device: str
    cores: float  # to reserve, which is a fraction where the ranks outnumber them
    threads: int
    borrowed_threads: int
    gpu: float


def share_out(settings: Settings, nodes: list[Node]) -> ProcessResources:
    """Returns each rank's equal share of these nodes."""
    # This machine is shared out for the most workers to come. The user's own Ray may grow.
    local = settings.ray is None
    most_ranks = settings.most_ranks
    processes = (
        most_ranks * settings.max_workers if local and settings.max_workers else settings.processes
    )
    gpus = sum(node.gpus for node in nodes)
    device = settings.device if settings.device != "auto" else "cuda" if gpus else "cpu"
    usable = [node for node in nodes if node.cores and (node.gpus or device == "cpu")]
    if not usable:
        raise ShoalError(f"device: no {'GPU' if device == 'cuda' else 'CPU'} was found")
    on_a_node = max(math.ceil(processes / len(usable)), most_ranks)
    # Workers that each spin threads on the same cores slow to a crawl, so cores are shared out.
    cores = min(node.cores for node in usable) / on_a_node
    if device == "cuda":
        sharing = math.ceil(processes / gpus) if most_ranks == 1 else 1
        if local and most_ranks > 1 and settings.processes > gpus:
            raise ShoalError(
                f"prefill_tp and decode_tp: each of the {settings.processes} ranks needs a GPU of "
                f"its own, and there are {gpus}"
            )
        if all(node.gpus < most_ranks for node in usable):
            raise ShoalError(f"prefill_tp and decode_tp: no node has {most_ranks} GPUs")
        cores = min(_MOST_THREADS_BESIDE_A_GPU, *(n.cores / n.gpus / sharing for n in usable))
    threads = settings.threads or max(int(cores), 1)
    # A stated count is kept to, and the autoscaler needs a worker's speed to be its own.
    borrows = local and device == "cpu" and not settings.threads and not settings.autoscale
    # Under a quota on processor time, a core that looks idle is not free.
    borrows = borrows and most_ranks == 1 and usable[0].cores == len(os.sched_getaffinity(0))
    return ProcessResources(
        device=device,
        cores=min(threads, int(cores)) or round_down(cores),
        threads=threads,
        borrowed_threads=min(threads, usable[0].cores - threads) if borrows else 0,
        gpu=round_down(1 / sharing) if device == "cuda" else 0,
    )


def round_down(share: float) -> float:
    """Rounds down to the ten-thousandths that Ray counts in, so that three thirds fit in one."""
    return math.floor(share * 10_000) / 10_000
