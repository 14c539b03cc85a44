"""Products of 4-bit floating-point weights and activations, in NVFP4's format, simulated.

Each 16 numbers share a scale in fp8, and those scales share one in float32. NVFP4 has that last
for a whole tensor; here each row has its own, so that batch company changes nothing.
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
    groups = pad(x.float(), (0, -x.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    wanted = groups.abs().amax(2, keepdim=True) / _LIMIT
    of_row = wanted.amax(1, keepdim=True).clamp_min_(1e-20) / FP8_LIMIT
    scales = ((wanted / of_row).to(torch.float8_e4m3fn).float() * of_row).clamp_min_(1e-30)
    scaled = (groups / scales).clamp_(-_LIMIT, _LIMIT)
    # The values are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    steps = scaled.abs().clamp_min_(1).log2_().floor_().sub_(1).exp2_()
    rounded: Tensor = scaled.div_(steps).round_().mul_(steps).mul_(scales)
    return rounded.flatten(1)[:, : x.shape[1]].to(x.dtype)


def simulated_fp4_linear(projection: Projection) -> Linear:
    return Stepwise(projection, partial(SimulatedFp8Matmul, rounding=round_to_fp4))
