"""Prefill and decode in one process, as the two workers would do them."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels.interface import SequenceSlice
from shoal.services.engine.bands import Band
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.layers.vision_encoder import PromptImages
from shoal.services.engine.model import Model
from shoal.services.engine.sampling.sampler import SamplingParams
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.state import RecurrentState
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.engine.weights.tensors import Weights
from shoal.services.evaluation.questions import shared_length
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.recipes.attended import attended_by_row
from shoal.services.recipes.checking import CHECKED_ROWS, Checker, Repair, filled_flags
from shoal.services.recipes.loading import layer_bytes
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import PrefillOutcome, Prompt
from shoal.services.recipes.recipe import EXACT, SPARSE_GRID, Recipe
from shoal.services.recipes.seams import run_repairs, seam_pages, write_seams
from shoal.services.scheduler.core.chunking import CHUNK_TOKENS

_BLOCK_SIZE = 16


class Continuation:
    """What follows a prompt that has been prefilled. Valid until the cache is used for another."""

    @torch.inference_mode()
    def __init__(self, decoder: Decoder, prompt: Prompt, outcome: PrefillOutcome) -> None:
        """Takes the decode worker's first step."""
        recipe, tokens, model = prompt.recipe, prompt.tokens, decoder.model
        self.outcome = outcome
        self._decoder = decoder
        self._prompt = prompt
        self._bands: list[Band] = []
        self._checker = None
        self.memories = prompt.final_memories  # from which each answer starts
        self._state, self._state_at = RecurrentState(dict(self.memories)), -1
        first, start = recipe.opening_rows(len(tokens)), recipe.decode_start(len(tokens))
        if recipe.drops and recipe.split is not None:
            upper = range(recipe.split, model.spec.layers)
            self._bands = [Band(upper, prompt.blocks, outcome.shallow, first)]
        if recipe.decode_repair and outcome.left:
            assert prompt.seams is not None
            write_seams(model, SequenceSlice(range(len(tokens)), prompt.blocks), prompt.seams)
            self._checker = Checker(recipe, filled_flags(len(tokens), outcome.left))
        opening = [self._chunk(tokens[:first], 0)] if first else []
        if self._checker is None:
            decoder.step(
                [*opening, replace(self._chunk(tokens[start:], start), sampling=SamplingParams())]
            )
            return
        if recipe.is_thin:
            decoder.step([*opening, self._chunk(tokens[start:], start)])
        self._checked_logits(self._checker, tokens[-1:], len(tokens) - 1)

    @property
    def can_take_drafts(self) -> bool:
        """Whether a wrong guess is harmless. It could cause a repair, or advance a state."""
        return not self.memories and self._checker is None

    @torch.inference_mode()
    def logits(self, answer: Sequence[int], known: int = 0) -> Tensor:
        """For each place from `known` to the one after the answer, the logits that predict it.

        Earlier places must have been asked for, with the same tokens before them.
        """
        tokens, last = [self._prompt.tokens[-1], *answer], len(self._prompt.tokens) - 1
        if self.memories and known != self._state_at:  # recurrent layers cannot go back
            self._state = RecurrentState(dict(self.memories))
            if known:
                self._decoder.step([self._chunk(tokens[:known], last)])
        tokens, start, self._state_at = tokens[known:], last + known, len(tokens)
        if self._checker is None:
            return self._decoder.logits(self._chunk(tokens, start))
        return self._checked_logits(self._checker, tokens, start)

    def _checked_logits(self, checker: Checker, tokens: Sequence[int], start: int) -> Tensor:
        """Keeps each step's rows up to the first that calls for a repair, as a worker does."""
        kept: list[Tensor] = []
        while len(kept) < len(tokens):
            some, position = tokens[len(kept) :][:CHECKED_ROWS], start + len(kept)
            chunk = replace(self._chunk(some, position), sampling=SamplingParams())
            output = self._decoder.forward(
                [replace(chunk, sampled_rows=len(some), is_checked=True)]
            )
            assert output.logits is not None
            assert output.key_weights is not None
            thresholds = [checker.threshold] * len(some)
            attended = attended_by_row(output.key_weights, output.logits, thresholds)
            for row, logits in enumerate(output.logits.to(torch.float32, copy=True)):
                if rows := checker.take_repair(position + row, attended[row]):
                    run_repairs(self._decoder.model, [Repair(checker.split, rows, chunk.blocks)])
                    break
                kept.append(logits)
        return torch.stack(kept)

    def _chunk(self, tokens: Sequence[int], start: int) -> SequenceChunk:
        return SequenceChunk(
            tokens, start, self._prompt.blocks, bands=self._bands, state=self._state
        )


class SharedPrefill:
    """Prompts that open alike, under one recipe. What they share is prefilled only once."""

    @torch.inference_mode()
    def __init__(
        self,
        lab: "LocalEngine",
        prompts: Sequence[Sequence[int]],
        recipe: Recipe,
        pictures: PromptImages,
    ) -> None:
        self._lab = lab
        blocks = range(lab.decoder.model.cache.blocks)
        each = [Prompt(tokens, blocks, recipe, pictures=pictures) for tokens in prompts]
        most = [p.remaining if recipe.sparsity == "none" else p.sparse_tokens for p in each]
        shared = min(shared_length([one[:-1] for one in prompts]), *most)
        shared -= shared % SPARSE_GRID
        self._opening = opening = max(each, key=lambda prompt: len(prompt.tokens))
        lab.prefiller.encode(opening, range(len(opening.tokens)))
        started_s = time.perf_counter()
        while opening.done < shared:
            lab.prefiller.advance({opening: min(lab.chunk_tokens, shared - opening.done)})
            if recipe.deepens and not recipe.skips_layers(len(opening.tokens)):
                lab.prefiller.deepen(opening, opening.done - opening.deep)
        self._shared_s = time.perf_counter() - started_s
        self.first_token_s = 0.0  # of the latest prompt, had it come alone
        self._pages = lab.pages(shared)
        self._saved = None if recipe.split is None else self._pages.clone()

    @torch.inference_mode()
    def sequel(self, tokens: Sequence[int], keep: Sequence[range] = ()) -> Continuation:
        """Of one of the prompts."""
        lab, opening = self._lab, self._opening
        means, state = dict(opening.key_means), RecurrentState(dict(opening.state.memories))
        prompt = replace(
            opening, tokens=tokens, keep=keep, seams=None, key_means=means, state=state
        )
        if self._saved is not None and opening.seams is not None:
            self._pages.copy_(self._saved)
            lab.prefiller.seams_of(prompt)[: prompt.done] = opening.seams[: prompt.done]
        lab.decoder.model.device.synchronize()
        started_s = time.perf_counter()
        sequel = Continuation(lab.decoder, prompt, lab.prefiller.run(prompt, lab.chunk_tokens))
        self.first_token_s = self._shared_s + time.perf_counter() - started_s
        return sequel


class LocalEngine:
    def __init__(self, prefiller: Prefiller, decoder: Decoder) -> None:
        """They share a cache."""
        self.prefiller = prefiller
        self.decoder = decoder
        self.chunk_tokens = CHUNK_TOKENS[decoder.model.device.place.type]

    def read(
        self, prompts: Sequence[Sequence[int]], recipe: Recipe, pictures: PromptImages | None = None
    ) -> SharedPrefill:
        return SharedPrefill(self, prompts, recipe, pictures or PromptImages())

    def pages(self, tokens: int) -> Tensor:
        """A view of the blocks of a prompt's first tokens, in every layer."""
        cache = self.decoder.model.cache
        return cache.layers[:, : blocks_for(tokens, cache.block_size)]


def load_decoder(
    checkpoint: Checkpoint, device: Device, tokens: int
) -> tuple[ModelLoader, Decoder]:
    """With a cache of so many tokens."""
    loader = ModelLoader(Weights(checkpoint.folder), checkpoint.spec, device)
    spec, blocks = checkpoint.spec, blocks_for(tokens, _BLOCK_SIZE)
    cache = PagedCache(spec, blocks, _BLOCK_SIZE, device, seam_pages(spec))
    return loader, Decoder(Model(loader, device.kernels.linear, cache), loader.head())


def bytes_needed(
    spec: ModelSpec, device: Device, recipes: Iterable[Recipe], cache_tokens: int, longest: int
) -> int:
    """For a lab of these recipes. A reading keeps a copy of its opening's cache."""
    size = device.dtype.itemsize
    loaded = dict.fromkeys((recipe.precision for recipe in (EXACT, *recipes)), spec.layers)
    rest = 2 * spec.vocabulary * spec.hidden + (cache_tokens + longest) * spec.token_width
    return layer_bytes(spec, loaded, size, device.place.type) + size * rest
