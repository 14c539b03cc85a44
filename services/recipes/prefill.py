"""Prefills prompts under their recipes.

A recipe with a split runs the prompt's body through the lower layers, chunk by chunk, and fills the
upper layers' cache from the seams. The last few tokens then go through the layers as a probe, whose
attention chooses the rows to repair. Finally those rows, the first rows and the tail go through the
upper layers together, replacing their fill. Leading rows that have been deepened (all run through
the upper layers) need none of this.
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

_PROBE_CONTEXT_ROWS = 256  # the rows before the probe that upper recurrent layers scan


class Prefiller:
    """Runs prefills: `advance` takes a batch of chunks, and `finish` completes one prompt."""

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
        """Runs this many more tokens of each prompt, in one batch for each recipe.

        Each count must be one that `Prompt.chunk` allows. This does not wait for the device.
        """
        for recipe in dict.fromkeys(prompt.recipe for prompt in counts):
            self._advance(recipe, {p: count for p, count in counts.items() if p.recipe == recipe})

    @torch.inference_mode()
    def finish(self, prompt: Prompt) -> PrefillOutcome:
        """Runs the repairs and the tail, once nothing remains to advance."""
        recipe, length = prompt.recipe, len(prompt.tokens)
        if recipe.split is None:
            return PrefillOutcome()
        if recipe.is_thin:
            return PrefillOutcome(gaps(range(FIRST_ROWS, prompt.done), []))
        tail = range(max(length - recipe.tail_rows(length), prompt.deep), length)
        first = range(prompt.deep, min(FIRST_ROWS, tail.start))
        candidates = range(max(prompt.deep, FIRST_ROWS), tail.start)
        runs = self._choose_repairs(prompt, first, candidates)
        if recipe.drops:
            kept = [
                range(max(span.start, candidates.start), min(span.stop, candidates.stop))
                for span in prompt.keep
            ]
            chosen = _sorted_rows([*runs, *kept])
            rewritten = self._run_survivors(prompt, [*first, *chosen, *tail])
        else:
            chosen = _sorted_rows(runs)
            self._run_repairs(prompt, runs, [first, tail])
            rewritten = [*first, *chosen, *range(tail.start, prompt.done)]
        self._model(prompt).device.synchronize()
        return PrefillOutcome(gaps(candidates, chosen), len(first) + len(chosen), rewritten)

    @torch.inference_mode()
    def deepen(self, prompt: Prompt, count: int) -> None:
        """Runs `count` more of the leading rows through the upper layers, from their seams."""
        self._run_upper(prompt, range(prompt.deep, prompt.deep + count))
        self._model(prompt).device.synchronize()
        prompt.deep += count

    @torch.inference_mode()
    def fill(self, prompt: Prompt, rows: range) -> None:
        """Fills the upper layers of rows whose lower layers and seams came from a cache."""
        seams = self.seams_of(prompt)[rows.start : rows.stop]
        self._fill(prompt.recipe, prompt.recipe.split or 0, seams, self._plan(prompt, rows))

    @torch.inference_mode()
    def seams_of(self, prompt: Prompt) -> Tensor:
        """Returns the prompt's seams [tokens, hidden], which are allocated on first use."""
        if prompt.seams is None:
            model = self._model(prompt)
            shape = len(prompt.tokens), model.spec.hidden
            prompt.seams = torch.empty(shape, dtype=model.device.dtype, device=model.device.place)
        return prompt.seams

    def encode(self, prompt: Prompt, rows: range) -> list[int]:
        """Encodes the image tiles that overlap these rows, and returns their first positions."""
        vision = self._model(prompt).spec.vision
        overlapping = range(rows.start + 1 - (vision.tokens if vision else 0), rows.stop)
        if starts := [start for start in prompt.images.tiles if start in overlapping]:
            assert self._encoder is not None
            self._encoder.encode(prompt.images, starts)
        return starts

    def run(self, prompt: Prompt, chunk_tokens: int) -> PrefillOutcome:
        """Prefills the rest of one prompt, in a batch of its own."""
        while prompt.remaining:
            self.advance({prompt: prompt.chunk(chunk_tokens)})
        self._model(prompt).device.synchronize()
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
            adapters = model.adapters_of([(prompt.adapter, n) for prompt, n in counts.items()])
            layers = range(model.spec.layers)
            model.run(hidden, batch, layers, scan=scan, cache_only=True, adapters=adapters)
        else:
            seams = model.run(hidden, batch, range(recipe.split), scan=scan)
            if any(recipe.skips_layers(len(prompt.tokens)) for prompt in counts):
                self._fill(recipe, recipe.split, seams, batch)
            for prompt, chunk_seams in zip(counts, seams.split(list(counts.values())), strict=True):
                self.seams_of(prompt)[prompt.done : prompt.done + len(chunk_seams)] = chunk_seams
        for prompt, count in counts.items():
            prompt.done += count

    def _embed(self, prompt: Prompt, rows: range) -> Tensor:
        model, images = self._model(prompt), prompt.images
        tokens = prompt.tokens[rows.start : rows.stop]
        if not (starts := self.encode(prompt, rows)):
            return model.embed(tokens)
        hidden = model.embed([token if token < model.spec.vocabulary else 0 for token in tokens])
        for start in starts:
            tile = images.encoded[images.tiles[start]][
                max(rows.start - start, 0) : rows.stop - start
            ]
            hidden[max(start - rows.start, 0) :][: len(tile)] = tile
        return hidden

    def _choose_repairs(self, prompt: Prompt, first: range, candidates: range) -> list[range]:
        """Runs the last rows through the lower layers. Returns the runs to repair, best first."""
        recipe, model = prompt.recipe, self._model(prompt)
        last = range(prompt.done, len(prompt.tokens))
        # Decode sees no row that the window has passed, so repairing one would gain little.
        visible = min(len(prompt.tokens) - prompt.deep, model.spec.window or len(prompt.tokens))
        candidates = range(max(candidates.start, len(prompt.tokens) - visible), candidates.stop)
        count = recipe.repair_rows(visible) if candidates else 0
        batch = self._plan(prompt, last)
        probe = repair.Probe(model, batch.batch, last)
        watch = probe.watch if count and recipe.choose in ("probe", "lower", "debiased") else None
        hidden = self._embed(prompt, last)
        seams = self.seams_of(prompt)
        lower, scan = range(recipe.split or 0), StatefulScan([(prompt.state, last)])
        seams[last.start :] = model.run(hidden, batch, lower, scan=scan, watch=watch)
        if recipe.prunes_images:
            return sharp.survivors(model, prompt, candidates)
        if not count:
            return []
        if recipe.choose == "probe":
            self._run_probe(prompt, first, last, probe.watch)
        scores = (
            repair.at_random(candidates)
            if recipe.choose == "random"
            else probe.run_scores(candidates)
        )
        if recipe.choose == "debiased":
            candidate_seams = seams[candidates.start : candidates.stop]
            scores = repair.without_repeats(repair.debiased(scores), candidate_seams, count)
        return repair.best_runs(scores, count, candidates)

    def _run_repairs(self, prompt: Prompt, runs: Sequence[range], always: Sequence[range]) -> None:
        """Runs the repaired `runs`, which come best first, and `always` through the upper layers.

        At each of the recipe's exits the worse half of the runs stop, and are filled from there.
        """
        recipe, model = prompt.recipe, self._model(prompt)
        rows, layer = _sorted_rows([*runs, *always]), recipe.split or 0
        hidden = _select_rows(self.seams_of(prompt), rows)
        for exit_layer in recipe.exits:
            hidden = model.run(hidden, self._plan(prompt, rows), range(layer, exit_layer))
            indexes = {row: index for index, row in enumerate(rows)}
            runs, exiting = runs[: len(runs) // 2], _sorted_rows(runs[len(runs) // 2 :])
            if exiting:
                exiting_hidden = _select_rows(hidden, [indexes[row] for row in exiting])
                self._fill(recipe, exit_layer, exiting_hidden, self._plan(prompt, exiting))
            rows, layer = _sorted_rows([*runs, *always]), exit_layer
            hidden = _select_rows(hidden, [indexes[row] for row in rows])
        upper, scan = range(layer, model.spec.layers), None
        if model.spec.recurrence:
            state = RecurrentState(marks={len(prompt.tokens) - 1: prompt.final_memories})
            scan = self._merged_scan(prompt, self.seams_of(prompt), rows, state)
        model.run(hidden, self._plan(prompt, rows), upper, scan=scan, cache_only=True)

    def _run_survivors(self, prompt: Prompt, rows: Sequence[int]) -> Sequence[int]:
        """Runs the rows that pruning kept through the upper layers, and returns their slots.

        `engine/bands.py` explains how the slots are packed.
        """
        model, slots = self._model(prompt), range(len(rows))
        dropped = len(prompt.tokens) - len(rows)
        rope_offsets = [row - dropped - slot for slot, row in enumerate(rows)]
        batch = RotatedAttention(
            self._plan(prompt, slots), Rotation(rope_offsets, model.frequencies)
        )
        upper = range(prompt.recipe.split or 0, model.spec.layers)
        model.run(_select_rows(self.seams_of(prompt), rows), batch, upper, cache_only=True)
        return slots

    def _run_probe(self, prompt: Prompt, first: range, last: range, watch: LayerHook) -> None:
        scan = None
        if self._model(prompt).spec.recurrence:
            between = range(max(last.start - _PROBE_CONTEXT_ROWS, first.stop), last.start)
            seams = _select_rows(self.seams_of(prompt), [*first, *between, *last])
            indexes = [*range(len(first)), *range(len(seams) - len(last), len(seams))]
            scan = self._merged_scan(prompt, seams, indexes, RecurrentState())
        self._run_upper(prompt, [*first, *last], scan, watch)

    def _merged_scan(
        self, prompt: Prompt, seams: Tensor, indexes: Sequence[int], state: RecurrentState
    ) -> MergedScan:
        fill = self._fill_of(prompt.recipe, prompt.recipe.split or 0)
        return MergedScan(fill.input_of, seams, indexes, state)

    def _run_upper(
        self,
        prompt: Prompt,
        rows: Sequence[int],
        scan: MergedScan | None = None,
        watch: LayerHook | None = None,
    ) -> None:
        model = self._model(prompt)
        upper = range(prompt.recipe.split or 0, model.spec.layers)
        seams = _select_rows(self.seams_of(prompt), rows)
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


def _sorted_rows(runs: Iterable[range]) -> list[int]:
    return sorted({*chain.from_iterable(runs)})


def _select_rows(hidden: Tensor, rows: Sequence[int]) -> Tensor:
    return hidden.index_select(0, upload(rows, hidden.device))
