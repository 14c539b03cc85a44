"""Copies to and from a device that do not synchronise with it.

`torch.tensor(numbers, device=gpu)` and indexing by a list both wait until the GPU is idle. A copy
from pinned memory is only queued, and torch keeps that memory until the copy has run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def staged(host: Tensor, device: torch.device) -> Tensor:
    """Pins a host tensor if the device is a GPU, so that it can be copied with `non_blocking`."""
    return host.pin_memory() if device.type == "cuda" else host


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the tensor on the device. Only a copy to the host blocks."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    return staged(tensor, device).to(device, non_blocking=True)


def upload(
    numbers: Sequence[float] | Sequence[Sequence[float]],
    device: torch.device,
    dtype: torch.dtype = torch.int64,
) -> Tensor:
    """Makes a tensor of these numbers on the device, without blocking."""
    return sent(torch.tensor(numbers, dtype=dtype), device)


def download(tensor: Tensor) -> Tensor:
    """Queues a copy to the host, which must not be read until the device has come that far."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=True)
