"""The processes that run one model together, each with its share of the heads and of the MLPs.

They are on one machine, so they meet in a folder and talk over loopback.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(minutes=30)  # another rank may still be loading
_FOR_EVER = timedelta(days=3650)


@dataclass(frozen=True)
class ProcessGroup:
    """Every rank must make the same calls in the same order, from one thread at a time."""

    rank: int = 0
    size: int = 1
    tensors: Any = None  # a process group for the device
    host: Any = None  # and one for the host, on which an idle rank waits

    def once(self, x: Tensor) -> Tensor | None:
        """For a term of a sum that every rank has."""
        return None if self.rank else x

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            self.tensors.allreduce([x]).wait()
        return x

    def all_reduce_min(self, number: int) -> int:
        own = torch.tensor([number])
        if self.size > 1:
            self.host.allreduce([own], distributed.ReduceOp.MIN).wait()
        return int(own)

    def wait_for_all(self) -> None:
        self.all_reduce_min(0)

    def broadcast(self, data: bytes = b"") -> bytes:
        """Returns what the first rank gave, which is not empty."""
        length = torch.tensor([len(data)])
        self.host.broadcast(length, 0).wait()
        buffer = bytearray(data or int(length))
        self.host.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0).wait()
        return bytes(buffer)


ALONE = ProcessGroup()


def join_group(folder: Path, rank: int, size: int, device: str) -> ProcessGroup:
    """Returns once every rank has joined. NCCL has never been tried."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo"
    library: Any = distributed
    store = library.FileStore(str(folder / "meeting"), size)
    store.set_timeout(_PATIENCE)
    # Gloo would wait for the others for as long as its operations may take.
    store.set(f"here {rank}", "yes")
    store.wait([f"here {other}" for other in range(size)])
    host = library.ProcessGroupGloo(library.PrefixStore("host", store), rank, size, _FOR_EVER)
    if device != "cuda":
        return ProcessGroup(rank, size, host, host)
    on_gpu = library.ProcessGroupNCCL(library.PrefixStore("device", store), rank, size)
    return ProcessGroup(rank, size, on_gpu, host)
