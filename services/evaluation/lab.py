"""Prefill and decode in one process, as the two workers would do them."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal.services.engine.bands import Band
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.checkpoint import Checkpoint
from shoal.services.engine.decoder import Decoder, SequenceChunk
from shoal.services.engine.device import Device
from shoal.services.engine.encoder import Pictures
from shoal.services.engine.loader import Loader
from shoal.services.engine.model import Model
from shoal.services.engine.sampling import Sampling
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.state import State
from shoal.services.engine.weights import Weights
from shoal.services.evaluation.questions import shared_length
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.recipes.loading import layer_bytes
from shoal.services.recipes.mending import Mender
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.prompt import Outcome, Prompt
from shoal.services.recipes.recipe import EXACT, SPARSE_GRID, Recipe
from shoal.services.scheduler.chunking import CHUNK_TOKENS

_BLOCK_SIZE = 16


class Sequel:
    """What follows a prompt that has been prefilled. Valid until the cache is used for another."""

    def __init__(self, decoder: Decoder, prompt: Prompt, outcome: Outcome) -> None:
        """Takes the decode worker's first step."""
        recipe, tokens, model = prompt.recipe, prompt.tokens, decoder.model
        self.outcome = outcome
        self._decoder = decoder
        self._prompt = prompt
        self._bands: list[Band] = []
        self._mender = None
        self.memories = prompt.final_memories  # from which each answer starts
        self._state, self._state_at = State(dict(self.memories)), -1
        first, start = recipe.opening_rows(len(tokens)), recipe.decode_start(len(tokens))
        if recipe.drops and recipe.split is not None:
            upper = range(recipe.split, model.spec.layers)
            self._bands = [Band(upper, prompt.blocks, outcome.shallow, first)]
        if recipe.decode_repair and outcome.left:
            self._mender = Mender(model, recipe, prompt.blocks, outcome.left, self._seams)
        opening = [self._feed(tokens[:first], 0)] if first else []
        decoder.step([*opening, replace(self._feed(tokens[start:], start), sampling=Sampling())])

    @torch.inference_mode()
    def logits(self, answer: Sequence[int], known: int = 0) -> Tensor:
        """For each place from `known` to the one after the answer, the logits that predict it.

        Earlier places must have been asked for, with the same tokens before them.
        """
        tokens, last = [self._prompt.tokens[-1], *answer], len(self._prompt.tokens) - 1
        if self.memories and known != self._state_at:  # recurrent layers cannot go back
            self._state = State(dict(self.memories))
            if known:
                self._decoder.step([self._feed(tokens[:known], last)])
        tokens, start, self._state_at = tokens[known:], last + known, len(tokens)
        if self._mender is None:
            return self._decoder.logits(self._feed(tokens, start))
        rows = []
        for position, token in enumerate(tokens, start):
            watch = partial(self._mender.watch, row=0, position=position)
            rows.append(self._decoder.logits(self._feed([token], position), watch))
            self._mender.mend()
        return torch.cat(rows)

    def _feed(self, tokens: Sequence[int], start: int) -> SequenceChunk:
        return SequenceChunk(
            tokens, start, self._prompt.blocks, bands=self._bands, state=self._state
        )

    def _seams(self, rows: Sequence[int]) -> Tensor:
        assert self._prompt.seams is not None
        return self._prompt.seams[list(rows)]


class Reading:
    """Prompts that open alike, under one recipe. What they share is prefilled only once."""

    @torch.inference_mode()
    def __init__(
        self, lab: "Lab", prompts: Sequence[Sequence[int]], recipe: Recipe, pictures: Pictures
    ) -> None:
        self._lab = lab
        blocks = range(lab.decoder.model.cache.blocks)
        each = [Prompt(tokens, blocks, recipe, pictures=pictures) for tokens in prompts]
        most = [p.remaining if recipe.sparsity == "none" else p.sparse_tokens for p in each]
        shared = min(shared_length([one[:-1] for one in prompts]), *most)
        shared -= shared % SPARSE_GRID
        lab.prefiller.encode(each[0], range(len(prompts[0])))
        started_s = time.perf_counter()
        self._opening = opening = each[0]
        while opening.done < shared:
            lab.prefiller.advance({opening: min(lab.chunk_tokens, shared - opening.done)})
        self._shared_s = time.perf_counter() - started_s
        self.first_token_s = 0.0  # of the latest prompt, had it come alone
        self._pages = lab.pages(shared)
        self._saved = None if recipe.split is None else self._pages.clone()

    @torch.inference_mode()
    def sequel(self, tokens: Sequence[int], keep: Sequence[range] = ()) -> Sequel:
        """Of one of the prompts."""
        lab, opening = self._lab, self._opening
        means, state = dict(opening.key_means), State(dict(opening.state.memories))
        prompt = replace(
            opening, tokens=tokens, keep=keep, seams=None, key_means=means, state=state
        )
        if self._saved is not None and opening.seams is not None:
            self._pages.copy_(self._saved)
            lab.prefiller.seams_of(prompt)[: prompt.done] = opening.seams[: prompt.done]
        lab.decoder.model.device.synchronize()
        started_s = time.perf_counter()
        sequel = Sequel(lab.decoder, prompt, lab.prefiller.run(prompt, lab.chunk_tokens))
        self.first_token_s = self._shared_s + time.perf_counter() - started_s
        return sequel


class Lab:
    def __init__(self, prefiller: Prefiller, decoder: Decoder) -> None:
        """They share a cache."""
        self.prefiller = prefiller
        self.decoder = decoder
        self.chunk_tokens = CHUNK_TOKENS[decoder.model.device.place.type]

    def read(
        self, prompts: Sequence[Sequence[int]], recipe: Recipe, pictures: Pictures | None = None
    ) -> Reading:
        return Reading(self, prompts, recipe, pictures or Pictures())

    def pages(self, tokens: int) -> Tensor:
        """A view of the blocks of a prompt's first tokens, in every layer."""
        cache = self.decoder.model.cache
        return cache.layers[:, : blocks_for(tokens, cache.block_size)]


def load_decoder(checkpoint: Checkpoint, device: Device, tokens: int) -> tuple[Loader, Decoder]:
    """With a cache of so many tokens."""
    loader = Loader(Weights(checkpoint.folder), checkpoint.spec, device)
    cache = PagedCache(checkpoint.spec, blocks_for(tokens, _BLOCK_SIZE), _BLOCK_SIZE, device)
    return loader, Decoder(Model(loader, device.kernels.linear, cache), loader.head())


def bytes_needed(
    spec: ModelSpec, device: Device, recipes: Iterable[Recipe], cache_tokens: int, longest: int
) -> int:
    """For a lab of these recipes. A reading keeps a copy of its opening's cache."""
    size = device.dtype.itemsize
    loaded = dict.fromkeys((recipe.precision for recipe in (EXACT, *recipes)), spec.layers)
    rest = 2 * spec.vocabulary * spec.hidden + (cache_tokens + longest) * spec.token_width
    return layer_bytes(spec, loaded, size, device.place.type) + size * rest
