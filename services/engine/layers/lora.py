"""The low-rank updates of LoRA adapters. Rows of one batch may each have another adapter."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import linear, rms_norm

from shoal.kernels.interface import Norm

NO_ADAPTER = 0  # adapters are numbered from 1


@dataclass(frozen=True)
class LowRank:
    """Every adapter's update of one projection, side by side, so two matmuls serve them all."""

    a: Tensor  # [total rank, inputs]
    b: Tensor  # [outputs, total rank], with each adapter's scale
    owners: Tensor  # [total rank]: the adapter of each
    norm: Norm | None  # the projection's own


def with_update(
    update: LowRank | None, x: Tensor, adapters: Tensor | None, residual: Tensor | None = None
) -> Tensor | None:
    """Returns what to add to a projection of `x`: `residual`, and each row's adapter's update."""
    if update is None or adapters is None:
        return residual
    if update.norm is not None:
        x = rms_norm(x, x.shape[1:], update.norm.weight, update.norm.eps)
    # Masking, unlike a product, also hides another adapter's overflow.
    reduced = linear(x, update.a).masked_fill_(adapters[:, None] != update.owners, 0)
    return linear(reduced, update.b) if residual is None else residual.addmm(reduced, update.b.T)
