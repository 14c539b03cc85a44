"""Makes a model's profile, or adds to it: fits the fill maps, and chooses and measures recipes."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from shoal.services.calibration import corpus, notebook, surveys
from shoal.services.calibration.fitting import fit_maps
from shoal.services.calibration.judging import Budget, Judge
from shoal.services.calibration.search import PRECISIONS, Search, candidate_splits
from shoal.services.engine.checkpoint import Checkpoint
from shoal.services.engine.device import Device
from shoal.services.engine.memory import GIB, require_memory
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.errors import ShoalError
from shoal.services.evaluation.examiner import Examiner
from shoal.services.evaluation.lab import Lab, bytes_needed, load_decoder
from shoal.services.evaluation.needles import split_sentences
from shoal.services.evaluation.questions import ANSWER_TOKENS, Question
from shoal.services.evaluation.sources import library_code, library_prose
from shoal.services.evaluation.trials import Trial, trials_on_one_text
from shoal.services.recipes.fill import FillMap, MapKey, map_outputs, maps_needed
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.presets import preset, require_fitting
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.stages import Stage

_CACHE_BYTES = 2 * GIB
_FIRST_SEED = 2**40  # far from the seeds that evaluations report on
_CHARS_PER_TOKEN = 8  # generous
_MEASURED = ("pop", "minference")  # presets that need a survey, and no map
_SURVEYED = 2  # texts
_PRICED_AT = 2  # times the trials' length, since a recipe also serves longer prompts


@dataclass(frozen=True)
class Effort:
    tokens: int  # of text, for fitting and holding out
    trial_tokens: int
    texts: int = 4  # each has two questions and two continuations
    # For each budget, after the lowest split is found. Only many texts can tell neighbours apart.
    tries: int = 0

    @classmethod
    def usual(cls, spec: ModelSpec, trial_tokens: int, thorough: bool = False) -> "Effort":
        """A map has `hidden` inputs, so a wider model needs more text."""
        tokens = max(16 * spec.hidden, 2 * corpus.FEWEST_TOKENS)
        if thorough:
            return cls(3 * tokens, trial_tokens, texts=12, tries=24)
        return cls(tokens, trial_tokens)


@dataclass(frozen=True)
class Order:
    """What a calibration is to make."""

    effort: Effort
    budgets: Mapping[str, Budget] = field(default_factory=dict)
    presets: Sequence[str] = ()
    maps: Sequence[MapKey] = ()  # to have, though none of its recipes may need them
    text: str | None = None  # without it, the model writes its own
    prompts: Mapping[str, Sequence[Question]] = field(default_factory=dict)  # by budget, its own


def calibrate(
    checkpoint: Checkpoint, device: Device, order: Order, base: Profile, folder: Path, stage: Stage
) -> Profile:
    """Returns `base` with more in it, and with any maps and measurements that it lacked.

    Unfinished work is kept within `folder`, and taken up again. The kernels take over torch's
    threads.
    """
    for name in order.presets:
        require_fitting(name, checkpoint.spec)
    return _Calibration(checkpoint, device, order, base, folder, stage).run()


class _Calibration:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        order: Order,
        base: Profile,
        folder: Path,
        stage: Stage,
    ) -> None:
        self._checkpoint, self._order, self._base, self._stage = checkpoint, order, base, stage
        self._threads = torch.get_num_threads()
        device.kernels.use_threads(self._threads, 0)
        self._tokenizer = Tokenizer(checkpoint.folder)
        self._documents: list[str] = []
        if order.text is not None:
            self._documents = corpus.documents(self._tokenizer, order.text, order.effort.tokens)
        spec = checkpoint.spec
        splits = [*candidate_splits(spec), None] if order.budgets else []
        self._candidates = [
            Recipe(split, precision) for split in splits for precision in PRECISIONS
        ]
        fixed = [preset(name, spec.layers) for name in order.presets if name not in _MEASURED]
        fixed += base.recipes.values()
        self._wanted = {*order.maps, *maps_needed([*self._candidates, *fixed])}
        cache_tokens = _require_room(spec, device, order, [*self._candidates, *fixed], self._wanted)
        self._loader, self._decoder = load_decoder(checkpoint, device, cache_tokens)
        task = checkpoint.fingerprint, base.digest(), device.dtype, order.effort, order.text
        self._scratch = folder / notebook.FOLDER / _digest(task)

    def run(self) -> Profile:
        order, base, spec = self._order, self._base, self._checkpoint.spec
        maps, texts = self._maps(), self._trials()
        prompts = [trials[0].question.prompt for trials in texts]
        importance, patterns = base.importance, tuple[str, ...]()
        if "pop" in order.presets:
            ends = [prompt[-corpus.DOCUMENT_TOKENS :] for prompt in prompts]
            with self._stage("Ranking the layers", len(ends)) as advance:
                importance = surveys.layer_importance(self._loader, self._decoder, ends, advance)
        if "minference" in order.presets:
            with self._stage("Finding the heads' patterns", _SURVEYED) as advance:
                patterns = surveys.head_patterns(self._decoder, prompts[:_SURVEYED], advance)
        recipes = {name: one for name, one in base.recipes.items() if name not in base.quality}
        recipes.pop("exact", None)
        recipes |= {name: preset(name, spec.layers, importance, patterns) for name in order.presets}

        model, tried = self._decoder.model, [*self._candidates, *recipes.values()]
        lab = Lab(
            load_prefiller(self._loader, model.cache, tried, maps, {"full": model}), self._decoder
        )
        own_kl = {}
        for name, questions in order.prompts.items():
            tokens = sum(len(question.prompt) for question in questions) // len(questions)
            own = [[Trial(question)] for question in questions]
            with self._judging("Trying recipes on your prompts", lab, own) as judge:
                recipes[name] = self._search(judge, order.budgets[name], tokens // _PRICED_AT)
                own_kl[name] = judge.quality(recipes[name]).kl
        with self._judging("Trying recipes", lab, texts) as judge:
            for name, budget in order.budgets.items():
                if name not in order.prompts:
                    recipes[name] = self._search(judge, budget, order.effort.trial_tokens)
            # The trials are text, on which a recipe for pictures would seem to lose nothing.
            quality = {
                name: replace(judge.quality(recipe), own_kl=own_kl.get(name))
                for name, recipe in recipes.items()
                if not recipe.prunes_pictures
            }

        recipes = {"exact": EXACT, **base.recipes, **recipes}
        kept = {*base.maps, *order.maps, *maps_needed(recipes.values())}
        covered = base.covered_tokens or order.effort.trial_tokens
        maps = {key: maps[key] for key in kept}
        return Profile(recipes, maps, {**base.quality, **quality}, covered, importance)

    def _maps(self) -> dict[MapKey, FillMap]:
        maps = {**notebook.saved_maps(self._scratch, self._checkpoint), **self._base.maps}
        if missing := self._wanted - maps.keys():
            documents = self._documents or self._written()
            parts = self._loader, self._decoder, self._tokenizer
            maps |= fit_maps(*parts, documents, missing, self._threads, self._stage)
            notebook.save_maps(maps, self._scratch, self._checkpoint)
        return maps

    def _written(self) -> list[str]:
        tokens = self._order.effort.tokens
        with self._stage("Writing calibration text", tokens) as advance:
            written = corpus.write_text(self._decoder, self._tokenizer, tokens, advance)
        return corpus.documents(self._tokenizer, written, tokens)

    def _trials(self) -> list[list[Trial]]:
        """In the user's text where enough of it is left that the maps were not fitted on."""
        effort = self._order.effort
        fitted = {sentence for one in self._documents for sentence in split_sentences(one)}
        prose = [one for one in split_sentences(self._order.text or "") if one not in fitted]
        chars = _CHARS_PER_TOKEN * effort.trial_tokens
        if sum(map(len, prose)) < chars:
            text = library_prose(for_calibration=True)
            prose = split_sentences(f"{text} {library_code()[: max(chars - len(text), 0)]}")
        seeds = range(_FIRST_SEED, _FIRST_SEED + effort.texts)
        tokens = min(effort.trial_tokens, self._checkpoint.spec.context - ANSWER_TOKENS)
        return [trials_on_one_text(self._tokenizer, tokens, seed, prose) for seed in seeds]

    @contextmanager
    def _judging(self, title: str, lab: Lab, texts: list[list[Trial]]) -> Iterator[Judge]:
        examiner = Examiner(lab, self._tokenizer, self._checkpoint.end_tokens)
        with self._stage(title, None) as advance:
            notes = notebook.Notebook(self._scratch, _digest(texts))
            yield Judge(lab, examiner, texts, notes, advance)

    def _search(self, judge: Judge, budget: Budget, tokens: int) -> Recipe:
        passes = partial(judge.passes, budget=budget)
        search = Search(self._checkpoint.spec, _PRICED_AT * tokens, passes)
        return search.cheapest(self._order.effort.tries)


def _digest(task: object) -> str:
    return hashlib.sha256(repr(task).encode()).hexdigest()[:16]


def _require_room(
    spec: ModelSpec, device: Device, order: Order, recipes: Sequence[Recipe], maps: set[MapKey]
) -> int:
    """Returns the tokens of cache to allocate."""
    if spec.context < 2 * corpus.DOCUMENT_TOKENS:
        raise ShoalError(
            f"a context of {spec.context} tokens is too short to calibrate; use --recipes exact"
        )
    own = (len(question.prompt) for questions in order.prompts.values() for question in questions)
    longest = max(order.effort.trial_tokens, 0, *own) + 2 * ANSWER_TOKENS
    token_bytes = spec.token_width * device.dtype.itemsize
    cache_tokens = max(corpus.cache_tokens(_CACHE_BYTES // token_bytes), longest)
    outputs = [map_outputs(key, spec) for key in maps]
    # Two sets of sums in float32, and those of the map being solved in float64 too.
    sums = 2 * spec.hidden * (4 * sum(outputs) + 8 * max(outputs, default=0))
    needed = bytes_needed(spec, device, recipes, cache_tokens, longest) + sums
    needed += corpus.WRITERS * spec.state_bytes(spec.layers)
    remedy = "use a 16-bit --dtype or a lower --max-context"
    require_memory("calibration", needed, device.place.type, remedy)
    return cache_tokens
