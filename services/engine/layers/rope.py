"""Rotary position embedding. The attention kernels apply it, by where a row lies."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import PlainAttention
from shoal.kernels.upload import upload
from shoal.services.engine.spec import ModelSpec, YarnScaling


def frequencies(spec: ModelSpec) -> Tensor:
    """Radians per position, for each pair of channels. A pair lies half a head apart."""
    return pad(_turning(spec), (0, spec.unturned // 2))


def channel_order(spec: ModelSpec) -> Tensor:
    """Where RoPE turns only a head's first channels, this order puts each pair as we need it."""
    turned, others = torch.arange(spec.head_dim).tensor_split([spec.head_dim - spec.unturned])
    return torch.cat([turned.view(2, -1), others.view(2, spec.unturned // 2)], dim=1).flatten()


def query_scales(spec: ModelSpec) -> Tensor:
    """By channel. They go into the last weights that queries meet, so no kernel has to know."""
    scaling = spec.rope_scaling
    scale = scaling.score_scale if isinstance(scaling, YarnScaling) else 1.0
    return torch.where(channel_order(spec) < spec.head_dim - spec.unturned, scale, 1.0)


def _turning(spec: ModelSpec) -> Tensor:
    turned, scaling = spec.head_dim - spec.unturned, spec.rope_scaling
    plain = 1.0 / spec.rope_theta ** (torch.arange(0, turned, 2).float() / turned)
    if scaling is None:
        return plain
    if isinstance(scaling, YarnScaling):
        pairs = torch.arange(len(plain)) - scaling.last_kept_pair
        blended = (scaling.first_slowed_pair - scaling.last_kept_pair) or 1e-3
        return torch.lerp(plain, plain / scaling.factor, (pairs / blended).clamp(0, 1))
    turns = scaling.original_max_position_embeddings * plain / (2 * math.pi)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return torch.lerp(plain / scaling.factor, plain, kept)


class Rotation:
    """Turns each row of [rows, heads, head_dim] by so many positions."""

    def __init__(self, positions: Sequence[int], frequencies: Tensor) -> None:
        angles = upload(positions, frequencies.device)[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        self._cos, self._signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def __call__(self, x: Tensor) -> Tensor:
        """In float32."""
        return (x * self._cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self._signed_sin)


class RotatedAttention:
    """Attention for rows whose positions differ from where they lie, by `rotation`."""

    def __init__(self, batch: PlainAttention, rotation: Rotation) -> None:
        self._batch = batch
        self._rotation = rotation

    def write(self, kv: Tensor, pages: Tensor) -> None:
        keys = self._rotation(kv[:, 0]).to(kv.dtype)
        self._batch.write(torch.stack([keys, kv[:, 1]], dim=1), pages)

    def attend(self, queries: Tensor, pages: Tensor, window: int | None) -> Tensor:
        return self._batch.attend(self._rotation(queries).to(queries.dtype), pages, window)
