"""Draws sampling noise for a whole batch. A row's noise depends on its key alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


@triton.jit
def draw_noise(
    keys,  # int64 [rows]
    out,  # float32 [rows, WIDTH]
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Draws exponential noise from Philox. The grid is (rows, tiles of a row)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    bits = tl.randint(tl.load(keys + row), columns).to(tl.uint32, bitcast=True)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23  # exact, and neither 0 nor 1
    tl.store(out + row * WIDTH + columns, -tl.log(uniform), mask=columns < WIDTH)


def exponential_noise(keys: Tensor, width: int) -> Tensor:
    out = keys.new_empty((len(keys), width), dtype=torch.float32)
    draw_noise[len(keys), triton.cdiv(width, _TILE)](keys, out, width, _TILE)
    return out
