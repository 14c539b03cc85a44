"""Chooses the device, the dtype and the kernels for this machine."""

from dataclasses import dataclass, replace

import torch

from shoal.kernels.interface import Kernels
from shoal.kernels.reference.attention import ReferenceAttention
from shoal.kernels.reference.fp8 import FP8
from shoal.services.engine.hardware.cpu import cpu_tuning, native_kernels
from shoal.services.engine.hardware.gpu import gpu_kernels
from shoal.services.engine.parallel.group import ALONE, ProcessGroup
from shoal.services.infra.errors import ShoalError


@dataclass(frozen=True)
class Device:
    """Where a model runs: a torch device, a dtype, their kernels and a tensor-parallel group."""

    place: torch.device
    dtype: torch.dtype
    kernels: Kernels
    group: ProcessGroup = ALONE
    has_fp8_cache: bool = False

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.has_fp8_cache else self.dtype

    @property
    def cache_compression(self) -> int:
        """How many of the cache's numbers take the room of one in the model's dtype."""
        return self.dtype.itemsize // self.cache_dtype.itemsize

    def with_fp8_cache(self) -> "Device":
        """Returns this device with its KV cache in fp8. On a CPU only plain torch can read that."""
        kernels = self.kernels
        if self.place.type == "cpu":
            kernels = replace(kernels, plan_attention=ReferenceAttention)
        elif kernels.fp8_linear is None:
            raise ShoalError("cache_dtype: fp8 needs a GPU from Ada or Hopper on; use auto or int8")
        return replace(self, kernels=kernels, has_fp8_cache=True)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def records_graphs(self) -> bool:
        """Whether the device works apart from the host, so steps are recorded and run ahead."""
        return self.kernels.plan_recorded is not None

    def synchronize(self) -> None:
        """Waits until queued work has reached memory, where a peer may read it."""
        if self.place.type == "cuda":
            torch.cuda.current_stream(self.place).synchronize()  # transfers have other streams


def open_device(kind: str = "auto", dtype: str = "auto") -> Device:
    """Opens `cpu` or `cuda`. With `auto` it takes a GPU if there is one, and the fastest dtype."""
    if kind == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cpu":
        tuning = cpu_tuning()
        dtype = tuning.fastest_dtype() if dtype == "auto" else dtype
        kernels = tuning.kernels(dtype, native_kernels().library)
        return Device(torch.device("cpu"), getattr(torch, dtype), kernels)
    place, dtype = torch.device("cuda", 0), "bfloat16" if dtype == "auto" else dtype
    return Device(place, getattr(torch, dtype), gpu_kernels(place))
