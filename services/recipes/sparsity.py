"""Chooses the stretches of keys that each head attends to, for each stretch of queries.

A choice reads nothing after its own stretch, so it is the same whatever follows in the prompt and
however that is cut into chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import STRETCH
from shoal.kernels.upload import upload
from shoal.services.engine.layers.rope import Rotation
from shoal.services.engine.model import Model
from shoal.services.recipes.recipe import BLOCKS, LINES, WINDOW, Recipe

_FIRST, _NEAREST = 1, 3  # stretches that are always kept, beside the queries' own
_VOTERS = 8  # of a stretch's queries, the last so many look for lines
QUERY_STEPS = {"flashprefill": 4, "minference": 1}  # one query in so many has a say


@dataclass(frozen=True)
class Sight:
    """One layer's queries for some whole stretches of a sequence, and the keys up to them."""

    queries: Tensor  # after RoPE and scaling: [stretches, rows, kv_heads, group, head_dim]
    means: Tensor  # of each stretch's keys: [key stretches, kv_heads, head_dim]
    pages: Tensor
    table: Tensor
    window: int | None = None

    @cached_property
    def behind(self) -> Tensor:
        """How far each stretch of keys is behind each of queries."""
        stretches = torch.arange(len(self.means), device=self.means.device)
        return stretches[-len(self.queries) :, None] - stretches

    @cached_property
    def unseen(self) -> Tensor:
        """Stretches of keys that lie ahead, or that the window has passed."""
        if self.window is None:
            return self.behind < 0
        return (self.behind < 0) | ((self.behind - 1) * STRETCH + 1 >= self.window)

    @cached_property
    def always(self) -> Tensor:
        first = torch.arange(len(self.means), device=self.means.device) < _FIRST
        return first | (self.behind <= _NEAREST)

    def keys(self) -> Tensor:
        return _keys(self.pages, self.table, range(len(self.means) * STRETCH))


class SparseBlockSelector:
    """The sparse part of one prompt's chunk."""

    def __init__(
        self,
        model: Model,
        span: range,
        blocks: Sequence[int],
        means: dict[int, Tensor],
        query_step: int = 1,
    ) -> None:
        """`means` belongs to the prompt, and keeps each layer's from chunk to chunk."""
        self.span = span
        self._means = means
        self._step = query_step
        self._window = model.spec.window
        self._rotation = Rotation(span[::query_step], model.frequencies)
        self._table = upload(blocks[: -(-span.stop // model.cache.block_size)], model.device.place)

    def sight(self, layer: int, queries: Tensor, pages: Tensor) -> Sight:
        """The chunk's own keys must be in the pages."""
        known = [self._means[layer]] if layer in self._means else []
        new = range(STRETCH * sum(map(len, known)), self.span.stop)
        means = torch.unflatten(_keys(pages, self._table, new), 0, (-1, STRETCH)).mean(1)
        self._means[layer] = torch.cat([*known, means])
        kv_heads, head_dim = pages.shape[3:]
        turned = self._rotation(queries[:: self._step]).mul_(head_dim**-0.5)
        rows = len(self.span) // STRETCH, STRETCH // self._step
        grouped = turned.view(*rows, kv_heads, -1, head_dim)
        return Sight(grouped, self._means[layer], pages, self._table, self._window)


def kept_stretches(recipe: Recipe, layer: int, sight: Sight, rank: int = 0) -> Tensor:
    """Booleans [heads, stretches, key stretches], for this rank's heads."""
    if recipe.sparsity == "flashprefill":
        return _flashprefill(sight, recipe.threshold)
    heads = sight.queries.shape[2] * sight.queries.shape[3]
    letters = recipe.patterns[layer][rank * heads :][:heads]
    masks = {letter: patterned(letter, sight, recipe.density) for letter in {*letters}}
    return torch.stack([masks[letter][head] for head, letter in enumerate(letters)])


def patterned(pattern: str, sight: Sight, density: float) -> Tensor:
    """MInference's choice, if every head had this pattern."""
    scores = {WINDOW: _by_nearness, LINES: _by_lines, BLOCKS: _by_means}[pattern](sight)
    scores = scores.masked_fill(sight.always, torch.inf).masked_fill_(sight.behind < 0, -torch.inf)
    order = scores.argsort(descending=True, stable=True)
    ranks = torch.arange(order.shape[2], device=order.device)
    best = (ranks < density * (sight.behind[:, :1] + 1)).expand_as(order)
    return torch.zeros_like(best).scatter_(2, order, best) | sight.always


def _flashprefill(sight: Sight, threshold: float) -> Tensor:
    scores = torch.einsum("srhgd,khd->hgsrk", sight.queries, sight.means).flatten(0, 1)
    scores = scores.masked_fill_(sight.unseen[:, None], -torch.inf).softmax(-1).sum(2)
    return (scores >= threshold * scores.amax(-1, keepdim=True)) | sight.always


def _by_nearness(sight: Sight) -> Tensor:
    _, _, kv_heads, group, _ = sight.queries.shape
    return -sight.behind.float().expand(kv_heads * group, -1, -1)


def _by_means(sight: Sight) -> Tensor:
    return torch.einsum("shgd,khd->hgsk", sight.queries.mean(1), sight.means).flatten(0, 1)


def _by_lines(sight: Sight) -> Tensor:
    """A stretch scores its strongest column, or the strongest diagonal that crosses it."""
    keys, found = sight.keys(), []
    at = torch.arange(_VOTERS, device=keys.device)
    for back, queries in zip(range(len(sight.queries))[::-1], sight.queries, strict=True):
        seen = len(keys) - back * STRETCH
        scores = torch.einsum("rhgd,khd->hgrk", queries[-_VOTERS:], keys[:seen]).flatten(0, 1)
        scores[..., -_VOTERS:].masked_fill_(at > at[:, None], -torch.inf)
        weights = scores.softmax(-1)
        # Reading rows that are one longer slides each to the left, so that diagonals line up.
        padded = pad(pad(weights, (_VOTERS - 1, 0)).flatten(1), (0, _VOTERS))
        diagonals = padded.view(len(weights), _VOTERS, -1)[..., :seen].sum(1)
        column, diagonal = (
            part.view(len(part), -1, STRETCH).amax(2) for part in (weights.sum(1), diagonals)
        )
        # The stretch's earlier queries meet a diagonal in the stretch before.
        diagonal = torch.maximum(diagonal, pad(diagonal[:, 1:], (0, 1)))
        found.append(pad(torch.maximum(column, diagonal), (0, back)))
    return torch.stack(found, dim=1)


def _keys(pages: Tensor, table: Tensor, span: range) -> Tensor:
    """In float32: [positions, kv_heads, head_dim]."""
    size = pages.shape[1]
    blocks = table[span.start // size : -(-span.stop // size)]
    keys = pages[:, :, 0].index_select(0, blocks).flatten(0, 1)
    return keys[span.start % size :][: len(span)].float()
