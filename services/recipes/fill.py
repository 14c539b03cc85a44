"""Predicts every upper layer's keys and values from the seam."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shoal.kernels.interface import Linear, Norm, Projection
from shoal.services.engine.layer import norm_heads
from shoal.services.engine.loader import Loader
from shoal.services.engine.model import Model
from shoal.services.engine.spec import ModelSpec
from shoal.services.recipes.recipe import Recipe

Fill = Callable[[Tensor], Tensor]
"""Seams [rows, hidden] -> [rows, upper layers, 2, kv_heads, head_dim], keys before RoPE."""

MapKey = tuple[str, int]
"""A kind of fill that is fitted, and the layer whose input it reads."""


@dataclass(frozen=True)
class FillMap:
    weight: Tensor  # [outputs, hidden]
    bias: Tensor


def maps_needed(recipes: Iterable[Recipe]) -> set[MapKey]:
    return {
        (recipe.fill, layer)
        for recipe in recipes
        if recipe.split is not None and recipe.fill in ("fused", "layerwise")
        for layer in (recipe.split, *recipe.exits)
    }


def map_outputs(key: MapKey, spec: ModelSpec) -> int:
    kind, upper = key[0], spec.layers - key[1]
    return upper * spec.kv_width if kind == "fused" else (upper - 1) * spec.hidden


def normalise(seams: Tensor, eps: float) -> Tensor:
    """The maps' input. Every layer normalises too, so a seam's length says nothing."""
    return rms_norm(seams, (seams.shape[1],), None, eps)


def own_map(loader: Loader, index: int) -> FillMap:
    """A layer's own keys and values, before any head norm, as a map of its normalised input."""
    qkv, width = loader.qkv(index), loader.spec.kv_width
    assert qkv.norm is not None
    assert qkv.norm.weight is not None
    weight = qkv.weight[-width:].float() * qkv.norm.weight
    return FillMap(
        weight, weight.new_zeros(width) if qkv.bias is None else qkv.bias[-width:].float()
    )


def identity_map(loader: Loader, split: int) -> FillMap:
    """Each upper layer takes the seam for its input."""
    maps = [own_map(loader, index) for index in range(split, loader.spec.layers)]
    return FillMap(torch.cat([one.weight for one in maps]), torch.cat([one.bias for one in maps]))


class FusedFill:
    """One product, straight to keys and values."""

    def __init__(self, fill_map: FillMap, model: Model, loader: Loader, own_layers: range) -> None:
        """The map starts with these layers' own weights, whose keys may have a norm still to come.

        For any further layer it was fitted to the finished keys.
        """
        self._spec = spec = model.spec
        self._product = _product(fill_map, model)
        norms = [own[spec.heads :] for own in map(loader.head_norms, own_layers) if own is not None]
        self._key_norms = torch.stack(norms) if norms else None

    def __call__(self, seams: Tensor) -> Tensor:
        spec = self._spec
        kv = torch.unflatten(self._product(seams), 1, (-1, 2, spec.kv_heads, spec.head_dim))
        if self._key_norms is not None:
            keys = kv[:, : len(self._key_norms), 0]
            keys.copy_(norm_heads(keys, self._key_norms, spec.norm_eps))
        return kv


class LayerwiseFill:
    """As published: predicts each layer's input, which takes that layer's norm and projections."""

    def __init__(self, inputs_map: FillMap, model: Model, loader: Loader, split: int) -> None:
        """`inputs_map` gives the inputs of the layers above the split's, end to end."""
        self._inputs = _product(inputs_map, model)
        upper = range(split, model.spec.layers)
        self._layers = [
            FusedFill(own_map(loader, i), model, loader, range(i, i + 1)) for i in upper
        ]

    def __call__(self, seams: Tensor) -> Tensor:
        inputs = [seams, *self._inputs(seams).split(seams.shape[1], dim=1)]
        return torch.cat([own(x) for own, x in zip(self._layers, inputs, strict=True)], dim=1)


def _product(fill_map: FillMap, model: Model) -> Linear:
    to = model.device.place, model.device.dtype
    weight, bias = fill_map.weight.to(*to), fill_map.bias.to(*to)
    return model.linear(Projection(weight, bias, Norm(None, model.spec.norm_eps)))
