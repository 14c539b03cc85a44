"""Predicts every upper layer's keys and values from the seam, or a recurrent one's input."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shoal.kernels.interface import Linear, Norm, Projection
from shoal.services.engine.layers.decoder_layer import norm_heads
from shoal.services.engine.model import Model
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.recipes.recipe import Recipe

MapKey = tuple[str, int]
"""A kind of fill that is fitted, and the layer whose input it reads."""


@dataclass(frozen=True)
class FillMap:
    weight: Tensor  # [outputs, hidden]
    bias: Tensor

    def part(self, start: int, stop: int) -> "FillMap":
        return FillMap(self.weight[start:stop], self.bias[start:stop])


def maps_needed(recipes: Iterable[Recipe]) -> set[MapKey]:
    return {
        (recipe.fill, layer)
        for recipe in recipes
        if recipe.split is not None and recipe.fill in ("fused", "layerwise")
        for layer in (recipe.split, *recipe.exits)
    }


def predicted_inputs(key: MapKey, spec: ModelSpec) -> list[int]:
    """The layers whose inputs end the map's outputs. Any keys and values come before them."""
    above = range(key[1] + 1, spec.layers)
    return [layer for layer in above if key[0] == "layerwise" or spec.is_recurrent(layer)]


def map_outputs(key: MapKey, spec: ModelSpec) -> int:
    planes = spec.planes - spec.planes_below(key[1]) if key[0] == "fused" else 0
    return planes * spec.kv_width + len(predicted_inputs(key, spec)) * spec.hidden


def maps_of_rank(
    maps: Mapping[MapKey, FillMap], whole: ModelSpec, group: ProcessGroup
) -> Mapping[MapKey, FillMap]:
    """A rank predicts the keys and values of its own heads."""

    def own(outputs: Tensor) -> Tensor:
        width = whole.kv_heads * whole.head_dim // group.size
        return torch.unflatten(outputs, 0, (-1, group.size, width))[:, group.rank].flatten(0, 1)

    fused = [key for key in maps if key[0] == "fused" and group.size > 1]
    return {**maps, **{key: FillMap(own(maps[key].weight), own(maps[key].bias)) for key in fused}}


def normalise(seams: Tensor, eps: float) -> Tensor:
    """The maps' input. Every layer normalises too, so a seam's length says nothing."""
    return rms_norm(seams, (seams.shape[1],), None, eps)


def own_map(loader: ModelLoader, index: int) -> FillMap:
    """A layer's own keys and values, before any head norm, as a map of its normalised input."""
    qkv, width = loader.qkv(index)[0], loader.spec.kv_width
    assert qkv.norm is not None
    assert qkv.norm.weight is not None
    weight = qkv.weight[-width:].float() * qkv.norm.weight
    return FillMap(
        weight, weight.new_zeros(width) if qkv.bias is None else qkv.bias[-width:].float()
    )


def identity_map(loader: ModelLoader, layers: Sequence[int]) -> FillMap:
    """Each of these layers takes the seam for its input."""
    maps = [own_map(loader, index) for index in layers]
    return FillMap(torch.cat([one.weight for one in maps]), torch.cat([one.bias for one in maps]))


class FusedFill:
    """One product, straight to keys and values."""

    def __init__(
        self, fill_map: FillMap, model: Model, loader: ModelLoader, own_layers: Sequence[int]
    ) -> None:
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


class Fill:
    """A layerwise one is as published: each layer's input takes that layer's own projections."""

    def __init__(
        self, key: MapKey, fill_map: FillMap | None, model: Model, loader: ModelLoader
    ) -> None:
        """Identity fill has no map."""
        spec, (kind, split) = model.spec, key
        attending = spec.attending(range(split, spec.layers))
        self._inputs: dict[int, Linear] = {}
        if fill_map is None:
            self._parts = {
                split: FusedFill(identity_map(loader, attending), model, loader, attending)
            }
            return
        predicted = predicted_inputs(key, spec)
        start = len(fill_map.bias) - len(predicted) * spec.hidden
        for layer, at in zip(predicted, count(start, spec.hidden), strict=False):
            self._inputs[layer] = _product(fill_map.part(at, at + spec.hidden), model)
        if kind == "fused":
            own = spec.attending(range(split, split + 1))
            self._parts = {split: FusedFill(fill_map.part(0, start), model, loader, own)}
        else:
            self._parts = {i: FusedFill(own_map(loader, i), model, loader, [i]) for i in attending}

    def __call__(self, seams: Tensor) -> Tensor:
        """[rows, upper layers that attend, 2, kv_heads, head_dim], with keys before RoPE."""
        parts = [part(self.input_of(layer, seams)) for layer, part in self._parts.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def input_of(self, layer: int, seams: Tensor) -> Tensor:
        return self._inputs[layer](seams) if layer in self._inputs else seams


def _product(fill_map: FillMap, model: Model) -> Linear:
    to = model.device.place, model.device.dtype
    weight, bias = fill_map.weight.to(*to), fill_map.bias.to(*to)
    return model.linear(Projection(weight, bias, Norm(None, model.spec.norm_eps)))
