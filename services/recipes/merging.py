"""Runs a hybrid model's recurrent layers above the split.

They cannot skip a row, since each row changes the state that the next one reads. So every row goes
through such a layer's projection and scan, from a predicted input. The rows that run at full depth
bring their true input, and only they go on through the output projection and the MLP.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.upload import upload
from shoal.services.engine.layers.recurrent import RecurrentLayer
from shoal.services.engine.state import RecurrentState

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class MergedScan:
    """Implements `Scan` for one prompt's chosen rows, with predicted inputs for all the others."""

    predict: Callable[[int, Tensor], Tensor]  # predicts a layer's input from seams
    seams: Tensor  # of every row that is scanned, in order
    places: Sequence[int]  # the chosen rows' indexes in `seams`
    state: RecurrentState

    def __call__(self, index: int, layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        outputs = []
        for start in range(0, len(self.seams), _ROWS_AT_ONCE):
            span = range(start, min(start + _ROWS_AT_ONCE, len(self.seams)))
            chosen = slice(bisect_left(self.places, start), bisect_left(self.places, span.stop))
            places = upload([at - start for at in self.places[chosen]], hidden.device, torch.int64)
            predicted = self.predict(index, self.seams[start : span.stop])
            projected = layer.project(predicted.index_copy(0, places, hidden[chosen]))
            outputs.append(self.state.scan(index, layer, projected, span).index_select(0, places))
        return torch.cat(outputs)
