"""Checks free memory up front, so that a user gets an error and not the out-of-memory killer."""

import contextlib
from pathlib import Path

import psutil
import torch

from shoal.services.engine.hardware.gpu import require_cuda
from shoal.services.infra.errors import ShoalError

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")


def _host_memory_available() -> int:
    """Returns the free bytes, within the container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no cgroup, or a limit of "max"
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit - int(usage["anon"]) - int(usage["shmem"]))
    return available


def gpu_memory_available(gpu_share: float) -> int:
    """Returns the bytes that a worker may use on its GPU.

    Workers that share a GPU start together, so each must keep within its own share.
    """
    require_cuda()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return min(free_bytes, int(gpu_share * total_bytes))


def require_memory(
    user: str, needed_bytes: int, device: str, remedy: str, gpu_share: float = 1
) -> None:
    """Raises ShoalError, naming the `user` of the memory and a `remedy`, if too little is free."""
    free_bytes = _host_memory_available() if device == "cpu" else gpu_memory_available(gpu_share)
    if needed_bytes > free_bytes:
        raise ShoalError(
            f"too little memory: {user} would need {needed_bytes / GIB:.1f} GiB, and "
            f"{free_bytes / GIB:.1f} GiB is free; {remedy}"
        )
