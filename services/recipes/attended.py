"""Reduces a step's key weights and logits to the few numbers that a `Checker` reads."""

from collections.abc import Sequence

from torch import Tensor

from shoal.kernels.upload import download
from shoal.services.engine.hardware.streams import Fence
from shoal.services.recipes.checking import FAINT_SHARE, Attended

_MOST_KEYS = 256  # of a row, the heaviest; a fixed number needs no host sync


class AttendedRows:
    """Queues the reduction, without a host sync."""

    def __init__(self, key_weights: Tensor, logits: Tensor) -> None:
        heaviest = key_weights.topk(min(_MOST_KEYS, key_weights.shape[1]))
        self._weights, self._keys = download(heaviest.values), download(heaviest.indices)
        self._top_probabilities = download(logits.float().softmax(1).amax(1))

    def read(self, thresholds: Sequence[float]) -> list[Attended]:
        """Returns what each row attends to, once a `Fence` made after this object has passed."""
        rows, tops = [], self._top_probabilities.tolist()
        for keys, weights, threshold, top in zip(
            self._keys.numpy(), self._weights.numpy(), thresholds, tops, strict=True
        ):
            heavy = weights > FAINT_SHARE * threshold
            rows.append(
                Attended([*zip(keys[heavy].tolist(), weights[heavy].tolist(), strict=True)], top)
            )
        return rows


def attended_by_row(
    key_weights: Tensor, logits: Tensor, thresholds: Sequence[float]
) -> list[Attended]:
    """Waits for what each row attends to, given its key weights, logits and check threshold."""
    rows = AttendedRows(key_weights, logits)
    Fence(logits.device).wait()
    return rows.read(thresholds)
