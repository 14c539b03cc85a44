"""Chooses the visual tokens that go on past a shallow split.

Under ShaRP a token's score is the attention that the text after the pictures gives it in the
split's layer. That is taken within one segment of like tiles at a time, and then freed of what
depends only on the tile or on the place in it. Under `spread` the scores are noise, which covers
the pictures evenly. Either way, of the tokens that repeat one another only the best counts.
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

_ASKING_ROWS = 64  # at most, from the prompt's end
_SEGMENT_TILES = 8  # at most
_SAME_SCENE = 0.8  # the mean cosine between two tiles' tokens
_ALIKE = 0.9  # the cosine above which a token repeats the one at its place in another tile


def survivors(model: Model, prompt: Prompt, among: range) -> list[range]:
    """Of these rows: all the text, and the recipe's share of the pictures."""
    text = [row for row in among if prompt.tokens[row] < model.spec.vocabulary]
    count = prompt.recipe.repair_rows(len(among) - len(text))
    ranked = _ranked(model, prompt) if prompt.pictures.tiles else []
    visual = [row for row in ranked if row in among][:count]
    return [range(row, row + 1) for row in (*text, *visual)]


def _ranked(model: Model, prompt: Prompt) -> list[int]:
    """The visual rows, best first."""
    seams, vision = prompt.seams, model.spec.vision
    assert seams is not None
    assert vision is not None
    rows = [start + at for start in sorted(prompt.pictures.tiles) for at in range(vision.tokens)]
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
    repeats = torch.cat([*map(_repeats, scores.split(lengths), directions.split(lengths))])
    demoted = scores - repeats * (1 + scores.max() - scores.min())
    return [rows[at] for at in demoted.flatten().argsort(descending=True, stable=True).tolist()]


def _segments(tiles: Tensor) -> list[int]:
    """Their lengths. A new one begins where a tile is unlike the one before."""
    lengths = [1]
    for likeness in (tiles[1:] * tiles[:-1]).sum(2).mean(1).tolist():
        if likeness < _SAME_SCENE or lengths[-1] == _SEGMENT_TILES:
            lengths.append(0)
        lengths[-1] += 1
    return lengths


def _attention(
    model: Model, prompt: Prompt, rows: Sequence[int], visual: Tensor, segments: list[int]
) -> Tensor:
    layer = model.layers[prompt.recipe.split or 0]
    assert isinstance(layer, DecoderLayer)
    assert prompt.seams is not None
    asking = range(rows[-1] + 1, len(prompt.tokens))[-_ASKING_ROWS:]
    queries = Rotation(asking, model.frequencies)(layer.project(prompt.seams[asking.start :])[0])
    keys = Rotation(rows, model.frequencies)(layer.project(visual)[1][:, 0])
    grouped = torch.unflatten(queries, 1, (keys.shape[1], -1)) * keys.shape[2] ** -0.5
    each = (torch.einsum("rhgd,khd->rhgk", grouped, own) for own in keys.split(segments))
    shares = [own.softmax(3).sum((0, 1, 2)) * own.shape[3] for own in each]
    return model.device.group.all_reduce(torch.cat(shares))


def _debiased(attention: Tensor) -> Tensor:
    """[tiles, places]. A lone tile has no others to show what its places get anyway."""
    logs = attention.clamp_min(1e-30).log()
    if len(logs) > 1:
        logs = logs - logs.mean(0)
    return (logs - logs.mean(1, keepdim=True)) / logs.std(1, keepdim=True).clamp_min(1e-6)


def _repeats(scores: Tensor, directions: Tensor) -> Tensor:
    """Within a segment."""
    is_alike = torch.einsum("apd,bpd->abp", directions, directions) > _ALIKE
    ranks = scores.argsort(dim=0, descending=True, stable=True).argsort(0)
    return (is_alike & (ranks[None] < ranks[:, None])).any(1)
