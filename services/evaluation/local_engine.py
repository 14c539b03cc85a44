"""Runs prefill and decode in one process, as the two workers would run them."""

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
    """Decodes after a prefilled prompt. It is valid until the cache is used for another."""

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
        self._state, self._state_length = RecurrentState(dict(self.memories)), -1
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
        """Whether a wrong draft is harmless: it can neither cause a repair nor advance a state."""
        return not self.memories and self._checker is None

    @torch.inference_mode()
    def logits(self, answer: Sequence[int], known: int = 0) -> Tensor:
        """Returns the logits for each answer position from `known` up to `len(answer)`.

        Earlier positions must already have been asked for, with the same tokens before them.
        """
        tokens, last = [self._prompt.tokens[-1], *answer], len(self._prompt.tokens) - 1
        if self.memories and known != self._state_length:  # recurrent layers cannot go back
            self._state = RecurrentState(dict(self.memories))
            if known:
                self._decoder.step([self._chunk(tokens[:known], last)])
        tokens, start, self._state_length = tokens[known:], last + known, len(tokens)
        if self._checker is None:
            return self._decoder.logits(self._chunk(tokens, start))
        return self._checked_logits(self._checker, tokens, start)

    def _checked_logits(self, checker: Checker, tokens: Sequence[int], start: int) -> Tensor:
        """Keeps each step's rows up to the first that calls for a repair, as a worker does."""
        kept: list[Tensor] = []
        while len(kept) < len(tokens):
            step_tokens, position = tokens[len(kept) :][:CHECKED_ROWS], start + len(kept)
            chunk = replace(self._chunk(step_tokens, position), sampling=SamplingParams())
            output = self._decoder.forward(
                [replace(chunk, sampled_rows=len(step_tokens), is_checked=True)]
            )
            assert output.logits is not None
            assert output.key_weights is not None
            thresholds = [checker.threshold] * len(step_tokens)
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
    """Prefills the common prefix of several prompts once, under one recipe."""

    @torch.inference_mode()
    def __init__(
        self,
        engine: "LocalEngine",
        prompts: Sequence[Sequence[int]],
        recipe: Recipe,
        images: PromptImages,
    ) -> None:
        self._engine = engine
        blocks = range(engine.decoder.model.cache.blocks)
        candidates = [Prompt(tokens, blocks, recipe, images=images) for tokens in prompts]
        limits = [p.remaining if recipe.sparsity == "none" else p.sparse_tokens for p in candidates]
        shared = min(shared_length([tokens[:-1] for tokens in prompts]), *limits)
        shared -= shared % SPARSE_GRID
        self._prefix = prefix = max(candidates, key=lambda prompt: len(prompt.tokens))
        engine.prefiller.encode(prefix, range(len(prefix.tokens)))
        started_s = time.perf_counter()
        while prefix.done < shared:
            engine.prefiller.advance({prefix: min(engine.chunk_tokens, shared - prefix.done)})
            if recipe.deepens and not recipe.skips_layers(len(prefix.tokens)):
                engine.prefiller.deepen(prefix, prefix.done - prefix.deep)
        self._shared_s = time.perf_counter() - started_s
        self.first_token_s = 0.0  # of the latest prompt, had it come alone
        self._pages = engine.pages(shared)
        self._saved = None if recipe.split is None else self._pages.clone()

    @torch.inference_mode()
    def continue_with(self, tokens: Sequence[int], keep: Sequence[range] = ()) -> Continuation:
        """Prefills the rest of one of the prompts, and returns its continuation."""
        engine, prefix = self._engine, self._prefix
        means, state = dict(prefix.key_means), RecurrentState(dict(prefix.state.memories))
        prompt = replace(prefix, tokens=tokens, keep=keep, seams=None, key_means=means, state=state)
        if self._saved is not None and prefix.seams is not None:
            self._pages.copy_(self._saved)
            engine.prefiller.seams_of(prompt)[: prompt.done] = prefix.seams[: prompt.done]
        engine.decoder.model.device.synchronize()
        started_s = time.perf_counter()
        outcome = engine.prefiller.run(prompt, engine.chunk_tokens)
        continuation = Continuation(engine.decoder, prompt, outcome)
        self.first_token_s = self._shared_s + time.perf_counter() - started_s
        return continuation


class LocalEngine:
    """A prefiller and a decoder that share one KV cache."""

    def __init__(self, prefiller: Prefiller, decoder: Decoder) -> None:
        self.prefiller = prefiller
        self.decoder = decoder
        self.chunk_tokens = CHUNK_TOKENS[decoder.model.device.place.type]

    def read(
        self, prompts: Sequence[Sequence[int]], recipe: Recipe, images: PromptImages | None = None
    ) -> SharedPrefill:
        """Prefills the prompts' common prefix. This invalidates any earlier continuation."""
        return SharedPrefill(self, prompts, recipe, images or PromptImages())

    def pages(self, tokens: int) -> Tensor:
        """Returns a view of the blocks that hold a prompt's first tokens, in every layer."""
        cache = self.decoder.model.cache
        return cache.layers[:, : blocks_for(tokens, cache.block_size)]


def load_decoder(
    checkpoint: Checkpoint, device: Device, tokens: int
) -> tuple[ModelLoader, Decoder]:
    """Loads the model in full precision, with a KV cache of this many tokens."""
    loader = ModelLoader(Weights(checkpoint.folder), checkpoint.spec, device)
    spec, blocks = checkpoint.spec, blocks_for(tokens, _BLOCK_SIZE)
    cache = PagedCache(spec, blocks, _BLOCK_SIZE, device, seam_pages(spec))
    return loader, Decoder(Model(loader, device.kernels.linear, cache), loader.head())


def bytes_needed(
    spec: ModelSpec, device: Device, recipes: Iterable[Recipe], cache_tokens: int, longest: int
) -> int:
    """Returns the memory that a local engine needs, with a copy of a shared prefix's cache."""
    size = device.dtype.itemsize
    loaded = dict.fromkeys((recipe.precision for recipe in (EXACT, *recipes)), spec.layers)
    rest = 2 * spec.vocabulary * spec.hidden + (cache_tokens + longest) * spec.token_width
    return layer_bytes(spec, loaded, size, device.place.type) + size * rest
