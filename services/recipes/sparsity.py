"""Chooses the blocks of keys that each head attends to, for each block of queries.

A choice reads nothing after its own sparse block, so it depends neither on the rest of the prompt
nor on how the prompt is chunked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.kernels.interface import SPARSE_BLOCK
from shoal.kernels.upload import upload
from shoal.services.engine.layers.rope import Rotation
from shoal.services.engine.model import Model
from shoal.services.engine.spec import AttentionSpec
from shoal.services.recipes.recipe import BLOCKS, LINES, WINDOW, Recipe

_SINK_BLOCKS, _LOCAL_BLOCKS = 1, 3  # always kept, beside the queries' own block
_LINE_QUERIES = 8  # the last queries of a block, which look for vertical and slash lines
QUERY_STEPS = {"flashprefill": 4, "minference": 1}  # the stride of the queries that are scored


@dataclass(frozen=True)
class Sight:
    """One layer's queries for whole sparse blocks of a sequence, and the keys up to them."""

    queries: Tensor  # after RoPE and scaling: [query blocks, rows, kv_heads, group, head_dim]
    means: Tensor  # the mean key of each block: [key blocks, kv_heads, head_dim]
    pages: Tensor
    table: Tensor
    window: int | None = None

    @cached_property
    def distance(self) -> Tensor:
        """How many blocks each key block lies behind each query block."""
        indexes = torch.arange(len(self.means), device=self.means.device)
        return indexes[-len(self.queries) :, None] - indexes

    @cached_property
    def invisible(self) -> Tensor:
        """A mask of the key blocks that lie ahead, or that the sliding window has passed."""
        if self.window is None:
            return self.distance < 0
        return (self.distance < 0) | ((self.distance - 1) * SPARSE_BLOCK + 1 >= self.window)

    @cached_property
    def always_kept(self) -> Tensor:
        first = torch.arange(len(self.means), device=self.means.device) < _SINK_BLOCKS
        return first | (self.distance <= _LOCAL_BLOCKS)

    def keys(self) -> Tensor:
        return _gather_keys(self.pages, self.table, range(len(self.means) * SPARSE_BLOCK))


class SparseBlockSelector:
    """Prepares each layer's inputs for choosing sparse blocks in one prompt's chunk."""

    def __init__(
        self,
        model: Model,
        span: range,
        blocks: Sequence[int],
        means: dict[int, Tensor],
        query_step: int = 1,
    ) -> None:
        """`means` belongs to the prompt, and keeps each layer's mean keys between chunks."""
        self.span = span
        self._means = means
        self._step = query_step
        self._model = model
        self._rotations: dict[AttentionSpec, Rotation] = {}
        self._table = upload(blocks[: -(-span.stop // model.cache.block_size)], model.device.place)

    def sight(self, layer: int, queries: Tensor, pages: Tensor) -> Sight:
        """Returns one layer's inputs. The chunk's own keys must already be in the pages."""
        known = [self._means[layer]] if layer in self._means else []
        new = range(SPARSE_BLOCK * sum(map(len, known)), self.span.stop)
        means = torch.unflatten(_gather_keys(pages, self._table, new), 0, (-1, SPARSE_BLOCK)).mean(
            1
        )
        self._means[layer] = torch.cat([*known, means])
        kv_heads, head_dim = pages.shape[3:]
        attention = self._model.spec.attention(layer)
        if attention not in self._rotations:
            frequencies = self._model.frequencies_of(layer)
            self._rotations[attention] = Rotation(self.span[:: self._step], frequencies)
        rotated = self._rotations[attention](queries[:: self._step]).mul_(head_dim**-0.5)
        rows = len(self.span) // SPARSE_BLOCK, SPARSE_BLOCK // self._step
        grouped = rotated.view(*rows, kv_heads, -1, head_dim)
        return Sight(grouped, self._means[layer], pages, self._table, attention.window)


def kept_blocks(recipe: Recipe, layer: int, sight: Sight, rank: int = 0) -> Tensor:
    """Returns a boolean mask [heads, query blocks, key blocks] for this rank's heads."""
    if recipe.sparsity == "flashprefill":
        return _flashprefill(sight, recipe.threshold)
    heads = sight.queries.shape[2] * sight.queries.shape[3]
    letters = recipe.patterns[layer][rank * heads :][:heads]
    masks = {letter: patterned(letter, sight, recipe.density) for letter in {*letters}}
    return torch.stack([masks[letter][head] for head, letter in enumerate(letters)])


def patterned(pattern: str, sight: Sight, density: float) -> Tensor:
    """Returns the mask that MInference would choose if every head had this pattern."""
    scores = {WINDOW: _window_scores, LINES: _line_scores, BLOCKS: _block_scores}[pattern](sight)
    scores = scores.masked_fill(sight.always_kept, torch.inf).masked_fill_(
        sight.distance < 0, -torch.inf
    )
    order = scores.argsort(descending=True, stable=True)
    ranks = torch.arange(order.shape[2], device=order.device)
    best = (ranks < density * (sight.distance[:, :1] + 1)).expand_as(order)
    return torch.zeros_like(best).scatter_(2, order, best) | sight.always_kept


def _flashprefill(sight: Sight, threshold: float) -> Tensor:
    scores = torch.einsum("srhgd,khd->hgsrk", sight.queries, sight.means).flatten(0, 1)
    scores = scores.masked_fill_(sight.invisible[:, None], -torch.inf).softmax(-1).sum(2)
    return (scores >= threshold * scores.amax(-1, keepdim=True)) | sight.always_kept


def _window_scores(sight: Sight) -> Tensor:
    _, _, kv_heads, group, _ = sight.queries.shape
    return -sight.distance.float().expand(kv_heads * group, -1, -1)


def _block_scores(sight: Sight) -> Tensor:
    return torch.einsum("shgd,khd->hgsk", sight.queries.mean(1), sight.means).flatten(0, 1)


def _line_scores(sight: Sight) -> Tensor:
    """Scores a block by its strongest column, or the strongest diagonal that crosses it."""
    keys, block_scores = sight.keys(), []
    offsets = torch.arange(_LINE_QUERIES, device=keys.device)
    for blocks_after, queries in zip(range(len(sight.queries))[::-1], sight.queries, strict=True):
        visible = len(keys) - blocks_after * SPARSE_BLOCK
        scores = torch.einsum("rhgd,khd->hgrk", queries[-_LINE_QUERIES:], keys[:visible]).flatten(
            0, 1
        )
        scores[..., -_LINE_QUERIES:].masked_fill_(offsets > offsets[:, None], -torch.inf)
        weights = scores.softmax(-1)
        # Reading rows that are one longer slides each to the left, so that diagonals line up.
        padded = pad(pad(weights, (_LINE_QUERIES - 1, 0)).flatten(1), (0, _LINE_QUERIES))
        diagonals = padded.view(len(weights), _LINE_QUERIES, -1)[..., :visible].sum(1)
        column, diagonal = (
            part.view(len(part), -1, SPARSE_BLOCK).amax(2) for part in (weights.sum(1), diagonals)
        )
        # The block's earlier queries meet a diagonal in the key block before.
        diagonal = torch.maximum(diagonal, pad(diagonal[:, 1:], (0, 1)))
        block_scores.append(pad(torch.maximum(column, diagonal), (0, blocks_after)))
    return torch.stack(block_scores, dim=1)


def _gather_keys(pages: Tensor, table: Tensor, span: range) -> Tensor:
    """Returns the keys in float32: [positions, kv_heads, head_dim]."""
    size = pages.shape[1]
    blocks = table[span.start // size : -(-span.stop // size)]
    keys = pages[:, :, 0].index_select(0, blocks).flatten(0, 1)
    return keys[span.start % size :][: len(span)].float()
