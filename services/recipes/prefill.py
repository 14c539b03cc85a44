"""Prefills prompts under their recipes.

A shallow recipe runs the prompt's body through the lower layers, chunk by chunk, and fills the
upper layers' cache from the seams. The last few tokens then go through every layer as a probe.
Finally the rows that the probe chose, the first rows and the tail go through the upper layers
together, replacing their fill. Leading rows that have been deepened need none of this.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.interface import Kernels, MakeLinear, PagedAttention, Rows
from shoal.kernels.reference.fp8 import simulated_fp8_linear
from shoal.kernels.upload import upload
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.llama import LlamaLoader
from shoal.services.engine.model import Model, Watch
from shoal.services.recipes.fill import Fill, FillMap, RidgeFill
from shoal.services.recipes.recipe import Precision, Recipe
from shoal.services.recipes.repair import FIRST_ROWS, PROBE_ROWS, Probe

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Prompt:
    tokens: Sequence[int]
    blocks: Sequence[int]
    recipe: Recipe
    done: int = 0  # tokens with a cache in every layer, be it filled
    deep: int = 0  # of those, the leading ones whose upper layers were computed
    seams: Tensor | None = None  # [tokens, hidden], as far as `done`

    @property
    def remaining(self) -> int:
        """Tokens to advance before the prompt can be finished."""
        held_back = 0 if self.recipe.split is None else min(PROBE_ROWS, self.recipe.tail)
        return max(len(self.tokens) - held_back, 0) - self.done


@dataclass(frozen=True)
class Outcome:
    filled: int = 0  # tokens whose upper cache stays a prediction
    repaired: int = 0  # tokens before the tail whose fill was replaced
    rewritten: Sequence[int] = ()  # rows whose upper cache has changed since they were advanced


class Prefiller:
    def __init__(
        self, models: Mapping[Precision, Model], fills: Mapping[tuple[Precision, int], Fill]
    ) -> None:
        """`fills` is keyed by precision and split."""
        self.models = models
        self._fills = fills

    @torch.inference_mode()
    def advance(self, counts: Mapping[Prompt, int]) -> None:
        """Run so many more tokens of each prompt. Those with one recipe share a batch."""
        for recipe in dict.fromkeys(prompt.recipe for prompt in counts):
            self._advance(recipe, {p: count for p, count in counts.items() if p.recipe == recipe})

    @torch.inference_mode()
    def finish(self, prompt: Prompt) -> Outcome:
        """Repair and tail, once nothing remains to advance."""
        recipe, length = prompt.recipe, len(prompt.tokens)
        if recipe.split is None:
            return Outcome()
        model = self.models[recipe.precision]
        last = range(prompt.done, length)
        tail_start = max(length - recipe.tail, prompt.deep)
        first = range(prompt.deep, min(FIRST_ROWS, tail_start))
        open_to_repair = range(max(prompt.deep, FIRST_ROWS), tail_start)
        count = recipe.repair_rows(length - prompt.deep) if open_to_repair else 0

        batch = model.plan([Rows(last, prompt.blocks)])
        probe = Probe(model.cache, batch, last)
        hidden = model.embed(prompt.tokens[last.start :])
        hidden = model.run(hidden, batch, range(recipe.split), watch=probe.watch if count else None)
        self.seams_of(prompt)[last.start :] = hidden

        chosen: list[int] = []
        if count:
            self._run_upper(prompt, [*first, *last], probe.watch)
            chosen = probe.choose(count, open_to_repair)
        repaired = [*first, *chosen]
        self._run_upper(prompt, [*repaired, *range(tail_start, length)])
        model.device.synchronize()
        rewritten = [*repaired, *range(tail_start, last.start)]
        return Outcome(tail_start - prompt.deep - len(repaired), len(repaired), rewritten)

    @torch.inference_mode()
    def deepen(self, prompt: Prompt, count: int) -> None:
        """Run so many more of the leading rows through the upper layers, from their seams."""
        self._run_upper(prompt, list(range(prompt.deep, prompt.deep + count)))
        self.models[prompt.recipe.precision].device.synchronize()
        prompt.deep += count

    @torch.inference_mode()
    def fill(self, prompt: Prompt, rows: range) -> None:
        """For rows whose lower layers and seams came from a cache."""
        model = self.models[prompt.recipe.precision]
        seams = self.seams_of(prompt)[rows.start : rows.stop]
        self._fill(prompt.recipe, seams, model.plan([Rows(rows, prompt.blocks)]))

    @torch.inference_mode()
    def seams_of(self, prompt: Prompt) -> Tensor:
        if prompt.seams is None:
            model = self.models[prompt.recipe.precision]
            shape = len(prompt.tokens), model.spec.hidden
            prompt.seams = torch.empty(shape, dtype=model.device.dtype, device=model.device.place)
        return prompt.seams

    def run(self, prompt: Prompt, chunk_tokens: int) -> Outcome:
        """The whole of one prompt, alone."""
        while prompt.remaining:
            self.advance({prompt: min(prompt.remaining, chunk_tokens)})
        return self.finish(prompt)

    def _advance(self, recipe: Recipe, counts: Mapping[Prompt, int]) -> None:
        model = self.models[recipe.precision]
        spans = {prompt: range(prompt.done, prompt.done + n) for prompt, n in counts.items()}
        batch = model.plan([Rows(span, prompt.blocks) for prompt, span in spans.items()])
        hidden = model.embed([prompt.tokens[at] for prompt, span in spans.items() for at in span])
        if recipe.split is None:
            model.run(hidden, batch, range(model.spec.layers), cache_only=True)
        else:
            seams = model.run(hidden, batch, range(recipe.split))
            self._fill(recipe, seams, batch)
            for prompt, own in zip(counts, seams.split(list(counts.values())), strict=True):
                self.seams_of(prompt)[prompt.done : prompt.done + len(own)] = own
        model.device.synchronize()
        for prompt, count in counts.items():
            prompt.done += count

    def _fill(self, recipe: Recipe, seams: Tensor, batch: PagedAttention) -> None:
        split = recipe.split or 0
        predicted = self._fills[recipe.precision, split](seams)
        batch.fill(predicted, self.models[recipe.precision].cache.layers[split:])

    def _run_upper(self, prompt: Prompt, rows: list[int], watch: Watch | None = None) -> None:
        model = self.models[prompt.recipe.precision]
        upper = range(prompt.recipe.split or 0, model.spec.layers)
        batch = model.plan([Rows(rows, prompt.blocks)])
        seams = self.seams_of(prompt)[upload(rows, model.device.place)]
        model.run(seams, batch, upper, watch=watch, cache_only=True)


def load_prefiller(
    loader: LlamaLoader,
    cache: PagedCache,
    recipes: Collection[Recipe],
    maps: Mapping[int, FillMap],
) -> Prefiller:
    """Loads only the precisions and maps that these recipes use."""
    kernels = loader.device.kernels
    models = {
        precision: Model(loader, _linear_for(precision, kernels), cache)
        for precision in {recipe.precision for recipe in recipes}
    }
    fills: dict[tuple[Precision, int], Fill] = {
        (recipe.precision, recipe.split): RidgeFill(maps[recipe.split], models[recipe.precision])
        for recipe in recipes
        if recipe.split is not None
    }
    return Prefiller(models, fills)


def _linear_for(precision: Precision, kernels: Kernels) -> MakeLinear:
    if precision != "fp8":
        return kernels.linear if precision == "full" else kernels.int8_linear
    if kernels.fp8_linear is None:
        logger.warning("this device has no fp8, so it is simulated: as lossy, and slower than full")
    return kernels.fp8_linear or simulated_fp8_linear
