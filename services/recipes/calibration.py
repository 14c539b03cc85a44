"""Makes a model's profile: writes text, fits the fill maps on it, and chooses the recipes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from shoal.services.engine.cache import PagedCache
from shoal.services.engine.checkpoint import Checkpoint
from shoal.services.engine.decoder import Decoder
from shoal.services.engine.device import Device
from shoal.services.engine.llama import LlamaLoader
from shoal.services.engine.memory import GIB, require_memory
from shoal.services.engine.model import Model
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights import Weights
from shoal.services.errors import ShoalError
from shoal.services.quality.needles import make_needle, split_sentences
from shoal.services.quality.trials import Trial
from shoal.services.recipes import corpus, ridge, search
from shoal.services.recipes.fill import Fill, FillMap, RidgeFill
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Precision

_BLOCK_SIZE = 16
_HOLD_OUT_EVERY = 8
_CACHE_BYTES = 2 * GIB
_FIRST_SEED = 2**40  # far from the seeds that benchmarks report on


class Stage(Protocol):
    """Shows a step's progress. The context yields a function to call with each amount done."""

    def __call__(
        self, title: str, total: int | None
    ) -> AbstractContextManager[Callable[[int], None]]: ...


@dataclass(frozen=True)
class Effort:
    tokens: int  # of text, for fitting and holding out
    trials: int = 8
    trial_tokens: int = 1024

    @classmethod
    def usual(cls, spec: ModelSpec) -> "Effort":
        """A map has `hidden` inputs, so a wider model needs more text."""
        return cls(tokens=max(16 * spec.hidden, 2 * corpus.FEWEST_TOKENS))


def calibrate(
    checkpoint: Checkpoint, device: Device, text: str | None, effort: Effort, stage: Stage
) -> Profile:
    """Without `text`, the model writes its own. The kernels take over torch's threads."""
    threads = torch.get_num_threads()
    device.kernels.use_threads(threads, 0)
    spec = checkpoint.spec
    splits = search.candidate_splits(spec.layers)
    tokenizer = Tokenizer(checkpoint.folder)
    cache_tokens = _require_room(spec, device, splits)
    documents = None if text is None else corpus.documents(tokenizer, text, effort.tokens)

    loader = LlamaLoader(Weights(checkpoint.folder), spec, device)
    cache = PagedCache(spec, cache_tokens // _BLOCK_SIZE, _BLOCK_SIZE, device)
    decoder = Decoder(Model(loader, device.kernels.linear, cache), loader.head())
    if documents is None:
        with stage("Writing calibration text", effort.tokens) as advance:
            written = corpus.write_text(decoder, tokenizer, effort.tokens, advance)
        documents = corpus.documents(tokenizer, written, effort.tokens)
    # The trials' facts are buried in text that the maps were not fitted on.
    held_out = documents[::_HOLD_OUT_EVERY]
    training = [document for index, document in enumerate(documents) if index % _HOLD_OUT_EVERY]
    with stage("Fitting fill maps", len(documents) + len(splits)) as advance:
        torch.set_num_threads(threads)  # for the regression
        maps = _fit_maps(decoder, tokenizer, splits, training, held_out, advance)
        device.kernels.use_threads(threads, 0)

    prose = split_sentences(" ".join(held_out))
    # Even seeds ask for a number, which a model has only one way to write.
    seeds = range(_FIRST_SEED, _FIRST_SEED + 2 * effort.trials, 2)
    needles = [make_needle(tokenizer, effort.trial_tokens, seed, prose) for seed in seeds]
    trials = [Trial.of(needle, tokenizer) for needle in needles]
    int8 = Model(loader, device.kernels.int8_linear, cache)
    fills: dict[tuple[Precision, int], Fill] = {
        ("int8", split): RidgeFill(fill_map, int8) for split, fill_map in maps.items()
    }
    prefiller = Prefiller({"full": decoder.model, "int8": int8}, fills)
    with stage("Trying recipes", None) as advance:
        judge = search.Judge(prefiller, decoder, trials, advance)
        found = {
            name: judge.cheapest(search.candidates(splits), budget)
            for name, budget in search.BUDGETS.items()
        }
    recipes = {"exact": EXACT} | {name: recipe for name, (recipe, _) in found.items()}
    quality = {name: measured for name, (_, measured) in found.items()}
    return Profile(recipes, maps, quality).only(recipes)


def _fit_maps(
    decoder: Decoder,
    tokenizer: Tokenizer,
    splits: Sequence[int],
    training: Sequence[str],
    held_out: Sequence[str],
    advance: Callable[[int], None],
) -> dict[int, FillMap]:
    def tokenised(documents: Sequence[str]) -> Iterator[list[int]]:
        for index, document in enumerate(documents):
            yield tokenizer.encode(document) if index % 2 else tokenizer.encode_request(document)
            advance(1)

    fitting = ridge.collect(decoder, tokenised(training), splits)
    checking = ridge.collect(decoder, tokenised(held_out), splits)
    maps = {}
    for split in splits:
        maps[split] = ridge.fit(decoder.model, split, fitting.pop(split), checking.pop(split))
        advance(1)
    return maps


def _require_room(spec: ModelSpec, device: Device, splits: Sequence[int]) -> int:
    """Returns the tokens of cache to allocate."""
    if spec.context < 2 * corpus.DOCUMENT_TOKENS:
        raise ShoalError(
            f"a context of {spec.context} tokens is too short to calibrate; use --recipes exact"
        )
    token_bytes = spec.layers * spec.kv_width * device.dtype.itemsize
    cache_tokens = corpus.cache_tokens(_CACHE_BYTES // token_bytes)
    numbers = spec.layer_parameters + 2 * spec.vocabulary * spec.hidden
    sums = sum(2 * 8 * spec.hidden * (spec.layers - split) * spec.kv_width for split in splits)
    weights = numbers * device.dtype.itemsize + spec.layer_parameters  # and their 8-bit copy
    needed = weights + sums + cache_tokens * token_bytes
    require_memory("calibration", needed, device.place.type, "use a 16-bit --dtype")
    return cache_tokens
