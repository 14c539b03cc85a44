"""Finds where a recipe's loss comes from, by putting true keys or values back in its cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.services.quality.examiner import Examiner
from shoal.services.quality.lab import Lab
from shoal.services.quality.questions import Question
from shoal.services.quality.trials import mean_kl
from shoal.services.recipes.recipe import EXACT, Recipe

_KEYS, _VALUES = 0, 1
_NOISE = 1e-5  # a KL that is not worth explaining


@dataclass(frozen=True)
class Attribution:
    """Each share is of the recipe's KL, and is what goes when that part of the cache is true.

    Errors interact, so shares need not add up, and one may be negative.
    """

    kl: float
    keys: float
    values: float
    keys_by_layer: list[float]
    values_by_layer: list[float]


@torch.inference_mode()
def attribute(
    lab: Lab,
    examiner: Examiner,
    questions: Sequence[Question],
    recipes: Mapping[str, Recipe],
    advance: Callable[[int], None],
) -> dict[str, Attribution]:
    """For the recipes that lose something, and have a slot for each token in each layer."""
    layers = lab.decoder.model.spec.layers
    bands = [slice(None), *(slice(layer, layer + 1) for layer in range(layers))]
    sums = {name: torch.zeros(len(bands) + 1, 2) for name, r in recipes.items() if not r.drops}
    for question in questions:
        prompt = question.prompt
        answer, exact = examiner.reference(lab.read([prompt], EXACT).sequel(prompt), question)
        pages = lab.pages(len(prompt))
        true = pages.clone()
        for name, total in sums.items():
            sequel = lab.read([prompt], replace(recipes[name], decode_repair=0)).sequel(prompt)
            total[0] += mean_kl(exact, sequel.logits(answer[:-1]))
            for row, band in enumerate(bands, 1):
                for half in (_KEYS, _VALUES):
                    part = pages[band, :, :, half]
                    own = part.clone()
                    part.copy_(true[band, :, :, half])
                    total[row, half] += mean_kl(exact, sequel.logits(answer[:-1]))
                    part.copy_(own)
        advance(1)
    means = {name: total / len(questions) for name, total in sums.items()}
    return {name: _shares(kls) for name, kls in means.items() if kls[0, 0] > _NOISE}


def _shares(kls: Tensor) -> Attribution:
    keys, values = (1 - kls[1:] / kls[0]).T.tolist()
    return Attribution(float(kls[0, 0]), keys[0], values[0], keys[1:], values[1:])
