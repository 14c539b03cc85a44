"""Reads each quantised format's tensors into a `PackedWeight`. No weight changes its value."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.packed import BITS, PackedWeight, pack_codes, unpack_codes
from shoal.services.engine.spec import WeightFormat
from shoal.services.engine.weights.tensors import FLOATS, Weights
from shoal.services.infra.errors import ShoalError

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs is
_MXFP4_GROUP = 32


@dataclass(frozen=True)
class _Module:
    """One projection's tensors in a checkpoint."""

    weights: Weights
    name: str
    format: WeightFormat
    outputs: int
    inputs: int

    @property
    def bits(self) -> int:
        return BITS[self.format.element]

    @property
    def groups(self) -> int:
        return -(-self.inputs // (self.format.group_size or self.inputs))

    def first_of(self, *parts: str) -> str:
        """Returns the first of these names that it has a tensor for, or else the last."""
        return next((part for part in parts if self.has(part)), parts[-1])

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.weights

    def read(self, part: str, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.weights.read_stored(f"{self.name}.{part}", [dtype], shape)

    def read_floats(self, part: str, *shapes: tuple[int, ...]) -> Tensor:
        return self.weights.read_stored(f"{self.name}.{part}", FLOATS, *shapes)

    def require_no_zero_points(self) -> None:
        """Checks the zero points that some writers store even for symmetric weights."""
        name = f"{self.name}.weight_zero_point"
        if name in self.weights and self.weights.read_any(name).float().any():
            raise ShoalError(f"{name} is not zero, but config.json says that it is")

    def words(self, codes: int) -> int:
        """Returns how many 32-bit words hold so many codes."""
        return -(-codes * self.bits // 32)

    def weight(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> PackedWeight:
        """Builds the weight. A last group that is short makes all the groups smaller."""
        size = self.format.group_size or self.inputs
        if self.inputs % size:
            groups = torch.arange(0, self.inputs, math.gcd(size, self.inputs)) // size
            scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        return PackedWeight(self.format.element, codes, scales, torch.ones(self.outputs), zeros)


def read_quantised(
    weights: Weights, name: str, stored: WeightFormat, outputs: int, inputs: int
) -> PackedWeight | None:
    """Reads a projection's weight, or returns None if it was left unquantised.

    The result may map the file, as that of `Weights.read` does.
    """
    module = _Module(weights, name, stored, outputs, inputs)
    if not any(map(module.has, ("weight_scale", "weight_scale_inv", "qweight"))):
        return None
    if stored.layout not in _READERS or inputs % (8 // module.bits):
        raise ShoalError(f"{name} is quantised in a way that config.json does not describe")
    return _READERS[stored.layout](module)


def read_mxfp4(
    weights: Weights, name: str, shape: tuple[int, int, int], index: int
) -> PackedWeight:
    """Reads one expert from gpt-oss's tensors, whose shape is [experts, outputs, inputs]."""
    groups = (*shape[:2], shape[2] // _MXFP4_GROUP)
    codes = weights.read_stored(f"{name}_blocks", [torch.uint8], (*groups, _MXFP4_GROUP // 2))
    exponents = weights.read_stored(f"{name}_scales", [torch.uint8], groups)
    scales = (exponents[index].to(torch.int16) << 7).view(torch.bfloat16)  # which has the same bias
    return PackedWeight("fp4", codes[index].flatten(1), scales, torch.ones(shape[1]))


def _read_scaled(module: _Module) -> PackedWeight:
    """Reads FP8 or int8 weights, a byte each."""
    shape = module.outputs, module.inputs
    if module.format.element == "fp8":
        codes = module.read("weight", torch.float8_e4m3fn, *shape).view(torch.uint8)
    else:
        codes = module.read("weight", torch.int8, *shape).view(torch.uint8) ^ 128
    module.require_no_zero_points()
    return module.weight(codes, _read_scales(module))


def _read_scales(module: _Module) -> Tensor:
    """Reads scales by tensor, channel, group or block, and returns them as [outputs, groups]."""
    stored, outputs = module.format, module.outputs
    shapes: list[tuple[int, ...]] = [(-(-outputs // stored.block_outputs), module.groups)]
    if stored.group_size is None:
        shapes += [(outputs,), (1, 1), (1,), ()]
    # Despite its name, `weight_scale_inv` multiplies too.
    scales = module.read_floats(module.first_of("weight_scale_inv", "weight_scale"), *shapes)
    rows = scales.reshape(-1, module.groups).repeat_interleave(stored.block_outputs, dim=0)
    return rows[:outputs].expand(outputs, -1)


def _read_packed(module: _Module) -> PackedWeight:
    """Reads compressed-tensors' integers, which are packed along the inputs."""
    outputs, inputs, zeros = module.outputs, module.inputs, None
    words = module.read("weight_packed", torch.int32, outputs, module.words(inputs))
    if module.format.has_zeros:
        packed = module.read("weight_zero_point", torch.int32, module.words(outputs), module.groups)
        zeros = unpack_codes(packed.T, module.bits)[:, :outputs].T
    else:
        module.require_no_zero_points()
    codes = words.view(torch.uint8)[:, : inputs * module.bits // 8]
    return _grouped_by(module, "weight_g_idx", module.weight(codes, _read_scales(module), zeros))


def _read_awq(module: _Module) -> PackedWeight:
    """Reads AutoAWQ's GEMM layout, which is packed along the outputs."""

    def unpacked(part: str, rows: int) -> Tensor:
        codes = unpack_codes(module.read(part, torch.int32, rows, module.words(module.outputs)), 4)
        return codes.view(rows, -1, 8)[..., _AWQ_NIBBLES].flatten(1).T[: module.outputs]

    codes = pack_codes(unpacked("qweight", module.inputs), 4)
    scales = module.read_floats("scales", (module.groups, module.outputs))
    return module.weight(codes, scales.T, unpacked("qzeros", module.groups))


def _read_gptq(module: _Module) -> PackedWeight:
    """Reads GPTQ's layout, whose first version stores each zero point less one."""
    outputs, bits = module.outputs, module.bits
    words = module.read("qweight", torch.int32, module.words(module.inputs), outputs)
    zeros = module.read("qzeros", torch.int32, module.groups, module.words(outputs))
    if module.format.layout == "gptq":
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    weight = module.weight(
        words.T.contiguous().view(torch.uint8)[:, : module.inputs * bits // 8],
        module.read_floats("scales", (module.groups, outputs)).T,
        unpack_codes(zeros, bits).T[:outputs],
    )
    return _grouped_by(module, "g_idx", weight)


def _grouped_by(module: _Module, part: str, weight: PackedWeight) -> PackedWeight:
    """Sorts the columns by group, where a tensor gives each input's (GPTQ's activation order)."""
    if not module.has(part):
        return weight
    groups, order = module.read(part, torch.int32, module.inputs).sort(stable=True)
    inputs = torch.arange(module.inputs)
    if not torch.equal(groups.long(), inputs // (module.format.group_size or module.inputs)):
        raise ShoalError(f"{module.name}.{part} does not make groups of the configured size")
    if torch.equal(order, inputs):
        return weight
    codes = pack_codes(unpack_codes(weight.codes, module.bits)[:, order], module.bits)
    return replace(weight, codes=codes, input_order=order)


def _read_nvfp4(module: _Module) -> PackedWeight:
    """Reads NVFP4. ModelOpt's second scale multiplies, and compressed-tensors' divides."""
    outputs = module.outputs
    codes_part = module.first_of("weight_packed", "weight")
    codes = module.read(codes_part, torch.uint8, outputs, module.inputs // 2)
    scales = module.read("weight_scale", torch.float8_e4m3fn, outputs, module.groups)
    scale_part = module.first_of("weight_global_scale", "weight_scale_2")
    overall = module.read_floats(scale_part, (), (1,)).float()
    overall = overall if scale_part == "weight_scale_2" else 1 / overall
    return replace(module.weight(codes, scales), output_scales=overall.expand(outputs))


_READERS: dict[str, Callable[[_Module], PackedWeight]] = {
    "scaled": _read_scaled,
    "packed": _read_packed,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "gptq_v2": _read_gptq,
    "nvfp4": _read_nvfp4,
}
