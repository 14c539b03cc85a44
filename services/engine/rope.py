"""The frequencies of rotary position embedding. The attention kernels apply them."""

import math

import torch
from torch import Tensor

from shoal.services.engine.spec import ModelSpec


def frequencies(spec: ModelSpec) -> Tensor:
    """Radians per position, for each pair of channels."""
    plain = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    scaling = spec.rope_scaling
    if scaling is None:
        return plain
    turns = scaling.original_max_position_embeddings * plain / (2 * math.pi)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return torch.lerp(plain / scaling.factor, plain, kept)
