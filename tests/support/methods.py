"""A recipe of each kind for the tiny model, and what each should answer."""

from dataclasses import replace

import torch

from shoal.services.evaluation.local_engine import LocalEngine
from shoal.services.recipes.fill import FillMap, map_outputs, maps_needed
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import load_engine

REPAIRED = Recipe(1, tail=40, repair_share=0.1)
CHECKED = replace(REPAIRED, decode_repair=32)
SPARSE = Recipe(sparsity="flashprefill", threshold=0.9)
METHODS = {
    "published": replace(REPAIRED, fill="layerwise", choose="lower"),
    "pop": Recipe(2, tail=1, fill="identity"),
    "thin": Recipe(2, tail=40),
    "speed": Recipe(3, fill="none"),
    "adept": replace(REPAIRED, exits=(2, 3), decode_repair=16),
    "fp4": Recipe(precision="fp4"),
    "flashprefill": SPARSE,
    "minference": Recipe(sparsity="minference", patterns=("wlbw", "lbwl", "bwlb", "wlbl")),
    "prune": replace(REPAIRED, fill="none", choose="debiased"),
    "int8-cache": Recipe(cache="int8"),
    "combined": replace(REPAIRED, sparsity="flashprefill", threshold=0.9, cache="int8"),
    "int8-cache-prune": replace(REPAIRED, fill="none", choose="lower", cache="int8"),
    "sparse-thin": replace(SPARSE, split=2),
}


def profile_of(spec, recipes=METHODS):
    """Its fill is noise, so an answer shows just which rows were filled."""
    generator, maps = torch.Generator().manual_seed(2), {}
    for key in sorted(maps_needed(recipes.values())):
        weight = torch.randn(map_outputs(key, spec), spec.hidden, generator=generator) / 4
        maps[key] = FillMap(weight, torch.zeros(len(weight)))
    return Profile({"exact": EXACT, **recipes}, maps)


def lab_of(checkpoint, profile, device=None):
    loader, decoder = load_engine(checkpoint, device)
    recipes = profile.recipes.values()
    return LocalEngine(load_prefiller(loader, decoder.model.cache, recipes, profile.maps), decoder)


def greedy(lab, recipe, tokens, count=8, keep=()):
    continuation, answer = lab.read([tokens], recipe).continue_with(tokens, keep), []
    while len(answer) < count:
        answer.append(int(continuation.logits(answer, len(answer))[0].argmax()))
    return answer
