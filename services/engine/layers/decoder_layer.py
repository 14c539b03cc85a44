"""A transformer layer's forward pass, in two halves: before attention and after it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shoal.kernels.interface import Linear
from shoal.services.engine.layers.activations import Gate
from shoal.services.engine.layers.lora import LowRank, with_update
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.spec import ModelSpec


class Mlp(Protocol):
    """The second half of a layer."""

    def __call__(
        self, hidden: Tensor, residual: Tensor | None, adapters: Tensor | None = None
    ) -> Tensor:
        """Adds its output to `residual`. `adapters` gives each row's LoRA adapter."""


@dataclass(frozen=True)
class DecoderLayer:
    """One attention layer's weights. The caller runs attention between its two halves."""

    spec: ModelSpec
    group: ProcessGroup
    qkv: Linear  # with the input norm fused in
    head_norms: Tensor | None  # QK-norm weights, queries first: [heads + kv_heads, head_dim]
    gate: Linear | None  # on attention's output, from the normalised input
    output: Linear
    mlp: Mlp
    post_norms: Tensor | None = None  # for attention's output and the MLP's: [2, hidden]
    sinks: Tensor | None = None  # each head's sink logit, in float32
    qkv_update: LowRank | None = None
    output_update: LowRank | None = None

    def project(self, hidden: Tensor, adapters: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns queries [rows, heads, head_dim] and kv [rows, 2, kv_heads, head_dim].

        RoPE has not been applied to either.
        """
        spec = self.spec
        projected = self.qkv(hidden, with_update(self.qkv_update, hidden, adapters))
        heads = torch.unflatten(projected, 1, (-1, spec.head_dim))
        if self.head_norms is not None:
            normed = norm_heads(heads[:, : -spec.kv_heads], self.head_norms, spec.norm_eps)
            heads = torch.cat([normed, heads[:, -spec.kv_heads :]], dim=1)
        return heads[:, : spec.heads], heads[:, spec.heads :].unflatten(1, (2, spec.kv_heads))

    def mix(self, hidden: Tensor, attended: Tensor, adapters: Tensor | None = None) -> Tensor:
        """Applies the output projection and the MLP, and returns the next layer's input."""
        attended = attended.flatten(1)
        if self.gate is not None:
            attended = attended * self.gate(hidden).sigmoid()
        group, eps = self.group, self.spec.norm_eps
        residual = group.once(hidden) if self.post_norms is None else None
        residual = with_update(self.output_update, attended, adapters, residual)
        output = group.all_reduce(self.output(attended, residual))
        if (norms := self.post_norms) is None:
            return group.all_reduce(self.mlp(output, group.once(output), adapters))
        hidden = hidden + norm_heads(output, norms[0], eps)
        return hidden + norm_heads(
            group.all_reduce(self.mlp(hidden, None, adapters)), norms[1], eps
        )


@dataclass(frozen=True)
class DenseMlp:
    """A gated MLP."""

    up: Linear  # the gate and up projections, with the norm before them fused in
    gate: Gate
    down: Linear
    up_update: LowRank | None = None
    down_update: LowRank | None = None

    def __call__(
        self, hidden: Tensor, residual: Tensor | None, adapters: Tensor | None = None
    ) -> Tensor:
        inner = self.gate(self.up(hidden, with_update(self.up_update, hidden, adapters)))
        return self.down(inner, with_update(self.down_update, inner, adapters, residual))


def norm_heads(heads: Tensor, weights: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm to each head, along the last axis. The weights are float32."""
    return (rms_norm(heads.float(), heads.shape[-1:], None, eps) * weights).to(heads.dtype)
