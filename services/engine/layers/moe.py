"""A mixture of experts. Rows are sorted by expert, so that each expert's weights are read once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from shoal.kernels.interface import GroupedLinear, Norm
from shoal.services.engine.layers.activations import Gate
from shoal.services.engine.layers.decoder_layer import DenseMlp
from shoal.services.engine.spec import ExpertSpec, SigmoidRouting


@dataclass(frozen=True)
class Router:
    """Chooses each token's experts. It is never quantised, since errors would change the choice."""

    spec: ExpertSpec
    weight: Tensor  # [experts, hidden]; float32 for sigmoid routing
    bias: Tensor | None  # sigmoid routing adds it only for the choice, and not to the weights

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the float32 routing weights and the experts, both [rows, chosen]."""
        spec, routing = self.spec, self.spec.sigmoid_routing
        if routing:
            assert self.bias is not None
            scores = linear(x.float(), self.weight).sigmoid()
            chosen = _best_in_groups(scores + self.bias, routing).topk(spec.chosen).indices
            weights = scores.gather(1, chosen)
        else:
            weights, chosen = linear(x, self.weight, self.bias).float().softmax(1).topk(spec.chosen)
        if spec.normalised:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * routing.scale if routing else weights, chosen


def _best_in_groups(scores: Tensor, routing: SigmoidRouting) -> Tensor:
    """Masks the scores outside the chosen groups. A group counts as its two best experts."""
    if routing.chosen_groups == routing.groups:
        return scores
    grouped = torch.unflatten(scores, 1, (routing.groups, -1))
    by_group = grouped.topk(2).values.sum(2)
    best = by_group.topk(routing.chosen_groups).indices
    mask = torch.full_like(by_group, -torch.inf).scatter_(1, best, 0)
    return (grouped + mask[..., None]).flatten(1)


@dataclass(frozen=True)
class SharedExpert:
    """An expert that every token goes through, perhaps scaled by a sigmoid gate."""

    mlp: DenseMlp
    gate: Tensor | None  # [1, hidden]

    def __call__(self, x: Tensor) -> Tensor:
        out = self.mlp(x, None)
        return out if self.gate is None else out * linear(x, self.gate).sigmoid()


@dataclass(frozen=True)
class Experts:
    """The routed experts, whose biases are added apart from the grouped matmuls."""

    up: GroupedLinear
    gate: Gate
    down: GroupedLinear
    biases: tuple[Tensor, Tensor] | None  # of the two projections, each [experts, outputs]

    def __call__(self, x: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
        """Runs rows that are sorted by expert, given each row's expert and each one's first row."""
        if self.biases is None:
            return self.down(self.gate(self.up(x, offsets)), offsets)
        up_bias, down_bias = (bias.index_select(0, experts) for bias in self.biases)
        return self.down(self.gate(self.up(x, offsets) + up_bias), offsets) + down_bias


@dataclass(frozen=True)
class MoeMlp:
    """Routes each token to its top-k experts, and adds up their weighted outputs."""

    norm: Norm
    router: Router
    experts: Experts
    shared: SharedExpert | None

    def __call__(
        self, hidden: Tensor, residual: Tensor | None, adapters: Tensor | None = None
    ) -> Tensor:
        """Makes no host sync, so a CUDA graph can capture it if the grouped matmuls make none.

        No adapter changes the experts.
        """
        spec = self.router.spec
        x = rms_norm(hidden, hidden.shape[1:], self.norm.weight, self.norm.eps)
        weights, chosen = self.router(x)
        experts, order = chosen.flatten().sort(stable=True)
        offsets = torch.searchsorted(experts, torch.arange(spec.count + 1, device=x.device))
        sorted_rows = x.index_select(0, order // spec.chosen)
        grouped = self.experts(sorted_rows, experts, offsets)
        outputs = torch.empty_like(grouped).index_copy_(0, order, grouped)
        outputs = outputs.view(len(x), spec.chosen, x.shape[1])
        base = torch.zeros_like(hidden) if residual is None else residual
        if self.shared is not None:
            base = base + self.shared(x)
        return torch.baddbmm(base[:, None], weights[:, None].to(x.dtype), outputs)[:, 0]
