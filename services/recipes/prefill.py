"""Prefills prompts under their recipes.

A shallow recipe runs the prompt's body through the lower layers, chunk by chunk, and fills the
upper layers' cache from the seams. The last few tokens then go through the layers as a probe.
Finally the rows that the probe chose, the first rows and the tail go through the upper layers
together, replacing their fill. Leading rows that have been deepened need none of this.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.upload import upload
from shoal.services.engine.layers.rope import RotatedAttention, Rotation
from shoal.services.engine.layers.vision_encoder import VisionEncoder
from shoal.services.engine.model import LayerHook, Model
from shoal.services.engine.state import RecurrentState, StatefulScan
from shoal.services.recipes import repair, sharp
from shoal.services.recipes.attention import DenseAttention, SparseAttention
from shoal.services.recipes.fill import Fill
from shoal.services.recipes.merging import MergedScan
from shoal.services.recipes.prompt import PrefillOutcome, Prompt, gaps
from shoal.services.recipes.recipe import FIRST_ROWS, Precision, Recipe

FillKey = tuple[Precision, str, int]
"""A precision, a kind of fill, and the first layer that it fills."""

_PROBE_MEMORY_ROWS = 256  # before the probe's own, that upper recurrent layers scan for it


class Prefiller:
    def __init__(
        self,
        models: Mapping[Precision, Model],
        fills: Mapping[FillKey, Fill],
        encoder: VisionEncoder | None = None,
    ) -> None:
        self.models = models
        self._encoder = encoder
        self._fills = fills

    @torch.inference_mode()
    def advance(self, counts: Mapping[Prompt, int]) -> None:
        """Run so many more tokens of each prompt, as `Prompt.chunk` allows. Recipes go in turn."""
        for recipe in dict.fromkeys(prompt.recipe for prompt in counts):
            self._advance(recipe, {p: count for p, count in counts.items() if p.recipe == recipe})

    @torch.inference_mode()
    def finish(self, prompt: Prompt) -> PrefillOutcome:
        """Repair and tail, once nothing remains to advance."""
        recipe, length = prompt.recipe, len(prompt.tokens)
        if recipe.split is None:
            return PrefillOutcome()
        if recipe.is_thin:
            return PrefillOutcome(gaps(range(FIRST_ROWS, prompt.done), []))
        tail = range(max(length - recipe.tail_rows(length), prompt.deep), length)
        first = range(prompt.deep, min(FIRST_ROWS, tail.start))
        among = range(max(prompt.deep, FIRST_ROWS), tail.start)
        runs = self._choose(prompt, first, among)
        if recipe.drops:
            kept = [range(max(s.start, among.start), min(s.stop, among.stop)) for s in prompt.keep]
            chosen = _rows([*runs, *kept])
            rewritten = self._run_survivors(prompt, [*first, *chosen, *tail])
        else:
            chosen = _rows(runs)
            self._run_funnel(prompt, runs, [first, tail])
            rewritten = [*first, *chosen, *range(tail.start, prompt.done)]
        self._model(prompt).device.synchronize()
        return PrefillOutcome(gaps(among, chosen), len(first) + len(chosen), rewritten)

    @torch.inference_mode()
    def deepen(self, prompt: Prompt, count: int) -> None:
        """Run so many more of the leading rows through the upper layers, from their seams."""
        self._run_upper(prompt, range(prompt.deep, prompt.deep + count))
        self._model(prompt).device.synchronize()
        prompt.deep += count

    @torch.inference_mode()
    def fill(self, prompt: Prompt, rows: range) -> None:
        """For rows whose lower layers and seams came from a cache."""
        seams = self.seams_of(prompt)[rows.start : rows.stop]
        self._fill(prompt.recipe, prompt.recipe.split or 0, seams, self._plan(prompt, rows))

    @torch.inference_mode()
    def seams_of(self, prompt: Prompt) -> Tensor:
        if prompt.seams is None:
            model = self._model(prompt)
            shape = len(prompt.tokens), model.spec.hidden
            prompt.seams = torch.empty(shape, dtype=model.device.dtype, device=model.device.place)
        return prompt.seams

    def encode(self, prompt: Prompt, rows: range) -> list[int]:
        """Encodes the tiles that these rows are part of, and returns their first positions."""
        vision = self._model(prompt).spec.vision
        touching = range(rows.start + 1 - (vision.tokens if vision else 0), rows.stop)
        if starts := [start for start in prompt.pictures.tiles if start in touching]:
            assert self._encoder is not None
            self._encoder.encode(prompt.pictures, starts)
        return starts

    def run(self, prompt: Prompt, chunk_tokens: int) -> PrefillOutcome:
        """What is left of one prompt, alone."""
        while prompt.remaining:
            self.advance({prompt: prompt.chunk(chunk_tokens)})
        return self.finish(prompt)

    def _advance(self, recipe: Recipe, counts: Mapping[Prompt, int]) -> None:
        model = self.models[recipe.precision]
        spans = {prompt: range(prompt.done, prompt.done + n) for prompt, n in counts.items()}
        if recipe.sparsity == "none":
            batch = DenseAttention(
                model, recipe, [SequenceSlice(span, p.blocks) for p, span in spans.items()]
            )
        else:
            batch = SparseAttention(model, recipe, spans)
        hidden = torch.cat([self._embed(prompt, span) for prompt, span in spans.items()])
        scan = StatefulScan([(prompt.state, span) for prompt, span in spans.items()])
        if recipe.split is None:
            model.run(hidden, batch, range(model.spec.layers), scan=scan, cache_only=True)
        else:
            seams = model.run(hidden, batch, range(recipe.split), scan=scan)
            if any(recipe.skips_layers(len(prompt.tokens)) for prompt in counts):
                self._fill(recipe, recipe.split, seams, batch)
            for prompt, own in zip(counts, seams.split(list(counts.values())), strict=True):
                self.seams_of(prompt)[prompt.done : prompt.done + len(own)] = own
        model.device.synchronize()
        for prompt, count in counts.items():
            prompt.done += count

    def _embed(self, prompt: Prompt, rows: range) -> Tensor:
        model, pictures = self._model(prompt), prompt.pictures
        tokens = prompt.tokens[rows.start : rows.stop]
        if not (starts := self.encode(prompt, rows)):
            return model.embed(tokens)
        hidden = model.embed([token if token < model.spec.vocabulary else 0 for token in tokens])
        for start in starts:
            tile = pictures.encoded[pictures.tiles[start]][
                max(rows.start - start, 0) : rows.stop - start
            ]
            hidden[max(start - rows.start, 0) :][: len(tile)] = tile
        return hidden

    def _choose(self, prompt: Prompt, first: range, among: range) -> list[range]:
        """Runs the last rows through the lower layers. Returns the runs to repair, best first."""
        recipe, model = prompt.recipe, self._model(prompt)
        last = range(prompt.done, len(prompt.tokens))
        # Decode sees no row that the window has passed, so repairing one would gain little.
        in_sight = min(len(prompt.tokens) - prompt.deep, model.spec.window or len(prompt.tokens))
        among = range(max(among.start, len(prompt.tokens) - in_sight), among.stop)
        count = recipe.repair_rows(in_sight) if among else 0
        batch = self._plan(prompt, last)
        probe = repair.Probe(model, batch.batch, last)
        watch = probe.watch if count and recipe.choose in ("probe", "lower", "debiased") else None
        hidden = self._embed(prompt, last)
        seams = self.seams_of(prompt)
        lower, scan = range(recipe.split or 0), StatefulScan([(prompt.state, last)])
        seams[last.start :] = model.run(hidden, batch, lower, scan=scan, watch=watch)
        if recipe.prunes_pictures:
            return sharp.survivors(model, prompt, among)
        if not count:
            return []
        if recipe.choose == "probe":
            self._run_probe(prompt, first, last, probe.watch)
        scores = repair.at_random(among) if recipe.choose == "random" else probe.run_scores(among)
        if recipe.choose == "debiased":
            own = seams[among.start : among.stop]
            scores = repair.without_repeats(repair.debiased(scores), own, count)
        return repair.best_runs(scores, count, among)

    def _run_funnel(self, prompt: Prompt, runs: Sequence[range], others: Sequence[range]) -> None:
        """At each exit the lesser half of the runs leave, filled from how far they have come."""
        recipe, model = prompt.recipe, self._model(prompt)
        rows, layer = _rows([*runs, *others]), recipe.split or 0
        hidden = _pick(self.seams_of(prompt), rows)
        for exit_layer in recipe.exits:
            hidden = model.run(hidden, self._plan(prompt, rows), range(layer, exit_layer))
            places = {row: place for place, row in enumerate(rows)}
            runs, leaving = runs[: len(runs) // 2], _rows(runs[len(runs) // 2 :])
            if leaving:
                left = _pick(hidden, [places[row] for row in leaving])
                self._fill(recipe, exit_layer, left, self._plan(prompt, leaving))
            rows, layer = _rows([*runs, *others]), exit_layer
            hidden = _pick(hidden, [places[row] for row in rows])
        upper, scan = range(layer, model.spec.layers), None
        if model.spec.recurrence:
            state = RecurrentState(marks={len(prompt.tokens) - 1: prompt.final_memories})
            scan = self._merged(prompt, self.seams_of(prompt), rows, state)
        model.run(hidden, self._plan(prompt, rows), upper, scan=scan, cache_only=True)

    def _run_survivors(self, prompt: Prompt, rows: Sequence[int]) -> Sequence[int]:
        """Returns their slots, which `engine/bands.py` explains."""
        model, slots = self._model(prompt), range(len(rows))
        dropped = len(prompt.tokens) - len(rows)
        turns = [row - dropped - slot for slot, row in enumerate(rows)]
        batch = RotatedAttention(self._plan(prompt, slots), Rotation(turns, model.frequencies))
        upper = range(prompt.recipe.split or 0, model.spec.layers)
        model.run(_pick(self.seams_of(prompt), rows), batch, upper, cache_only=True)
        return slots

    def _run_probe(self, prompt: Prompt, first: range, last: range, watch: LayerHook) -> None:
        scan = None
        if self._model(prompt).spec.recurrence:
            between = range(max(last.start - _PROBE_MEMORY_ROWS, first.stop), last.start)
            seams = _pick(self.seams_of(prompt), [*first, *between, *last])
            places = [*range(len(first)), *range(len(seams) - len(last), len(seams))]
            scan = self._merged(prompt, seams, places, RecurrentState())
        self._run_upper(prompt, [*first, *last], scan, watch)

    def _merged(
        self, prompt: Prompt, seams: Tensor, places: Sequence[int], state: RecurrentState
    ) -> MergedScan:
        fill = self._fill_of(prompt.recipe, prompt.recipe.split or 0)
        return MergedScan(fill.input_of, seams, places, state)

    def _run_upper(
        self,
        prompt: Prompt,
        rows: Sequence[int],
        scan: MergedScan | None = None,
        watch: LayerHook | None = None,
    ) -> None:
        model = self._model(prompt)
        upper = range(prompt.recipe.split or 0, model.spec.layers)
        seams = _pick(self.seams_of(prompt), rows)
        model.run(seams, self._plan(prompt, rows), upper, scan=scan, watch=watch, cache_only=True)

    def _fill(self, recipe: Recipe, layer: int, hidden: Tensor, batch: DenseAttention) -> None:
        if not recipe.drops:
            model = self.models[recipe.precision]
            upper = model.cache.layers[model.spec.planes_below(layer) :]
            batch.fill(self._fill_of(recipe, layer)(hidden), upper)

    def _fill_of(self, recipe: Recipe, layer: int) -> Fill:
        return self._fills[recipe.precision, recipe.fill, layer]

    def _plan(self, prompt: Prompt, rows: Sequence[int]) -> DenseAttention:
        return DenseAttention(
            self._model(prompt), prompt.recipe, [SequenceSlice(rows, prompt.blocks)]
        )

    def _model(self, prompt: Prompt) -> Model:
        return self.models[prompt.recipe.precision]


def _rows(runs: Iterable[range]) -> list[int]:
    return sorted({*chain.from_iterable(runs)})


def _pick(hidden: Tensor, rows: Sequence[int]) -> Tensor:
    return hidden.index_select(0, upload(rows, hidden.device))
