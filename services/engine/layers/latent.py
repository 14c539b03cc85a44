"""A layer with multi-head latent attention, whose keys and values are never expanded.

The keys' expansion is applied to the queries instead, and the values' to attention's output.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import Linear
from shoal.services.engine.layers.decoder_layer import DecoderLayer, norm_heads

LATENT_NORM_EPS = 1e-6  # whatever the configuration's is


@dataclass(frozen=True, kw_only=True)
class LatentLayer(DecoderLayer):
    """Its `qkv` gives the queries or their low-rank form, and then the vector to be cached."""

    query_up: Linear | None  # expands the low-rank queries, with their norm fused in
    latent_norm: Tensor  # float32 [kv_rank]
    key_up: Tensor  # [heads, plain_dim, kv_rank]
    value_up: Tensor  # [heads, kv_rank, value_dim]

    def project(self, hidden: Tensor, adapters: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns queries [rows, heads, 2 * head_dim], and kv in its usual shape."""
        spec, (heads, plain_dim, rank) = self.spec, self.key_up.shape
        queries, cached = self.qkv(hidden).tensor_split([-spec.kv_width], dim=1)
        if self.query_up is not None:
            queries = self.query_up(queries)
        plain, positional = torch.unflatten(queries, 1, (heads, -1)).tensor_split(
            [plain_dim], dim=2
        )
        absorbed = (plain.transpose(0, 1) @ self.key_up).transpose(0, 1)
        latent = norm_heads(cached[:, :rank], self.latent_norm, LATENT_NORM_EPS)
        kv = torch.cat([latent, cached[:, rank:]], dim=1).view(len(hidden), 2, 1, spec.head_dim)
        return torch.cat([absorbed, positional], dim=2), kv

    def mix(self, hidden: Tensor, attended: Tensor, adapters: Tensor | None = None) -> Tensor:
        return super().mix(hidden, (attended.transpose(0, 1) @ self.value_up).transpose(0, 1))
