"""A quantised weight matrix, in the one layout to which every checkpoint format is converted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Element = Literal["int4", "fp4", "int8", "fp8"]
"""The type of one weight. The integers are unsigned, fp4 is E2M1, and fp8 is E4M3."""

BITS: dict[Element, int] = {"int4": 4, "fp4": 4, "int8": 8, "fp8": 8}
MIDPOINTS: dict[Element, int] = {"int4": 8, "fp4": 0, "int8": 128, "fp8": 0}
"""The zero point of a weight that stores none."""

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class PackedWeight:
    """A matrix [outputs, inputs]. A weight is (code - zero point) * scale * its output's scale.

    Neighbouring inputs form groups of one size, each with a scale and a zero point.
    """

    element: Element
    codes: Tensor  # uint8 [outputs, inputs * bits / 8]; in a byte, the earlier input is the lower
    scales: Tensor  # [outputs, groups]; float32, float16, bfloat16 or float8_e4m3fn
    output_scales: Tensor  # float32 [outputs]
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    # Where a quantiser grouped inputs that are not neighbours, the input of each column.
    input_order: Tensor | None = None

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] * 8 // BITS[self.element]

    @property
    def group_size(self) -> int:
        return self.inputs // self.scales.shape[1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: Tensor | slice) -> "PackedWeight":
        return replace(
            self,
            codes=self.codes[outputs],
            scales=self.scales[outputs],
            output_scales=self.output_scales[outputs],
            zeros=None if self.zeros is None else self.zeros[outputs],
        )

    def select_inputs(self, span: slice) -> "PackedWeight":
        """Returns these inputs. If they begin or end inside a group, the groups become smaller."""
        per_byte = 8 // BITS[self.element]
        assert self.input_order is None
        assert span.start % per_byte == span.stop % per_byte == 0
        size = math.gcd(self.group_size, span.start, span.stop)
        groups = torch.arange(span.start, span.stop, size) // self.group_size
        return replace(
            self,
            codes=self.codes[:, span.start // per_byte : span.stop // per_byte],
            scales=self.scales[:, groups],
            zeros=None if self.zeros is None else self.zeros[:, groups],
        )

    def copy_to(self, place: torch.device) -> "PackedWeight":
        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(place, copy=True).contiguous()

        return PackedWeight(
            self.element,
            *(copy(self.codes), copy(self.scales), copy(self.output_scales)),
            zeros=None if self.zeros is None else copy(self.zeros),
            input_order=None if self.input_order is None else copy(self.input_order),
        )

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        """Returns the plain matrix, with its inputs in their own order."""
        values = torch.unflatten(_values(self.element, self.codes), 1, (-1, self.group_size))
        values -= MIDPOINTS[self.element] if self.zeros is None else self.zeros[..., None]
        values *= (self.scales.float() * self.output_scales[:, None])[..., None]
        matrix = values.flatten(1).to(dtype)
        return matrix if self.input_order is None else matrix[:, self.input_order.argsort()]

    def is_like(self, other: "PackedWeight") -> bool:
        """Says whether the two differ only in their outputs, so that they can be concatenated."""

        def traits(weight: PackedWeight) -> tuple[object, ...]:
            order = None if weight.input_order is None else weight.input_order.tolist()
            grouping = weight.group_size, weight.scales.dtype, weight.zeros is None
            return weight.element, weight.inputs, grouping, order

        return traits(self) == traits(other)


def concatenate(weights: Sequence[PackedWeight]) -> PackedWeight:
    """Joins the outputs of weights that are alike."""
    zeros = [weight.zeros for weight in weights if weight.zeros is not None]
    return replace(
        weights[0],
        codes=torch.cat([weight.codes for weight in weights]),
        scales=torch.cat([weight.scales for weight in weights]),
        output_scales=torch.cat([weight.output_scales for weight in weights]),
        zeros=torch.cat(zeros) if zeros else None,
    )


def unpack_codes(data: Tensor, bits: int) -> Tensor:
    """Returns a byte for each code that the last axis holds, taking the lowest bits first."""
    data = data.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Reverses `unpack_codes`, into bytes."""
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4


def _values(element: Element, packed: Tensor) -> Tensor:
    codes = unpack_codes(packed, BITS[element])
    if element == "fp4":
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device=codes.device)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]
    return (codes.view(torch.float8_e4m3fn) if element == "fp8" else codes).float()
