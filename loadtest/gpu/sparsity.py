"""A simple choice of keys for sparse attention, so that a benchmark pays for making one.

Its quality has not been measured, and no recipe uses it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.interface import STRETCH, Rows
from shoal.kernels.triton.attention import TritonAttention
from shoal.kernels.upload import upload

_VOTERS = 8  # of a stretch's queries


class SparseAttention(TritonAttention):
    """Sparse for a chunk that starts a stretch and fills it. Probe, repair and tail stay dense."""

    def __init__(
        self,
        batch: Sequence[Rows],
        block_size: int,
        frequencies: Tensor,
        *,
        capability: int,
        density: float,
    ) -> None:
        super().__init__(batch, block_size, frequencies, capability=capability)
        self._density = density
        self._span = range(batch[0].positions[0], batch[0].positions[-1] + 1)
        whole = len(batch) == 1 and len(batch[0].positions) == len(self._span)
        self._is_sparse = whole and len(self._span) >= STRETCH and self._span.start % STRETCH == 0
        used = batch[0].blocks[: self._span.stop // STRETCH * STRETCH // block_size]
        self._whole_blocks = upload(used, frequencies.device)

    def attend(self, queries: Tensor, pages: Tensor, *_: object) -> Tensor:  # type: ignore[override]
        kept = self.choose(queries, pages) if self._is_sparse else None
        return super().attend(queries, pages, None, kept)

    def choose(self, queries: Tensor, pages: Tensor) -> Tensor:
        """The stretches whose mean keys score highest, and the first; `density` in all."""
        _, _, _, kv_heads, head_dim = pages.shape
        keys = pages[:, :, 0].index_select(0, self._whole_blocks)
        means = keys.view(-1, STRETCH, kv_heads, head_dim).mean(1)
        first, end = self._span.start // STRETCH, -(-self._span.stop // STRETCH)
        at = torch.arange(0, (end - first) * STRETCH, STRETCH // _VOTERS, device=pages.device)
        voters = self.rotate(queries).index_select(0, at.clamp_max_(len(queries) - 1))
        scores = torch.einsum("rhgd,khd->hgrk", voters.unflatten(1, (kv_heads, -1)), means)
        scores = scores.flatten(0, 1).unflatten(1, (-1, _VOTERS)).float() * head_dim**-0.5
        scores = torch.nn.functional.pad(scores.logsumexp(2), (0, end - len(means)))

        own = torch.arange(first, end, device=pages.device)[:, None]
        stretches = torch.arange(end, device=pages.device)
        scores.masked_fill_(stretches == 0, torch.inf).masked_fill_(stretches >= own, -torch.inf)
        others = (self._density * (own + 1)).round().sub_(1).clamp_min_(1)  # beside its own
        order = scores.argsort(descending=True)
        best = (stretches < others).expand_as(order)
        return torch.zeros_like(order, dtype=torch.bool).scatter_(2, order, best)
