"""Random quantised weights, and checks of the kernels that multiply by them."""

from dataclasses import replace

import torch

from shoal.kernels.interface import Norm, PackedProjection
from shoal.kernels.packed import BITS, PackedWeight
from shoal.kernels.reference.matmul import EachGroup, UnpackingLinear

# The element, the group size, the scales' type, and whether there are zero points.
KINDS = {
    "int4": ("int4", 32, torch.bfloat16, False),
    "int4 with zero points": ("int4", 8, torch.float16, True),
    "mxfp4": ("fp4", 32, torch.bfloat16, False),
    "nvfp4": ("fp4", 16, torch.float8_e4m3fn, False),
    "int8 by channel": ("int8", 96, torch.float32, False),
    "int8 with zero points": ("int8", 12, torch.float16, True),
    "fp8": ("fp8", 48, torch.float32, False),
}
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def random_weight(kind, outputs, inputs=96):
    element, group_size, scale_type, has_zeros = KINDS[kind]
    bits, groups = BITS[element], (outputs, inputs // group_size)
    codes = torch.randint(256, (outputs, inputs * bits // 8), dtype=torch.uint8)
    if element == "fp8":
        codes[codes & 127 == 127] = 3  # a subnormal number in place of NaN
    zeros = torch.randint(2**bits, groups, dtype=torch.uint8) if has_zeros else None
    scales = (torch.rand(groups) + 0.1).to(scale_type)
    weight = PackedWeight(element, codes, scales, torch.ones(outputs), zeros)
    return replace(weight, output_scales=1 / weight.dequantise(torch.float32).norm(dim=1))


def check_packed(make, kind, rows, dtype=torch.float32, place="cpu"):
    """Compares a plain projection and one with every fused step to the twin's, in float32."""
    torch.manual_seed(0)
    weight = random_weight(kind, 70).copy_to(place)
    x, bias, norm = (torch.randn(*shape).to(place, dtype) for shape in [(rows, 96), (70,), (96,)])

    def projection(dtype, is_fused):
        fused = (bias.to(dtype), Norm(norm.to(dtype), 0.1), True) if is_fused else ()
        return PackedProjection(weight, dtype, *fused)

    for is_fused in (False, True):
        residual = x[:, :35].contiguous() if is_fused else None
        expected = UnpackingLinear(projection(torch.float32, is_fused))(x.float(), residual)
        found = make(projection(dtype, is_fused))(x, residual)
        within = dict.fromkeys(("atol", "rtol"), _TOLERANCES[dtype])
        torch.testing.assert_close(found, expected.to(dtype), **within)


def check_packed_experts(device, counts):
    torch.manual_seed(0)
    weights = [random_weight("mxfp4", 40).copy_to(device.place) for _ in counts]
    experts = [PackedProjection(weight, device.dtype, gated=True) for weight in weights]
    x = torch.randn(sum(counts), 96).to(device.place, device.dtype)
    offsets = torch.tensor([0, *counts], device=device.place).cumsum(0)
    expected = EachGroup([*map(UnpackingLinear, experts)])(x, offsets)
    within = dict.fromkeys(("atol", "rtol"), _TOLERANCES[device.dtype])
    found = device.kernels.packed_grouped_linear(experts)(x, offsets)
    torch.testing.assert_close(found, expected, **within)
