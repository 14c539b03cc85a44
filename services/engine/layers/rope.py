"""Rotary position embedding (RoPE). The attention kernels apply it, by each row's position."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import PlainAttention
from shoal.kernels.upload import upload
from shoal.services.engine.spec import LinearScaling, ModelSpec, YarnScaling


def frequencies(spec: ModelSpec, layer: int = 0) -> Tensor:
    """Returns radians per position for each pair of channels. A pair lies half a head apart."""
    return pad(_rotary_frequencies(spec, layer), (0, 0 if spec.latent else spec.unrotated_dim // 2))


def channel_order(spec: ModelSpec) -> Tensor:
    """Returns the permutation that puts each pair half a head apart under partial RoPE."""
    rotated, others = torch.arange(spec.head_dim).tensor_split([spec.head_dim - spec.unrotated_dim])
    halves = [rotated.view(2, -1), others.view(2, spec.unrotated_dim // 2)]
    return torch.cat(halves, dim=1).flatten()


def query_scales(spec: ModelSpec, layer: int) -> Tensor:
    """Returns the factor for each query channel: the model's own, times YaRN's attention scale.

    The loader folds it into the last weights that queries pass through, so no kernel has to know.
    """
    is_rotated = channel_order(spec) < spec.head_dim - spec.unrotated_dim
    return spec.query_scale * torch.where(is_rotated, yarn_scale(spec, layer), 1.0)


def yarn_scale(spec: ModelSpec, layer: int) -> float:
    """Returns YaRN's factor for the part of a score that comes from channels with RoPE."""
    scaling = spec.attention(layer).rope_scaling
    return scaling.score_scale if isinstance(scaling, YarnScaling) else 1.0


def _rotary_frequencies(spec: ModelSpec, layer: int) -> Tensor:
    rotary_dim, attention = spec.head_dim - spec.unrotated_dim, spec.attention(layer)
    if attention.rope_theta is None:
        return torch.zeros(rotary_dim // 2)
    unscaled = 1.0 / attention.rope_theta ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
    if (scaling := attention.rope_scaling) is None:
        return unscaled
    if isinstance(scaling, LinearScaling):
        return unscaled / scaling.factor
    if isinstance(scaling, YarnScaling):
        pairs = torch.arange(len(unscaled)) - scaling.ramp_start
        ramp = (scaling.ramp_end - scaling.ramp_start) or 1e-3
        return torch.lerp(unscaled, unscaled / scaling.factor, (pairs / ramp).clamp(0, 1))
    periods = scaling.original_max_position_embeddings * unscaled / (2 * math.pi)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    smooth = ((periods - scaling.low_freq_factor) / band).clamp(0, 1)
    return torch.lerp(unscaled / scaling.factor, unscaled, smooth)


class Rotation:
    """Rotates each row of [rows, heads, head_dim] as RoPE would at the given positions."""

    def __init__(self, positions: Sequence[int], frequencies: Tensor) -> None:
        angles = upload(positions, frequencies.device)[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        self._cos, self._signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the rotated rows in float32."""
        return (x * self._cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self._signed_sin)


class RotatedAttention:
    """Wraps attention for rows whose positions differ from their slots, by `rotation`."""

    def __init__(self, batch: PlainAttention, rotation: Rotation) -> None:
        self._batch = batch
        self._rotation = rotation

    def write(self, kv: Tensor, pages: Tensor) -> None:
        keys = self._rotation(kv[:, 0]).to(kv.dtype)
        self._batch.write(torch.stack([keys, kv[:, 1]], dim=1), pages)

    def attend(
        self, queries: Tensor, pages: Tensor, window: int | None, *, sinks: Tensor | None = None
    ) -> Tensor:
        return self._batch.attend(
            self._rotation(queries).to(queries.dtype), pages, window, sinks=sinks
        )
