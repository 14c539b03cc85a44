"""A transformer layer's forward pass, in two halves: before attention and after it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shoal.kernels.interface import Linear
from shoal.services.engine.layers.activations import Gate
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.spec import ModelSpec

Mlp = Callable[[Tensor, Tensor | None], Tensor]
"""An MLP takes its input, and a residual to add its output to."""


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

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns queries [rows, heads, head_dim] and kv [rows, 2, kv_heads, head_dim].

        RoPE has not been applied to either.
        """
        spec = self.spec
        heads = self.qkv(hidden).unflatten(1, (-1, spec.head_dim))
        if self.head_norms is not None:
            normed = norm_heads(heads[:, : -spec.kv_heads], self.head_norms, spec.norm_eps)
            heads = torch.cat([normed, heads[:, -spec.kv_heads :]], dim=1)
        return heads[:, : spec.heads], heads[:, spec.heads :].unflatten(1, (2, spec.kv_heads))

    def mix(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """Applies the output projection and the MLP, and returns the next layer's input."""
        attended = attended.flatten(1)
        if self.gate is not None:
            attended = attended * self.gate(hidden).sigmoid()
        group, eps = self.group, self.spec.norm_eps
        if (norms := self.post_norms) is not None:
            hidden = hidden + norm_heads(group.all_reduce(self.output(attended)), norms[0], eps)
            return hidden + norm_heads(group.all_reduce(self.mlp(hidden, None)), norms[1], eps)
        hidden = group.all_reduce(self.output(attended, group.once(hidden)))
        return group.all_reduce(self.mlp(hidden, group.once(hidden)))


@dataclass(frozen=True)
class DenseMlp:
    """A gated MLP."""

    up: Linear  # the gate and up projections, with the norm before them fused in
    gate: Gate
    down: Linear

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self.down(self.gate(self.up(hidden)), residual)


def norm_heads(heads: Tensor, weights: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm to each head, along the last axis. The weights are float32."""
    return (rms_norm(heads.float(), heads.shape[-1:], None, eps) * weights).to(heads.dtype)
