"""The tensor behind the paged cache. Who owns which block is the scheduler's business."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.cpu.memory import huge_empty
from shoal.kernels.upload import sent, upload
from shoal.services.engine.device import Device
from shoal.services.engine.spec import ModelSpec


class PagedCache:
    """A page is one layer's keys and values for one block. It is contiguous in memory."""

    def __init__(self, spec: ModelSpec, blocks: int, block_size: int, device: Device) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self._kernels = device.kernels
        shape = (spec.layers, blocks, block_size, 2, spec.kv_heads, spec.head_dim)
        # Left unwritten, so that host memory is committed only as blocks come into use.
        if device.place.type == "cpu":
            self.layers = huge_empty(shape, device.dtype)
        else:
            self.layers = torch.empty(shape, dtype=device.dtype, device=device.place)

    @property
    def block_bytes(self) -> int:
        """Of one block in all the layers."""
        return self.layers.nbytes // self.blocks

    @property
    def page_bytes(self) -> int:
        return self.block_bytes // len(self.layers)

    def as_bytes(self) -> Tensor:
        """A view of every page: [pages, page_bytes]."""
        return self.layers.flatten(0, 1).flatten(1).view(torch.uint8)

    def read(self, blocks: Sequence[int], layers: range) -> Tensor:
        """A copy of these blocks' pages, in 64-bit words: [blocks, layers, page_words]."""
        pages = self._kernels.gather_pages(self._words, self._ids(blocks, layers))
        return pages.view(len(blocks), len(layers), -1)

    def write(self, blocks: Sequence[int], layers: range, pages: Tensor) -> None:
        """The reverse of `read`."""
        pages = sent(pages.flatten(0, 1), self.layers.device)
        self._kernels.scatter_pages(self._words, self._ids(blocks, layers), pages)

    @property
    def _words(self) -> Tensor:
        return self.as_bytes().view(torch.int64)

    def _ids(self, blocks: Sequence[int], layers: range) -> Tensor:
        ids = [layer * self.blocks + block for block in blocks for layer in layers]
        return upload(ids, self.layers.device)


def page_ids(blocks: Sequence[int], layers: range, pool_blocks: int) -> list[int]:
    """Rows of `as_bytes` that hold these blocks, layer by layer, in a pool of the given size."""
    return [layer * pool_blocks + block for layer in layers for block in blocks]
