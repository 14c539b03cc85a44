"""Simulates matmuls of 4-bit floating-point weights and activations, in NVFP4's format.

Each 16 elements share an fp8 scale, and those scales share a float32 one. NVFP4 has one of the
latter for a whole tensor; here each row has its own, so it does not depend on the batch.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import Linear, Projection
from shoal.kernels.reference.fp8 import FP8_LIMIT, SimulatedFp8Matmul
from shoal.kernels.reference.matmul import Stepwise

_GROUP = 16
_LIMIT = 6.0


def round_to_fp4(x: Tensor) -> Tensor:
    """Quantises each row to NVFP4, and dequantises it to its own dtype."""
    groups = pad(x.float(), (0, -x.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    group_scales = groups.abs().amax(2, keepdim=True) / _LIMIT
    row_scales = group_scales.amax(1, keepdim=True).clamp_min_(1e-20) / FP8_LIMIT
    fp8_scales = (group_scales / row_scales).to(torch.float8_e4m3fn)
    scales = (fp8_scales.float() * row_scales).clamp_min_(1e-30)
    scaled = (groups / scales).clamp_(-_LIMIT, _LIMIT)
    # The values are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    steps = scaled.abs().clamp_min_(1).log2_().floor_().sub_(1).exp2_()
    rounded: Tensor = scaled.div_(steps).round_().mul_(steps).mul_(scales)
    return rounded.flatten(1)[:, : x.shape[1]].to(x.dtype)


def simulated_fp4_linear(projection: Projection) -> Linear:
    return Stepwise(projection, partial(SimulatedFp8Matmul, rounding=round_to_fp4))
