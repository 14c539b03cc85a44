"""Finds where a recipe's loss comes from, by putting back true keys, values or recurrent state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.local_engine import LocalEngine
from shoal.services.evaluation.questions import Question
from shoal.services.evaluation.trials import mean_kl
from shoal.services.recipes.recipe import EXACT, Recipe

_KEYS, _VALUES, _STATE = range(3)
_NOISE = 1e-5  # a KL that is not worth explaining


@dataclass(frozen=True)
class Attribution:
    """The shares of a recipe's KL that go away when one part of the cache is made exact.

    Errors interact, so shares need not add up, and one may be negative.
    """

    kl: float
    keys: float
    values: float
    keys_by_layer: list[float]
    values_by_layer: list[float]
    state: float | None = None  # on a model with recurrent layers
    state_by_layer: list[float] | None = None


@torch.inference_mode()
def attribute(
    engine: LocalEngine,
    evaluator: Evaluator,
    questions: Sequence[Question],
    recipes: Mapping[str, Recipe],
    advance: Callable[[int], None],
) -> dict[str, Attribution]:
    """Attributes the KL of each recipe that loses something and drops no tokens."""
    spec = engine.decoder.model.spec
    bands = [range(spec.layers), *(range(layer, layer + 1) for layer in range(spec.layers))]
    sums = {name: torch.zeros(len(bands) + 1, 3) for name, r in recipes.items() if not r.drops}
    for question in questions:
        prompt = question.prompt
        truth = engine.read([prompt], EXACT).continue_with(prompt)
        answer, exact = evaluator.reference(truth, question)
        pages = engine.pages(len(prompt))
        exact_pages = pages.clone()
        for name, total in sums.items():
            recipe = replace(recipes[name], decode_repair=0)
            continuation = engine.read([prompt], recipe).continue_with(prompt)
            kls = torch.full_like(total, mean_kl(exact, continuation.logits(answer[:-1])))
            for row, band in enumerate(bands, 1):
                planes = slice(spec.planes_below(band.start), spec.planes_below(band.stop))
                for half in (_KEYS, _VALUES) if spec.attending(band) else ():
                    part = pages[planes, :, :, half]
                    approximate = part.clone()
                    part.copy_(exact_pages[planes, :, :, half])
                    kls[row, half] = mean_kl(exact, continuation.logits(answer[:-1]))
                    part.copy_(approximate)
                if exact_states := {at: truth.memories[at] for at in band if spec.is_recurrent(at)}:
                    filled = continuation.memories
                    continuation.memories = filled | exact_states
                    kls[row, _STATE] = mean_kl(exact, continuation.logits(answer[:-1]))
                    continuation.memories = filled
            total += kls
        advance(1)
    means = {name: total / len(questions) for name, total in sums.items()}
    has_state = spec.recurrence is not None
    return {name: _shares(kls, has_state) for name, kls in means.items() if kls[0, 0] > _NOISE}


def _shares(kls: Tensor, has_state: bool) -> Attribution:
    keys, values, state = (1 - kls[1:] / kls[0]).T.tolist()
    shares = Attribution(float(kls[0, 0]), keys[0], values[0], keys[1:], values[1:])
    return replace(shares, state=state[0], state_by_layer=state[1:]) if has_state else shares
