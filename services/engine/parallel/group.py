"""The tensor-parallel ranks that run one model, each with its shard of the heads and the MLPs.

They are on one machine, so they rendezvous through a file and talk over loopback.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from shoal.services.engine.hardware.gpu import require_cuda

_PATIENCE = timedelta(minutes=30)  # another rank may still be loading
_NO_TIMEOUT = timedelta(days=3650)
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProcessGroup:
    """One rank's handle on the collective operations of its group.

    Every rank must make the same calls in the same order, from one thread at a time.
    """

    rank: int = 0
    size: int = 1
    on_device: Any = None  # torch's process group for the device's tensors
    on_host: Any = None  # the one for host tensors, on which an idle rank waits

    def once(self, x: Tensor) -> Tensor | None:
        """Returns `x` on rank 0 only, so that an all-reduce counts a replicated term once."""
        return None if self.rank else x

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place."""
        if self.size > 1:
            self.on_device.allreduce([x]).wait()
        return x

    def broadcast_on_device(self, x: Tensor) -> None:
        """Overwrites `x` with rank 0's. On a GPU that is only queued."""
        if self.size > 1:
            self.on_device.broadcast(x, 0).wait()

    def catch_up(self, place: torch.device) -> None:
        """Makes whatever this rank queues next wait for all that every rank has queued so far."""
        if self.size > 1:
            self.all_reduce(torch.zeros(1, device=place))

    def all_reduce_min(self, number: int) -> int:
        minimum = torch.tensor([number])
        if self.size > 1:
            self.on_host.allreduce([minimum], distributed.ReduceOp.MIN).wait()
        return int(minimum)

    def wait_for_all(self) -> None:
        self.all_reduce_min(0)

    def broadcast(self, data: bytes = b"") -> bytes:
        """Returns the bytes that rank 0 passed, which must not be empty."""
        length = torch.tensor([len(data)])
        self.on_host.broadcast(length, 0).wait()
        buffer = bytearray(data or int(length))
        self.on_host.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0).wait()
        return bytes(buffer)


ALONE = ProcessGroup()


def join_group(folder: Path, rank: int, size: int, device: str) -> ProcessGroup:
    """Joins the group, and returns once every rank has. The NCCL path has never run."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo"
    library: Any = distributed
    store = library.FileStore(str(folder / "meeting"), size)
    store.set_timeout(_PATIENCE)
    # Gloo would wait for the others for as long as its operations may take.
    store.set(f"here {rank}", f"GPU {os.environ.get(_VISIBLE_GPUS, '')}")
    gpus = [store.get(f"here {other}").decode().removeprefix("GPU ") for other in range(size)]
    host = library.ProcessGroupGloo(library.PrefixStore("host", store), rank, size, _NO_TIMEOUT)
    if device != "cuda":
        return ProcessGroup(rank, size, host, host)
    show_peers(gpus, rank)
    on_gpu = library.ProcessGroupNCCL(library.PrefixStore("device", store), rank, size)
    return ProcessGroup(rank, size, on_gpu, host)


def show_peers(gpus: Sequence[str], rank: int) -> None:
    """Lets this rank see the others' GPUs, without which NCCL may not use NVLink.

    Ray shows each process only its own. That stays the first, and so every thread's default. CUDA
    reads the variable once, so this must come before the process first uses it.
    """
    os.environ[_VISIBLE_GPUS] = ",".join([*gpus[rank:], *gpus[:rank]])
    require_cuda()
    torch.cuda.init()  # until which the count would only repeat the variable
    if torch.cuda.device_count() < len(gpus):
        logger.warning("rank %d cannot see its peers' GPUs, so their sums may be slow", rank)
