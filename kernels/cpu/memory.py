"""Allocates host memory in huge pages, since a decode step reads every weight and key."""

import contextlib
import math
import mmap
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 * 2**20
_SLAB_BYTES = 64 * 2**20
_CACHE_LINE_BYTES = 64


def huge_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Works like `torch.empty`, in huge pages that are committed only as they are written."""
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError, AttributeError):  # not every system has them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE_BYTES
    return whole[start : start + size].view(dtype).view(shape)


class SlabAllocator:
    """Packs tensors end to end, since most weights are too small to fill huge pages alone."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    @torch.inference_mode()
    def copy_in(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous copy in a slab. A slab is freed with the last of its tensors."""
        size = -(-tensor.nbytes // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        with self._lock:
            if size > len(self._free):
                self._free = huge_empty([max(size, _SLAB_BYTES)], torch.uint8)
            storage, self._free = self._free[: tensor.nbytes], self._free[size:]
        return storage.view(tensor.dtype).view(tensor.shape).copy_(tensor)
