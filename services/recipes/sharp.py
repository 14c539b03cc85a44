"""Chooses the visual tokens that are kept above a shallow split.

Under ShaRP a token's score is the attention that the text after the images gives it in the split's
layer. That is taken within one segment of similar tiles at a time, and then debiased of what
depends only on the tile or on the position in it. Under `spread` the scores are noise, which covers
the images evenly. Either way, of tokens that duplicate one another only the best counts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shoal.kernels.upload import sent, upload
from shoal.services.engine.layers.decoder_layer import DecoderLayer
from shoal.services.engine.layers.rope import Rotation
from shoal.services.engine.model import Model
from shoal.services.recipes.prompt import Prompt

_MAX_QUERY_ROWS = 64  # from the prompt's end
_MAX_SEGMENT_TILES = 8
_SAME_SCENE_COSINE = 0.8  # the mean between two tiles' tokens
_DUPLICATE_COSINE = 0.9  # above it, a token duplicates the one at its position in another tile


def survivors(model: Model, prompt: Prompt, among: range) -> list[range]:
    """Returns the rows to keep of `among`: all the text, and the recipe's share of the images."""
    text = [row for row in among if prompt.tokens[row] < model.spec.vocabulary]
    count = prompt.recipe.repair_rows(len(among) - len(text))
    ranked = _ranked(model, prompt) if prompt.images.tiles else []
    visual = [row for row in ranked if row in among][:count]
    return [range(row, row + 1) for row in (*text, *visual)]


def _ranked(model: Model, prompt: Prompt) -> list[int]:
    """Returns the visual rows, best first."""
    seams, vision = prompt.seams, model.spec.vision
    assert seams is not None
    assert vision is not None
    rows = [start + at for start in sorted(prompt.images.tiles) for at in range(vision.tokens)]
    visual = seams.index_select(0, upload(rows, seams.device))
    units = normalize(visual.float())
    directions = normalize(units - units.mean(0)).view(-1, vision.tokens, units.shape[1])
    lengths = _segments(directions)
    if prompt.recipe.choose == "spread":
        noise = torch.rand(directions.shape[:2], generator=torch.Generator().manual_seed(0))
        scores = sent(noise, seams.device)
    else:
        attention = _attention(model, prompt, rows, visual, [n * vision.tokens for n in lengths])
        scores = _debiased(attention.view(directions.shape[:2]))
    duplicates = torch.cat([*map(_duplicates, scores.split(lengths), directions.split(lengths))])
    demoted = scores - duplicates * (1 + scores.max() - scores.min())
    return [rows[at] for at in demoted.flatten().argsort(descending=True, stable=True).tolist()]


def _segments(tiles: Tensor) -> list[int]:
    """Returns the segments' lengths. A new one begins where a tile is unlike the one before."""
    lengths = [1]
    for cosine in (tiles[1:] * tiles[:-1]).sum(2).mean(1).tolist():
        if cosine < _SAME_SCENE_COSINE or lengths[-1] == _MAX_SEGMENT_TILES:
            lengths.append(0)
        lengths[-1] += 1
    return lengths


def _attention(
    model: Model, prompt: Prompt, rows: Sequence[int], visual: Tensor, segments: list[int]
) -> Tensor:
    """Returns the attention that each visual row gets, with a softmax for each segment."""
    layer = model.layers[prompt.recipe.split or 0]
    assert isinstance(layer, DecoderLayer)
    assert prompt.seams is not None
    query_rows = range(rows[-1] + 1, len(prompt.tokens))[-_MAX_QUERY_ROWS:]
    unrotated = layer.project(prompt.seams[query_rows.start :])[0]
    queries = Rotation(query_rows, model.frequencies)(unrotated)
    keys = Rotation(rows, model.frequencies)(layer.project(visual)[1][:, 0])
    grouped = torch.unflatten(queries, 1, (keys.shape[1], -1)) * keys.shape[2] ** -0.5
    scores = (torch.einsum("rhgd,khd->rhgk", grouped, part) for part in keys.split(segments))
    shares = [part.softmax(3).sum((0, 1, 2)) * part.shape[3] for part in scores]
    return model.device.group.all_reduce(torch.cat(shares))


def _debiased(attention: Tensor) -> Tensor:
    """Standardises log attention [tiles, positions], less each position's mean over the tiles.

    A lone tile has no others to show what its positions get anyway.
    """
    logs = attention.clamp_min(1e-30).log()
    if len(logs) > 1:
        logs = logs - logs.mean(0)
    return (logs - logs.mean(1, keepdim=True)) / logs.std(1, keepdim=True).clamp_min(1e-6)


def _duplicates(scores: Tensor, directions: Tensor) -> Tensor:
    """Marks the tokens of a segment that duplicate a better one at the same position."""
    is_alike = torch.einsum("apd,bpd->abp", directions, directions) > _DUPLICATE_COSINE
    ranks = scores.argsort(dim=0, descending=True, stable=True).argsort(0)
    return (is_alike & (ranks[None] < ranks[:, None])).any(1)
