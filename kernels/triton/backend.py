"""Assembles the CUDA kernels. They have been interpreted and compiled, but never run on a GPU."""

from functools import partial

import torch

from shoal.kernels.interface import Kernels
from shoal.kernels.reference.fp8 import FP8
from shoal.kernels.triton.attention import TritonAttention, TritonRecordedAttention
from shoal.kernels.triton.delta import delta_rule
from shoal.kernels.triton.grouped import TritonGroupedLinear
from shoal.kernels.triton.matmul import CublasLinear, EightBitLinear, fp8_linear
from shoal.kernels.triton.noise import exponential_noise
from shoal.kernels.triton.packed_matmul import PackedGroupedLinear, PackedLinear
from shoal.kernels.triton.pages import gather_pages, scatter_pages
from shoal.kernels.triton.tuning import Remember, Tuner

_MIN_FP8_CAPABILITY = 89


def capability_of(place: torch.device) -> int:
    """Returns the compute capability, as in sm_90. Triton's interpreter counts as 90."""
    major, minor = torch.cuda.get_device_capability(place) if place.type == "cuda" else (9, 0)
    return 10 * major + minor


def cuda_kernels(capability: int, remember: Remember | None = None) -> Kernels:
    """Returns the kernels for a GPU of this compute capability. With `remember` they are tuned."""
    tuner, has_fp8 = Tuner(capability, remember), capability >= _MIN_FP8_CAPABILITY
    return Kernels(
        partial(TritonAttention, choose=tuner.attention),
        CublasLinear,
        partial(EightBitLinear, dtype=torch.int8, tuner=tuner),
        fp8_linear=partial(fp8_linear, tuner=tuner) if has_fp8 else None,
        delta_rule=delta_rule,
        grouped_linear=TritonGroupedLinear,
        packed_linear=PackedLinear,
        packed_grouped_linear=PackedGroupedLinear,
        grouped_int8_linear=partial(TritonGroupedLinear, dtype=torch.int8),
        grouped_fp8_linear=partial(TritonGroupedLinear, dtype=FP8) if has_fp8 else None,
        plan_recorded=partial(TritonRecordedAttention, choose=tuner.attention),
        exponential_noise=exponential_noise,
        gather_pages=gather_pages,
        scatter_pages=scatter_pages,
    )
