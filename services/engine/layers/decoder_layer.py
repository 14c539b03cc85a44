"""A layer's arithmetic, before attention and after it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shoal.kernels.interface import Linear
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.spec import ModelSpec

Mlp = Callable[[Tensor, Tensor | None], Tensor]
"""Takes its input, and a residual to add its output to."""


@dataclass(frozen=True)
class DecoderLayer:
    spec: ModelSpec
    group: ProcessGroup
    qkv: Linear  # of the normalised input
    head_norms: Tensor | None  # of the queries, then the keys: [heads + kv_heads, head_dim]
    gate: Linear | None  # on attention's output, from the normalised input
    output: Linear
    mlp: Mlp

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Queries [rows, heads, head_dim] and kv [rows, 2, kv_heads, head_dim], before RoPE."""
        spec = self.spec
        heads = self.qkv(hidden).unflatten(1, (-1, spec.head_dim))
        if self.head_norms is not None:
            normed = norm_heads(heads[:, : -spec.kv_heads], self.head_norms, spec.norm_eps)
            heads = torch.cat([normed, heads[:, -spec.kv_heads :]], dim=1)
        return heads[:, : spec.heads], heads[:, spec.heads :].unflatten(1, (2, spec.kv_heads))

    def mix(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The next layer's input."""
        attended = attended.flatten(1)
        if self.gate is not None:
            attended = attended * self.gate(hidden).sigmoid()
        group = self.group
        hidden = group.all_reduce(self.output(attended, group.once(hidden)))
        return group.all_reduce(self.mlp(hidden, group.once(hidden)))


@dataclass(frozen=True)
class DenseMlp:
    gated_up: Linear  # of the normalised input
    down: Linear

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self.down(self.gated_up(hidden), residual)


def norm_heads(heads: Tensor, weights: Tensor, eps: float) -> Tensor:
    """Normalises along the last axis. The weights are float32."""
    return (rms_norm(heads.float(), heads.shape[-1:], None, eps) * weights).to(heads.dtype)
