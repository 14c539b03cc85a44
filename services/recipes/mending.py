"""Repair during decode: filled rows that the answer turns out to attend to are run after all."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.reference.attention import gather
from shoal.kernels.upload import upload
from shoal.services.engine.model import LayerView, Model
from shoal.services.engine.rope import Rotation
from shoal.services.recipes.recipe import Recipe

ROWS = 16  # in one repair
_BEHIND = 2  # of them, before the row that was attended to; an answer copies what follows
_WATCHED_DEPTHS = (0.45, 0.6, 0.68, 0.76)
_LEAST_SCORE = 0.02
_SAVED_REPAIRS = 4  # the most that a request may have in hand, and what it starts with

Seams = Callable[[Sequence[int]], Tensor]
"""Those of some rows of the prompt."""


class Mender:
    """One request's. Each step it watches the request's last row, and may then mend."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        blocks: Sequence[int],
        filled: Sequence[range],
        seams: Seams,
    ) -> None:
        self._model = model
        self._recipe = recipe
        self._blocks = blocks
        self._seams = seams
        self._layers = {int(depth * model.spec.layers) for depth in _WATCHED_DEPTHS}
        self._filled = torch.zeros(filled[-1].stop, dtype=torch.bool)
        for span in filled:
            self._filled[span.start : span.stop] = True
        self._scores: list[Tensor] = []
        self._credit = _SAVED_REPAIRS * ROWS

    def watch(self, view: LayerView, row: int, position: int) -> None:
        """Scores are as the probe's. Only a few layers are read, to keep a step short."""
        if view.index not in self._layers or self._credit + self._recipe.decode_repair < ROWS:
            return
        model = self._model
        keys = gather(model.cache.layers[view.index, :, :, :1], self._blocks, position + 1)[:, 0]
        query = Rotation([position], model.frequencies)(view.queries[row : row + 1])
        grouped = query.view(keys.shape[1], -1, keys.shape[2]) * keys.shape[2] ** -0.5
        weights = torch.einsum("hgd,khd->hgk", grouped, keys.float()).softmax(-1)
        self._scores.append(weights.square_().sum((0, 1))[: len(self._filled)])

    @torch.inference_mode()
    def mend(self, has_time: bool = True) -> int:
        """Call it after each step that was watched. Returns the rows repaired."""
        self._credit = min(self._credit + self._recipe.decode_repair, _SAVED_REPAIRS * ROWS)
        seen, self._scores = self._scores, []
        if not seen or not has_time:
            return 0
        # Attending to the last true row before filled ones shows that they are next.
        is_wanted = self._filled | pad(self._filled[1:], (0, 1))
        scores = torch.stack(seen).sum(0).cpu() * is_wanted
        if scores.max() < _LEAST_SCORE:
            return 0
        start = max(int(scores.argmax()) - _BEHIND, 0)
        rows = (start + self._filled[start : start + ROWS].nonzero().flatten()).tolist()
        model = self._model
        upper = range(self._recipe.split or 0, model.spec.layers)
        model.run(
            self._seams(rows),
            model.plan([SequenceSlice(rows, self._blocks)]),
            upper,
            cache_only=True,
        )
        self._filled[upload(rows, self._filled.device)] = False
        self._credit -= ROWS
        model.device.synchronize()
        return len(rows)
