"""The tensor behind the paged KV cache. The block manager decides who owns which block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.cpu.memory import huge_empty
from shoal.kernels.upload import sent, upload
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.spec import ModelSpec


class PagedCache:
    """The KV cache, in pages. A page is one layer's keys and values for one block, contiguous.

    Recurrent layers have no pages, and here layers are numbered without them.
    """

    def __init__(
        self, spec: ModelSpec, blocks: int, block_size: int, device: Device, spare_pages: int = 0
    ) -> None:
        """Adds `spare_pages` to each block, as if of more layers, for data sent with it."""
        self.blocks = blocks
        self.block_size = block_size
        self._kernels = device.kernels
        shape = (spec.planes + spare_pages, blocks, block_size, 2, spec.kv_heads, spec.head_dim)
        self._planes = empty_pool(shape, device.cache_dtype, device.place)
        self.layers = self._planes[: spec.planes]
        self.spare = self._planes[spec.planes :]

    @property
    def block_bytes(self) -> int:
        """The size of all of one block's pages."""
        return self._planes.nbytes // self.blocks

    @property
    def page_bytes(self) -> int:
        return self.block_bytes // len(self._planes)

    def as_bytes(self) -> Tensor:
        """Returns a view of every page: [pages, page_bytes]."""
        return self._planes.flatten(0, 1).flatten(1).view(torch.uint8)

    def read(self, blocks: Sequence[int], layers: range) -> Tensor:
        """Returns a copy of these blocks' pages, in 64-bit words: [blocks, layers, page_words]."""
        return self.gather(self._ids(blocks, layers)).view(len(blocks), len(layers), -1)

    def write(self, blocks: Sequence[int], layers: range, pages: Tensor) -> None:
        """Stores pages that are laid out as `read` returns them."""
        self.scatter(self._ids(blocks, layers), pages.flatten(0, 1))

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies every page of these blocks, the spare ones too."""
        planes = range(len(self._planes))
        self.write(targets, planes, self.read(sources, planes))

    def gather(self, ids: Sequence[int]) -> Tensor:
        """Returns a copy of these rows of `as_bytes`: [ids, page_words]."""
        return self._kernels.gather_pages(self._words, upload(ids, self.layers.device))

    def scatter(self, ids: Sequence[int], pages: Tensor) -> None:
        """Writes pages to these rows of `as_bytes`."""
        place = self.layers.device
        self._kernels.scatter_pages(self._words, upload(ids, place), sent(pages, place))

    @property
    def _words(self) -> Tensor:
        return self.as_bytes().view(torch.int64)

    def _ids(self, blocks: Sequence[int], layers: range) -> list[int]:
        return [layer * self.blocks + block for block in blocks for layer in layers]


def page_ids(blocks: Sequence[int], layers: range, pool_blocks: int) -> list[int]:
    """Returns the rows of `as_bytes` that hold these blocks, layer by layer, in such a pool."""
    return [layer * pool_blocks + block for layer in layers for block in blocks]


def empty_pool(shape: Sequence[int], dtype: torch.dtype, place: torch.device) -> Tensor:
    """Allocates without writing, so that host memory is committed only as it comes into use."""
    if place.type == "cpu":
        return huge_empty(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=place)
