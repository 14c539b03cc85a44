"""A mixture of experts. Rows are sorted by expert, so that each expert's weights are read once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from shoal.kernels.interface import GroupedLinear, Linear, Norm
from shoal.services.engine.spec import ExpertSpec


@dataclass(frozen=True)
class SharedExpert:
    """An expert that every token goes through, scaled by a sigmoid gate."""

    gate: Tensor  # [1, hidden]
    gated_up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gated_up(x)) * linear(x, self.gate).sigmoid()


@dataclass(frozen=True)
class MoeMlp:
    """Routes each token to its top-k experts, and adds up their weighted outputs."""

    spec: ExpertSpec
    norm: Norm
    router: Tensor  # [experts, hidden]; never quantised, since its errors would change the experts
    gated_up: GroupedLinear
    down: GroupedLinear
    shared: SharedExpert | None

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        """Makes no host sync, so a CUDA graph can capture it if the grouped matmuls make none."""
        spec = self.spec
        x = rms_norm(hidden, hidden.shape[1:], self.norm.weight, self.norm.eps)
        weights, chosen = linear(x, self.router).float().softmax(1).topk(spec.chosen)
        if spec.normalised:
            weights = weights / weights.sum(1, keepdim=True)
        experts, order = chosen.flatten().sort(stable=True)
        offsets = torch.searchsorted(experts, torch.arange(spec.count + 1, device=x.device))
        sorted_rows = x.index_select(0, order // spec.chosen)
        grouped = self.down(self.gated_up(sorted_rows, offsets), offsets)
        outputs = torch.empty_like(grouped).index_copy_(0, order, grouped)
        outputs = outputs.view(len(x), spec.chosen, x.shape[1])
        base = torch.zeros_like(hidden) if residual is None else residual
        if self.shared is not None:
            base = base + self.shared(x)
        return torch.baddbmm(base[:, None], weights[:, None].to(x.dtype), outputs)[:, 0]
