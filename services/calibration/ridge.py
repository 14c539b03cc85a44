"""Fits fill maps by ridge regression on the exact model's activations."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.model import LayerView
from shoal.services.engine.parallel.group import ALONE, ProcessGroup
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.recipes.fill import (
    FillMap,
    MapKey,
    kv_projection_map,
    map_outputs,
    normalise,
    predicted_inputs,
)
from shoal.services.recipes.recipe import FIRST_ROWS

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3)  # relative to the inputs' mean variance


class Moments:
    """The sums XᵀX and XᵀY of a regression. Only the former is inverted, so only it is float64."""

    def __init__(self, inputs: int, targets: int, device: torch.device) -> None:
        # x gains a constant last column, so these two also hold the count and the plain sums.
        self.xx = torch.zeros(inputs + 1, inputs + 1, dtype=torch.float64, device=device)
        self.xy = torch.zeros(inputs + 1, targets, device=device)

    def add(self, x: Tensor, y: Tensor) -> None:
        x = torch.nn.functional.pad(x.float(), (0, 1), value=1.0)
        self.xx += x.T.double() @ x.double()
        self.xy.addmm_(x.T, y.float())

    def solve(self, penalty: float) -> Tensor:
        """Returns coefficients [inputs + 1, targets]. The last row is the unpenalised bias."""
        return self._inverse(penalty) @ self.xy.double()

    def best_penalty(self, held_out: "Moments", group: ProcessGroup = ALONE) -> float:
        """Returns the penalty with the least held-out squared error, over all the ranks' targets.

        The matmuls that are as wide as the targets are done once, and not for each penalty.
        """
        xy = self.xy.double()
        gram, crossed = xy @ xy.T, held_out.xy.double() @ xy.T

        def error(penalty: float) -> Tensor:
            """Returns the squared error, less a term that no penalty changes."""
            inverse = self._inverse(penalty)
            return (inverse * (held_out.xx @ inverse @ gram - 2 * crossed)).sum()

        return _PENALTIES[int(group.all_reduce(torch.stack([*map(error, _PENALTIES)])).argmin())]

    def _inverse(self, penalty: float) -> Tensor:
        count, sums = self.xx[-1, -1], self.xx[-1, :-1]
        variance = (self.xx.diagonal()[:-1] - sums**2 / count).mean()
        penalised = self.xx.clone()
        penalised.diagonal()[:-1] += penalty * variance
        inverse: Tensor = torch.linalg.inv(penalised)
        return inverse


def collect(
    decoder: Decoder, documents: Iterable[Sequence[int]], wanted: Collection[MapKey]
) -> dict[MapKey, Moments]:
    """Runs the exact model, pairing each split's seams with what is to be predicted above it."""
    spec, place = decoder.model.spec, decoder.model.device.place
    moments = {key: Moments(spec.hidden, map_outputs(key, spec), place) for key in wanted}
    for tokens in documents:
        views: list[LayerView] = []
        decoder.step([SequenceChunk(tokens, 0, range(decoder.model.cache.blocks))], views.append)
        for (kind, split), sums in moments.items():
            seams = normalise(views[split].hidden, spec.norm_eps)
            targets = [view.kv.flatten(1) for view in views[split:] if kind == "fused"]
            targets += [views[layer].hidden for layer in predicted_inputs((kind, split), spec)]
            sums.add(seams[FIRST_ROWS:], torch.cat(targets, dim=1)[FIRST_ROWS:])
    return moments


def fit(loader: ModelLoader, key: MapKey, training: Moments, held_out: Moments) -> FillMap:
    """Solves for one map, with the penalty that does best on the held-out sums."""
    best = training.solve(training.best_penalty(held_out, loader.device.group)).float()
    # The split's own coefficients are known, since its input is the seam.
    if key[0] == "fused" and not loader.spec.is_recurrent(key[1]):
        known = kv_projection_map(loader, key[1])
        best[:, : len(known.bias)] = torch.cat([known.weight.T, known.bias[None]])
    return FillMap(best[:-1].T.contiguous().cpu(), best[-1].clone().cpu())
