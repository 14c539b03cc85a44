"""Checks that a GPU can serve, and caches which tiles and libraries are fastest on it."""

import contextlib
import fcntl
import hashlib
import re
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version

import torch

from shoal import __version__
from shoal.kernels.interface import Kernels
from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.files import cache_folder, read_text, write_atomically

_LEAST_CAPABILITY = 80
_INSTEAD = "or set --device cpu"
# Graphs, cuBLAS, Triton and NCCL allocate outside torch's pool, and raise plain errors.
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC_FAILED")


def gpu_kernels(place: torch.device) -> Kernels:
    """Returns the kernels for a GPU, or raises ShoalError with the reason why it cannot serve."""
    require_cuda()
    try:
        from shoal.kernels.triton.backend import capability_of, cuda_kernels
    except ImportError as error:
        raise ShoalError(f"device: cuda needs Triton ({error}); install it, {_INSTEAD}") from error
    if (capability := capability_of(place)) < _LEAST_CAPABILITY:
        raise ShoalError(
            f"device: the GPU has compute capability {capability / 10}; "
            f"use a GPU from Ampere (8.0) on, {_INSTEAD}"
        )
    return cuda_kernels(
        capability, lambda key, find: remembered(torch.cuda.get_device_name(place), key, find)
    )


def require_cuda() -> None:
    """Raises ShoalError with torch's own reason, such as an old driver, if CUDA cannot start."""
    try:
        if not torch.cuda.is_available():
            torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        raise ShoalError(
            f"device: cuda was asked for, but torch {torch.__version__} finds no GPU that it can "
            f"use ({first_line(error)}); install a torch that suits the driver, {_INSTEAD}"
        ) from error


@contextlib.contextmanager
def explaining_lack_of_memory(remedy: str) -> Iterator[None]:
    """Turns a long report of a full GPU into one line that names the `remedy`."""
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise ShoalError(f"too little memory: the GPU ran out; {remedy}") from error


def remembered(gpu_name: str, key: str, find: Callable[[], str]) -> str:
    """Returns a trial's verdict, which is found once for each kind of GPU and each release.

    One process on a machine runs trials at a time, since two on one GPU would slow each other.
    """
    identity = gpu_name, __version__, torch.__version__, _triton_version(), key
    folder = cache_folder() / "gpu-trials"
    path = folder / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a read-only cache only means timing again
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX)
        with contextlib.suppress(ShoalError):
            return read_text(path)
        verdict = find()
        with contextlib.suppress(ShoalError):
            write_atomically(path, verdict.encode())
        return verdict


def _triton_version() -> str:
    with contextlib.suppress(PackageNotFoundError):
        return version("triton")
    return ""
