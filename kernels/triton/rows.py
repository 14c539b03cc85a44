"""The steps around a product that take each row alone: norm, quantisation and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.interface import Norm
from shoal.kernels.reference.fp8 import FP8_LIMIT

GROUP = 64  # channels that are rotated together
_FEWEST_GROUPS = 16  # for a `tl.dot`
_GATE_TILE = 1024


@triton.jit
def prepare_rows(
    x,  # [rows, WIDTH], contiguous
    weight,  # the norm's [WIDTH], or None
    rotation,  # [GROUP, GROUP], or None
    out,  # like x, in any type
    scales,  # written: float32 [rows], with LIMIT
    EPS: tl.constexpr,  # None for no norm
    LIMIT: tl.constexpr,  # the largest number in `out`; None for no quantisation
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Normalises, rotates and quantises, in one reading. One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    members = tl.arange(0, GROUP)
    at = tl.arange(0, GROUPS)[:, None] * GROUP + members[None, :]
    own = tl.load(x + row * WIDTH + at, mask=at < WIDTH, other=0.0).to(tl.float32)
    if EPS is not None:
        own *= tl.rsqrt(tl.sum(own * own) / WIDTH + EPS)
    if weight is not None:
        own *= tl.load(weight + at, mask=at < WIDTH, other=0.0).to(tl.float32)
    if rotation is not None:
        matrix = tl.load(rotation + members[:, None] * GROUP + members[None, :])
        own = tl.dot(own.to(matrix.dtype), matrix, input_precision="ieee")
    if LIMIT is not None:
        scale = tl.maximum(tl.max(tl.abs(own)), 1e-20) / LIMIT
        tl.store(scales + row, scale)
        own *= 1 / scale
    if out.dtype.element_ty == tl.int8:
        own = tl.floor(own + 0.5)
    tl.store(out + row * WIDTH + at, own.to(out.dtype.element_ty), mask=at < WIDTH)


@triton.jit
def gate_rows(
    x,  # [rows, 2 * WIDTH], contiguous
    out,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of a row)."""
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates = tl.load(x + 2 * row * WIDTH + at, mask=at < WIDTH, other=0.0).to(tl.float32)
    ups = tl.load(x + (2 * row + 1) * WIDTH + at, mask=at < WIDTH, other=0.0).to(tl.float32)
    gated = gates * tl.sigmoid(gates) * ups
    tl.store(out + row * WIDTH + at, gated.to(out.dtype.element_ty), mask=at < WIDTH)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    _prepare(x, norm, None, out, None, None)
    return out


def quantise(
    x: Tensor, dtype: torch.dtype, norm: Norm | None = None, rotation: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The rows in int8 or fp8, and their scales."""
    out, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(len(x), dtype=torch.float32)
    _prepare(x, norm, rotation, out, scales, 127.0 if dtype == torch.int8 else FP8_LIMIT)
    return out, scales


def gate(x: Tensor) -> Tensor:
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
    groups = max(triton.next_power_of_2(triton.cdiv(width, GROUP)), _FEWEST_GROUPS)
    weight, eps = (None, None) if norm is None else (norm.weight, norm.eps)
    prepare_rows[(rows,)](
        x.contiguous(), weight, rotation, out, scales, eps, limit, width, groups, GROUP,
        num_warps=min(max(groups // 16, 4), 16),
    )  # fmt: skip
