"""Runs projections on the native kernels. `native/multiply.h` describes the weight layout."""

import ctypes
from ctypes import c_float, c_int32, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.cpu.library import TYPES, Library
from shoal.kernels.int8 import quantise_weight, rotation_width
from shoal.kernels.interface import Linear, PackedProjection, Projection
from shoal.kernels.packed import BITS, MIDPOINTS, PackedWeight
from shoal.kernels.reference.matmul import UnpackingLinear

_ZERO_POINT = 128  # the instructions multiply unsigned activations by signed weights
_ELEMENTS = {"int4": 1, "fp4": 2, "int8": 3, "fp8": 4}
_SCALE_TYPES = TYPES | {torch.float8_e4m3fn: 3}


class _Packing(ctypes.Structure):
    """Mirrors `Packing` in native/packed.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("codes", "scales", "zeros", "output_scales")),
        ("midpoint", c_float),
        *((name, c_int32) for name in ("groups", "group_words", "element", "scale_type")),
    )


class _Projection(ctypes.Structure):
    """Mirrors `Projection` in native/project.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias", "norm", "scales", "zeros")),
        ("eps", c_float),
        *((name, c_int32) for name in ("inputs", "outputs", "depth", "gated", "numbers_in_word")),
        *((name, c_int32) for name in ("rotation", "weight_type", "type")),
        ("packing", _Packing),
    )


def packed_linear(projection: PackedProjection, *, library: Library) -> Linear:
    """Prepares a quantised projection. The native kernel needs groups of whole 32-bit words."""
    weight = projection.weight
    if weight.group_size * BITS[weight.element] % 32:
        return UnpackingLinear(projection)
    return NativeLinear(projection, library=library)


class NativeLinear:
    """A `Linear` whose norm, matmul, bias, gate and residual run in one native call."""

    def __init__(
        self, projection: Projection | PackedProjection, *, library: Library, int8: bool = False
    ) -> None:
        if isinstance(projection, PackedProjection):
            self._dtype, self._inputs = projection.dtype, projection.weight.inputs
        else:
            self._dtype, self._inputs = projection.weight.dtype, projection.weight.shape[1]
        weight, norm = projection.weight, projection.norm
        self._library, self._gated = library, projection.gated
        self._outputs = len(weight) // 2 if self._gated else len(weight)
        self._project, self._address_of, self._new_output = (
            library.calls.project,
            library.address,
            library.output,
        )
        self._tensors: list[Tensor] = []  # kept alive, since the struct points into them

        per_word = 4 if int8 else library.numbers_in_word(self._dtype)
        self._struct = struct = _Projection(
            bias=None if projection.bias is None else self._in_panels(projection.bias.float()),
            inputs=self._inputs,
            outputs=self._outputs,
            depth=-(-self._inputs // per_word),
            gated=self._gated,
            numbers_in_word=per_word,
            rotation=rotation_width(self._inputs),
            type=TYPES[self._dtype],
        )
        self._address = ctypes.addressof(struct)
        if norm is not None:
            factors = torch.ones(self._inputs) * (1 if norm.weight is None else norm.weight)
            self._tensors.append(factors)
            struct.norm, struct.eps = factors.data_ptr(), norm.eps
        if isinstance(weight, PackedWeight):
            struct.packing = self._packing(weight)
            return
        if int8:
            weight, scales = quantise_weight(weight, library.weight_limit)
            struct.scales = self._in_panels(scales)
            struct.zeros = self._in_panels(_ZERO_POINT * weight.sum(1, dtype=torch.int32))
        elif self._dtype == torch.float32 and torch.equal(narrow := weight.bfloat16(), weight):
            weight = narrow  # as most checkpoints store it; decode then reads half as much
        words = pad(weight, (0, -self._inputs % per_word)).unflatten(1, (-1, per_word))
        struct.panels, struct.weight_type = self._in_panels(words), TYPES.get(weight.dtype, 0)

    def _packing(self, weight: PackedWeight) -> _Packing:
        words, groups = weight.codes.contiguous().view(torch.int32), weight.scales.shape[1]
        return _Packing(
            codes=self._in_panels(words),
            scales=self._in_panels(weight.scales),
            zeros=None if weight.zeros is None else self._in_panels(weight.zeros),
            output_scales=self._in_panels(weight.output_scales),
            midpoint=MIDPOINTS[weight.element],
            groups=groups,
            group_words=words.shape[1] // groups,
            element=_ELEMENTS[weight.element],
            scale_type=_SCALE_TYPES[weight.scales.dtype],
        )

    def _in_panels(self, by_output: Tensor) -> int:
        """Keeps a copy in which a panel's outputs lie side by side, and returns its address."""
        panels = _pack_panels(by_output, self._gated, self._library.lanes)
        kept = self._library.weights.copy_in(panels.transpose(1, min(2, by_output.dim())))
        self._tensors.append(kept)
        return kept.data_ptr()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        x = self._checked(x, rows, self._inputs)
        if residual is not None:
            residual = self._checked(residual, rows, self._outputs)
        out = self._new_output(rows, self._outputs, dtype=self._dtype)
        if rows:
            residual_address = None if residual is None else self._address_of(residual)
            self._project(
                self._address, self._address_of(x), rows, residual_address, self._address_of(out)
            )
        return out

    def _checked(self, x: Tensor, *shape: int) -> Tensor:
        if x.shape != shape or x.dtype is not self._dtype:
            raise ValueError(f"expected {self._dtype} {shape}, not {x.dtype} {tuple(x.shape)}")
        return x.contiguous()


def _pack_panels(by_output: Tensor, gated: bool, lanes: int) -> Tensor:
    """Reshapes [outputs, ...] to [panels, 2 * lanes, ...], with a gate beside what it gates."""
    width = lanes if gated else 2 * lanes
    parts = []
    for part in by_output.chunk(2 if gated else 1):
        padding = part.new_zeros(-len(part) % width, *part.shape[1:])
        parts.append(torch.cat([part, padding]).unflatten(0, (-1, width)))
    return torch.cat(parts, dim=1)
