"""The kernels for CUDA. None has run on a GPU: they are interpreted and compiled, no more."""

from functools import partial

import torch

from shoal.kernels.interface import Kernels
from shoal.kernels.triton.attention import SingleRows
from shoal.kernels.triton.delta import delta_rule
from shoal.kernels.triton.flash_attention import plan_attention
from shoal.kernels.triton.grouped import TritonGrouped
from shoal.kernels.triton.matmul import EightBitLinear, FullLinear, fp8_linear
from shoal.kernels.triton.noise import exponential_noise
from shoal.kernels.triton.pages import gather_pages, scatter_pages
from shoal.kernels.triton.tiling import tiling_for

_FIRST_WITH_FP8 = 89


def capability_of(place: torch.device) -> int:
    """As in sm_90, which is also what the interpreter is taken for."""
    major, minor = torch.cuda.get_device_capability(place) if place.type == "cuda" else (9, 0)
    return 10 * major + minor


def cuda_kernels(capability: int) -> Kernels:
    tile = tiling_for(capability).product
    has_fp8 = capability >= _FIRST_WITH_FP8
    return Kernels(
        plan_attention(capability),
        FullLinear,
        partial(EightBitLinear, dtype=torch.int8, tile=tile),
        fp8_linear=partial(fp8_linear, capability=capability, tile=tile) if has_fp8 else None,
        delta_rule=delta_rule,
        grouped_linear=TritonGrouped,
        plan_singles=partial(SingleRows, capability=capability),
        exponential_noise=exponential_noise,
        gather_pages=gather_pages,
        scatter_pages=scatter_pages,
    )
