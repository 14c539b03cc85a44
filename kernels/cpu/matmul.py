"""Runs projections on the native kernels. `native/multiply.h` describes the weight layout."""

import ctypes
from ctypes import c_float, c_int32, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.cpu.library import TYPES, Library
from shoal.kernels.int8 import quantise_weight, rotation_width
from shoal.kernels.interface import Projection

_ZERO_POINT = 128  # the instructions multiply unsigned activations by signed weights


class _Projection(ctypes.Structure):
    """Mirrors `Projection` in native/project.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias", "norm", "scales", "zeros")),
        ("eps", c_float),
        *((name, c_int32) for name in ("inputs", "outputs", "depth", "gated", "numbers_in_word")),
        *((name, c_int32) for name in ("rotation", "weight_type", "type")),
    )


class NativeLinear:
    """A `Linear` whose norm, matmul, bias, gate and residual run in one native call."""

    def __init__(self, projection: Projection, *, library: Library, int8: bool = False) -> None:
        weight, gated = projection.weight, projection.gated
        self._dtype, self._inputs = weight.dtype, weight.shape[1]
        self._outputs = len(weight) // 2 if gated else len(weight)
        self._project, self._address_of, self._new_output = (
            library.calls.project,
            library.address,
            library.output,
        )

        by_output = {} if projection.bias is None else {"bias": projection.bias.float()}
        per_word = library.numbers_in_word(self._dtype)
        if int8:
            weight, by_output["scales"] = quantise_weight(weight, library.weight_limit)
            by_output["zeros"] = _ZERO_POINT * weight.sum(1, dtype=torch.int32)
            per_word = 4
        elif self._dtype == torch.float32 and torch.equal(narrow := weight.bfloat16(), weight):
            weight = narrow  # as most checkpoints store it; decode then reads half as much
        words = pad(weight, (0, -self._inputs % per_word)).unflatten(1, (-1, per_word))
        tensors = {
            name: _pack_panels(values, gated, library.lanes) for name, values in by_output.items()
        }
        panels = _pack_panels(words, gated, library.lanes).transpose(1, 2)
        tensors["panels"] = library.weights.copy_in(panels)
        if (norm := projection.norm) is not None:
            tensors["norm"] = torch.ones(self._inputs) * (1 if norm.weight is None else norm.weight)

        self._tensors = tensors  # kept alive, since the struct points into them
        self._struct = _Projection(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            eps=norm.eps if norm else 0,
            inputs=self._inputs,
            outputs=self._outputs,
            depth=words.shape[1],
            gated=gated,
            numbers_in_word=per_word,
            rotation=rotation_width(self._inputs),
            weight_type=TYPES.get(weight.dtype, 0),
            type=TYPES[self._dtype],
        )
        self._address = ctypes.addressof(self._struct)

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
