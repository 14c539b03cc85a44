"""Sends numbers to a device without waiting for it.

`torch.tensor(numbers, device=gpu)` and indexing by a list both wait until the GPU is idle. A copy
from pinned memory is only queued, and torch keeps that memory until the copy has run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def staged(host: Tensor, device: torch.device) -> Tensor:
    """Ready to be copied to the device with `non_blocking`."""
    return host.pin_memory() if device.type == "cuda" else host


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device. Only a copy to the host is waited for."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    return staged(tensor, device).to(device, non_blocking=True)


def upload(
    numbers: Sequence[float] | Sequence[Sequence[float]],
    device: torch.device,
    dtype: torch.dtype = torch.int64,
) -> Tensor:
    return sent(torch.tensor(numbers, dtype=dtype), device)
