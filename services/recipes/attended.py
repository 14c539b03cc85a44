"""Reduces a step's key weights and logits to the few numbers that a `Checker` reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.upload import upload
from shoal.services.recipes.checking import FAINT_SHARE, Attended


def attended_by_row(
    key_weights: Tensor, logits: Tensor, thresholds: Sequence[float]
) -> list[Attended]:
    """Returns what each row attends to, given its key weights, logits and check threshold."""
    cutoffs = upload(
        [FAINT_SHARE * threshold for threshold in thresholds], key_weights.device, torch.float32
    )
    indexes = (key_weights > cutoffs[:, None]).nonzero()
    weights, order = key_weights[indexes[:, 0], indexes[:, 1]].sort(descending=True, stable=True)
    by_row: list[list[tuple[int, float]]] = [[] for _ in thresholds]
    for (row, key), weight in zip(indexes[order].tolist(), weights.tolist(), strict=True):
        by_row[row].append((key, weight))
    return list(map(Attended, by_row, logits.float().softmax(1).amax(1).tolist()))
