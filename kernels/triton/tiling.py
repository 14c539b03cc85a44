"""How each kernel's work is cut up on each kind of GPU.

None of these has been timed. They are large tiles that compile without spilling registers, within
the shared memory of their GPUs.
"""

from dataclasses import dataclass

from shoal.kernels.interface import STRETCH


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # keys, or a product's outputs
    warps: int
    stages: int  # loop turns in flight; with paged keys, half of them go to reading the table

    @property
    def launch(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Tiling:
    dense: Tile
    sparse: Tile
    decode: Tile
    product: Tile


_HOPPER = Tiling(
    dense=Tile(128, 128, 8, 3),
    sparse=Tile(STRETCH, STRETCH, 4, 3),
    decode=Tile(16, 64, 4, 5),
    product=Tile(128, 128, 4, 3),
)
_OTHER = Tiling(  # within 99 KiB, the least of any GPU since Ampere
    dense=Tile(128, 64, 8, 3),
    sparse=Tile(STRETCH, STRETCH, 4, 3),
    decode=Tile(16, 64, 4, 3),
    product=Tile(128, 128, 8, 3),
)
_WIDE_HEADS = Tiling(
    dense=Tile(32, 32, 8, 2),
    sparse=Tile(STRETCH, 16, 8, 2),
    decode=Tile(16, 32, 8, 2),
    product=_OTHER.product,
)


def tiling_for(capability: int, head_bytes: int = 0) -> Tiling:
    """`capability` is as in sm_90."""
    if head_bytes > 256:
        return _WIDE_HEADS
    return _HOPPER if capability == 90 else _OTHER
