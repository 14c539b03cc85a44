"""Builds models of random weights on the device, so that nothing has to be downloaded."""

import zlib
from dataclasses import replace

import torch
from torch import Tensor

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import Decoder
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.model import Model
from shoal.services.engine.spec import Llama3Scaling, ModelSpec
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.engine.weights.tensors import Weights
from shoal.services.recipes.fill import FillMap
from shoal.services.recipes.recipe import BLOCKS, Precision, Recipe
from shoal.services.recipes.seams import seam_pages

BLOCK_SIZE = 16
REPAIR_SHARE, DENSITY = 0.1, 0.25
LLAMA_8B = ModelSpec(
    layers=32,
    hidden=4096,
    intermediate=14336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocabulary=128256,
    context=131072,
    norm_eps=1e-5,
    rope_theta=500000.0,
    rope_scaling=Llama3Scaling(8.0, 1.0, 4.0, 8192),
    tied_embeddings=False,
)
TINY = ModelSpec(
    layers=2,
    hidden=64,
    intermediate=64,
    heads=2,
    kv_heads=1,
    head_dim=32,
    vocabulary=256,
    context=512,
    norm_eps=1e-5,
    rope_theta=10000.0,
    rope_scaling=None,
    tied_embeddings=False,
)


class RandomWeights(Weights):
    """Draws each weight from a seed given by its name, at a scale that keeps activations near 1."""

    def __init__(self, place: torch.device, dtype: torch.dtype) -> None:
        self._place = place
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def require_all_read(self, prefix: str) -> None:
        pass

    def read(self, name: str, *shape: int) -> Tensor:
        weight = torch.ones(shape, dtype=self._dtype, device=self._place)
        if len(shape) == 1:
            return weight
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(name.encode()))
        return weight.normal_(std=1 if "embed" in name else shape[1] ** -0.5, generator=generator)


def random_engine(spec: ModelSpec, blocks: int, device: Device) -> tuple[ModelLoader, Decoder]:
    """Returns a loader and a decoder of random weights, with a cache of so many blocks."""
    loader = ModelLoader(RandomWeights(device.place, device.dtype), spec, device)
    cache = PagedCache(
        spec, blocks, BLOCK_SIZE, device, seam_pages(spec, 1, device.cache_compression)
    )
    return loader, Decoder(Model(loader, device.kernels.linear, cache), loader.head())


def random_fill(loader: ModelLoader, split: int) -> FillMap:
    """Returns a random fill map for the layers from `split` up."""
    outputs = (loader.spec.layers - split) * loader.spec.kv_width
    weight = loader.weights.read("fill.weight", outputs, loader.spec.hidden)
    return FillMap(weight, torch.zeros(outputs))


def shallow_recipes(
    spec: ModelSpec, split: int, tail: int, precision: Precision
) -> tuple[Recipe, Recipe]:
    """Returns the recipe to time with dense attention, and with a fixed share of sparse blocks."""
    dense = Recipe(split, precision, tail, REPAIR_SHARE, repair_max=spec.context)
    patterns = (BLOCKS * spec.heads,) * spec.layers
    return dense, replace(dense, sparsity="minference", density=DENSITY, patterns=patterns)
