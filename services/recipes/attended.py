"""Turns a step's key weights and logits into the few numbers that the rule of checks reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.upload import upload
from shoal.services.recipes.checking import FAINT_SHARE, Attended


def attended_by_row(
    key_weights: Tensor, logits: Tensor, thresholds: Sequence[float]
) -> list[Attended]:
    """Takes the same rows' key weights and logits, and the threshold of each one's recipe."""
    least = upload([FAINT_SHARE * one for one in thresholds], key_weights.device, torch.float32)
    places = (key_weights > least[:, None]).nonzero()
    weights, order = key_weights[places[:, 0], places[:, 1]].sort(descending=True, stable=True)
    found: list[list[tuple[int, float]]] = [[] for _ in thresholds]
    for (row, key), weight in zip(places[order].tolist(), weights.tolist(), strict=True):
        found[row].append((key, weight))
    return list(map(Attended, found, logits.float().softmax(1).amax(1).tolist()))
