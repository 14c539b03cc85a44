"""The gated delta rule. For each token in turn, with a matrix S for each head:

    S *= exp(decay);  S += key ⊗ strength * (value - key @ S);  out = query @ S

Within a chunk, each token's correction depends linearly on the earlier ones, so they are solved for
together.
"""

import torch
from torch import Tensor

_CHUNK = 64
_EPS = 1e-6


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor, strengths: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """Implements `DeltaRule` in chunks, in plain torch."""
    group = values.shape[2] // keys.shape[2]
    queries, keys = (_l2_normalise(x).repeat_interleave(group, 2) for x in (queries, keys))
    parts = queries * keys.shape[3] ** -0.5, keys, values, decays[..., None], strengths[..., None]
    chunks = (part.float().transpose(1, 2).split(_CHUNK, 2) for part in parts)
    matrix, outputs = start, []
    for q, k, v, decay, strength in zip(*chunks, strict=True):
        log_decay = decay.cumsum(2)
        from_start, pairwise = log_decay.exp(), (log_decay - log_decay.mT).tril().exp().tril()
        updates = strength * (v - from_start * (k @ matrix))
        if k.shape[2] > 1:
            overlaps = strength * (k @ k.mT) * pairwise
            updates = torch.linalg.solve_triangular(
                overlaps, updates, upper=False, unitriangular=True
            )
        outputs.append(from_start * (q @ matrix) + (q @ k.mT * pairwise) @ updates)
        matrix = ((k * pairwise[:, :, -1:].mT).mT @ updates).addcmul_(matrix, from_start[:, :, -1:])
    return torch.cat(outputs, 2).transpose(1, 2).to(values.dtype), matrix


def _l2_normalise(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + _EPS).rsqrt()
