"""The row-wise steps around a matmul: RMSNorm, quantisation and the SwiGLU gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.interface import Norm
from shoal.kernels.reference.fp8 import FP8_LIMIT

GROUP = 64  # channels that are rotated together
_MIN_GROUPS = 16  # for a `tl.dot`
_GATE_TILE = 1024


@triton.jit
def prepare_rows(
    x,  # [rows, WIDTH], contiguous
    weight,  # the norm's [WIDTH], or None
    rotation,  # [GROUP, GROUP], or None
    out,  # like x, in any type
    scales,  # written: float32 [rows], with LIMIT
    EPS: tl.constexpr,  # None for no norm
    LIMIT: tl.constexpr,  # the largest value in `out`; None for no quantisation
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Normalises, rotates and quantises in one pass. There is one program for each row."""
    row = tl.program_id(0).to(tl.int64)
    in_group = tl.arange(0, GROUP)
    cols = tl.arange(0, GROUPS)[:, None] * GROUP + in_group[None, :]
    values = tl.load(x + row * WIDTH + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    if EPS is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
    if weight is not None:
        values *= tl.load(weight + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    if rotation is not None:
        matrix = tl.load(rotation + in_group[:, None] * GROUP + in_group[None, :])
        values = tl.dot(values.to(matrix.dtype), matrix, input_precision="ieee")
    if LIMIT is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / LIMIT
        tl.store(scales + row, scale)
        values *= 1 / scale
    if out.dtype.element_ty == tl.int8:
        values = tl.floor(values + 0.5)
    tl.store(out + row * WIDTH + cols, values.to(out.dtype.element_ty), mask=cols < WIDTH)


@triton.jit
def gate_rows(
    x,  # [rows, 2 * WIDTH], contiguous
    out,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes silu(gate) * up. The grid is (rows, tiles of a row)."""
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates = tl.load(x + 2 * row * WIDTH + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    ups = tl.load(x + (2 * row + 1) * WIDTH + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    gated = gates * tl.sigmoid(gates) * ups
    tl.store(out + row * WIDTH + cols, gated.to(out.dtype.element_ty), mask=cols < WIDTH)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    _prepare(x, norm, None, out, None, None)
    return out


def quantise(
    x: Tensor, dtype: torch.dtype, norm: Norm | None = None, rotation: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the rows in int8 or fp8, and their scales."""
    out, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(len(x), dtype=torch.float32)
    _prepare(x, norm, rotation, out, scales, 127.0 if dtype == torch.int8 else FP8_LIMIT)
    return out, scales


def gate(x: Tensor) -> Tensor:
    """Multiplies the SiLU of each row's first half by its second half."""
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty((rows, width))
    gate_rows[rows, triton.cdiv(width, _GATE_TILE)](x, out, width, _GATE_TILE)
    return out


def _prepare(
    x: Tensor,
    norm: Norm | None,
    rotation: Tensor | None,
    out: Tensor,
    scales: Tensor | None,
    limit: float | None,
) -> None:
    rows, width = x.shape
    groups = max(triton.next_power_of_2(triton.cdiv(width, GROUP)), _MIN_GROUPS)
    weight, eps = (None, None) if norm is None else (norm.weight, norm.eps)
    prepare_rows[(rows,)](
        x.contiguous(), weight, rotation, out, scales, eps, limit, width, groups, GROUP,
        num_warps=min(max(groups // 16, 4), 16),
    )  # fmt: skip
