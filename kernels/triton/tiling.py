"""The tile sizes of each kernel on each kind of GPU.

The usual ones are large tiles that fit their GPUs' shared memory and, for Llama-3.1-8B's shape in
16 bits, compile without spilling registers. `tuning.py` times the alternatives against them.
"""

from dataclasses import dataclass, replace

from triton import knobs

from shoal.kernels.interface import SPARSE_BLOCK


@dataclass(frozen=True)
class Tile:
    """A kernel's tile size and launch options."""

    rows: int
    columns: int  # keys, or a matmul's outputs
    warps: int
    stages: int  # pipeline stages; with paged keys, half of them go to reading the table

    @property
    def launch(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} w{self.warps} s{self.stages}"


@dataclass(frozen=True)
class Tiling:
    """The tile of each kernel, for one kind of GPU."""

    dense: Tile
    sparse: Tile  # also for the chunks of a recorded step
    decode: Tile
    peaks: Tile
    product: Tile


_HOPPER = Tiling(
    dense=Tile(128, 128, 8, 3),
    sparse=Tile(SPARSE_BLOCK, SPARSE_BLOCK, 4, 3),
    decode=Tile(16, 64, 4, 5),
    peaks=Tile(32, 128, 4, 1),
    product=Tile(128, 128, 4, 3),
)
_OTHER = Tiling(  # within 99 KiB, the least of any GPU since Ampere
    dense=Tile(128, 64, 8, 3),
    sparse=Tile(SPARSE_BLOCK, SPARSE_BLOCK, 4, 3),
    decode=Tile(16, 64, 4, 3),
    peaks=_HOPPER.peaks,
    product=Tile(128, 128, 8, 3),
)
_SMALL = Tiling(  # for float32, which tensor cores cannot take, and for very wide heads
    dense=Tile(32, 32, 8, 2),
    sparse=Tile(SPARSE_BLOCK, 16, 8, 2),
    decode=Tile(16, 32, 8, 2),
    peaks=Tile(32, 32, 4, 1),
    product=_OTHER.product,
)
ALTERNATIVES = {
    "dense": (Tile(128, 128, 8, 5), Tile(128, 64, 8, 5), Tile(128, 64, 4, 3), Tile(64, 64, 4, 3)),
    "sparse": (Tile(SPARSE_BLOCK, SPARSE_BLOCK, 4, 5), Tile(SPARSE_BLOCK, 32, 4, 5)),
    "decode": (Tile(16, 128, 4, 3), Tile(16, 32, 4, 5), Tile(16, 64, 4, 1)),
    "product": (Tile(128, 256, 8, 3), Tile(256, 128, 8, 3), Tile(128, 128, 8, 4)),
}


def suits_tensor_cores(itemsize: int) -> bool:
    """Says whether numbers of this size can use large tiles. The interpreter tests any in them."""
    return itemsize <= 2 or knobs.runtime.interpret


def tiling_for(
    capability: int, head_dim: int = 128, itemsize: int = 2, has_fp8_pages: bool = False
) -> Tiling:
    """Chooses the tiles for a GPU."""
    if head_dim * itemsize > 256 or not suits_tensor_cores(itemsize):
        return _SMALL
    if capability == 90 and has_fp8_pages:  # whose keys take registers while they are widened
        return replace(_HOPPER, dense=_OTHER.dense)
    return _HOPPER if capability == 90 else _OTHER
