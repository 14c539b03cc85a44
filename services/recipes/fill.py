"""The fill: predicts the upper layers' keys and values from the seam.

The seam is a token's hidden state at the split. For a recurrent upper layer, the fill predicts that
layer's input.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shoal.kernels.interface import Linear, Norm, Projection
from shoal.services.engine.layers.decoder_layer import norm_heads
from shoal.services.engine.layers.latent import LATENT_NORM_EPS
from shoal.services.engine.model import Model
from shoal.services.engine.parallel.group import ProcessGroup
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.recipes.recipe import Recipe

MapKey = tuple[str, int]
"""Names a fitted map by its kind of fill, and by the layer whose input it reads."""


@dataclass(frozen=True)
class FillMap:
    """A linear map from normalised seams to what the fill predicts."""

    weight: Tensor  # [outputs, hidden]
    bias: Tensor

    def output_slice(self, start: int, stop: int) -> "FillMap":
        return FillMap(self.weight[start:stop], self.bias[start:stop])


def maps_needed(recipes: Iterable[Recipe]) -> set[MapKey]:
    """Returns the keys of the fitted maps that these recipes use."""
    return {
        (recipe.fill, layer)
        for recipe in recipes
        if recipe.split is not None and recipe.fill in ("fused", "layerwise")
        for layer in (recipe.split, *recipe.exits)
    }


def predicted_inputs(key: MapKey, spec: ModelSpec) -> list[int]:
    """Returns the layers whose inputs the map predicts, after any keys and values."""
    above = range(key[1] + 1, spec.layers)
    return [layer for layer in above if key[0] == "layerwise" or spec.is_recurrent(layer)]


def map_outputs(key: MapKey, spec: ModelSpec) -> int:
    """Returns the width of a map's output."""
    planes = spec.planes - spec.planes_below(key[1]) if key[0] == "fused" else 0
    return planes * spec.kv_width + len(predicted_inputs(key, spec)) * spec.hidden


def maps_of_rank(
    maps: Mapping[MapKey, FillMap], whole: ModelSpec, group: ProcessGroup
) -> Mapping[MapKey, FillMap]:
    """Shards the maps, so that a rank predicts the keys and values of its own heads."""

    def shard(outputs: Tensor) -> Tensor:
        parts = min(group.size, whole.kv_heads)  # with more ranks, neighbours share a head
        by_part = torch.unflatten(outputs, 0, (-1, parts, whole.kv_heads * whole.head_dim // parts))
        return by_part[:, group.rank * parts // group.size].flatten(0, 1)

    fused = [key for key in maps if key[0] == "fused" and group.size > 1]
    shards = {key: FillMap(shard(maps[key].weight), shard(maps[key].bias)) for key in fused}
    return {**maps, **shards}


def whole_maps(
    shards: Mapping[MapKey, FillMap], whole: ModelSpec, group: ProcessGroup
) -> dict[MapKey, FillMap]:
    """Reverses `maps_of_rank`. Every rank must call it, with the same keys."""
    parts = min(group.size, whole.kv_heads)
    part, replica = divmod(group.rank, group.size // parts)

    def join(outputs: Tensor) -> Tensor:
        own = torch.unflatten(outputs, 0, (-1, whole.kv_heads * whole.head_dim // parts))
        by_part = own.new_zeros(len(own), parts, *own.shape[1:])
        if replica == 0:
            by_part[:, part] = own
        group.on_host.allreduce([by_part]).wait()
        return by_part.flatten(0, 2)

    fused = sorted(key for key in shards if key[0] == "fused" and group.size > 1)
    joined = {key: FillMap(join(shards[key].weight), join(shards[key].bias)) for key in fused}
    return {**shards, **joined}


def normalise(seams: Tensor, eps: float) -> Tensor:
    """Normalises seams for a map. Every layer normalises its input, so their norm says nothing."""
    return rms_norm(seams, (seams.shape[1],), None, eps)


def kv_projection_map(loader: ModelLoader, index: int) -> FillMap:
    """Returns a layer's key and value projections as a map, before any QK-norm."""
    kv = loader.kv_projection(index).unpacked(torch.float32)
    assert kv.norm is not None
    assert kv.norm.weight is not None
    weight = kv.weight.float() * kv.norm.weight
    return FillMap(weight, weight.new_zeros(len(weight)) if kv.bias is None else kv.bias.float())


def identity_map(loader: ModelLoader, layers: Sequence[int]) -> FillMap:
    """Returns the map with which each of these layers takes the seam as its input."""
    maps = [kv_projection_map(loader, index) for index in layers]
    weights, biases = [each.weight for each in maps], [each.bias for each in maps]
    return FillMap(torch.cat(weights), torch.cat(biases))


class FusedFill:
    """Predicts keys and values with one matmul."""

    def __init__(
        self, fill_map: FillMap, model: Model, loader: ModelLoader, unfitted_layers: Sequence[int]
    ) -> None:
        """The map begins with the real projections of `unfitted_layers`.

        Those layers' keys still need their QK-norm. For any further layer the map was fitted to
        keys that have had it.
        """
        self._spec = spec = model.spec
        self._linear = _as_linear(fill_map, model)
        norms = [norm for norm in map(loader.key_norms, unfitted_layers) if norm is not None]
        self._key_norms = torch.stack(norms) if norms else None
        self._eps = LATENT_NORM_EPS if spec.latent else spec.norm_eps

    def __call__(self, seams: Tensor) -> Tensor:
        spec = self._spec
        kv = torch.unflatten(self._linear(seams), 1, (-1, spec.kv_width))
        if self._key_norms is not None:
            layers, count, width = self._key_norms.shape
            keys = torch.unflatten(kv[:, :layers, : count * width], 2, (count, width))
            keys.copy_(norm_heads(keys, self._key_norms, self._eps))
        return torch.unflatten(kv, 2, (2, spec.kv_heads, spec.head_dim))


class Fill:
    """Predicts the upper layers' keys and values, with a fused, layerwise or identity fill.

    A layerwise fill is the published method: it predicts each layer's input, and passes that
    through the layer's real projections.
    """

    def __init__(
        self, key: MapKey, fill_map: FillMap | None, model: Model, loader: ModelLoader
    ) -> None:
        """Without a `fill_map` it is an identity fill."""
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
            self._inputs[layer] = _as_linear(fill_map.output_slice(at, at + spec.hidden), model)
        if kind == "fused":
            unfitted = spec.attending(range(split, split + 1))
            kv_map = fill_map.output_slice(0, start)
            self._parts = {split: FusedFill(kv_map, model, loader, unfitted)}
        else:
            self._parts = {
                i: FusedFill(kv_projection_map(loader, i), model, loader, [i]) for i in attending
            }

    def __call__(self, seams: Tensor) -> Tensor:
        """Returns [rows, upper attention layers, 2, kv_heads, head_dim], before RoPE."""
        parts = [part(self.input_of(layer, seams)) for layer, part in self._parts.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def input_of(self, layer: int, seams: Tensor) -> Tensor:
        """Returns a layer's predicted input, which is the seam itself where there is no map."""
        return self._inputs[layer](seams) if layer in self._inputs else seams


def _as_linear(fill_map: FillMap, model: Model) -> Linear:
    to = model.device.place, model.device.dtype
    weight, bias = fill_map.weight.to(*to), fill_map.bias.to(*to)
    return model.linear(Projection(weight, bias, Norm(None, model.spec.norm_eps)))
