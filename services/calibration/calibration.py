"""Makes a model's profile, or adds to it: fits the fill maps, and chooses and measures recipes."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from shoal.services.calibration import corpus, notebook, surveys
from shoal.services.calibration.fitting import fit_maps
from shoal.services.calibration.judging import BUDGETS, Budget, FlipJudge, KlJudge, Trials
from shoal.services.calibration.pricing import shortest_worth_filling
from shoal.services.calibration.search import PRECISIONS, RecipeSearch, candidate_splits
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.memory import GIB, require_memory
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.local_engine import LocalEngine, bytes_needed, load_decoder
from shoal.services.evaluation.needles import split_sentences
from shoal.services.evaluation.questions import ANSWER_TOKENS, Document, Question
from shoal.services.evaluation.sources import library_code, library_prose
from shoal.services.evaluation.trials import everyday_trials, prose_trials, survey_prompts
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.stages import Stage
from shoal.services.recipes.fill import FillMap, MapKey, map_outputs, maps_needed
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.presets import preset, require_fitting
from shoal.services.recipes.profile import Profile, Quality
from shoal.services.recipes.recipe import EXACT, Recipe

_CACHE_BYTES = 2 * GIB
_CHARS_PER_TOKEN = 8  # generous
_MEASURED = ("pop", "minference")  # presets that need a survey, and no map
_SURVEYED = 2  # texts
_PROSE_TOKENS = 2048  # or a quarter of the longest trial, if that is more
_PROSE_EVERY = 4  # everyday documents, there is one of prose


@dataclass(frozen=True)
class Effort:
    tokens: int  # of text, for fitting and holding out
    trial_tokens: int  # in the longest trial
    texts: int = 14  # everyday documents, of five questions each
    # For each budget, after the lowest split is found. Only many texts can tell neighbours apart.
    tries: int = 0
    answer_tokens: int = ANSWER_TOKENS

    @classmethod
    def usual(cls, spec: ModelSpec, trial_tokens: int, thorough: bool = False) -> "Effort":
        """A map has `hidden` inputs, so a wider model needs more text."""
        tokens = max(16 * spec.hidden, 2 * corpus.FEWEST_TOKENS)
        if thorough:
            return cls(3 * tokens, trial_tokens, texts=70, tries=24)
        return cls(tokens, trial_tokens)


@dataclass(frozen=True)
class CalibrationRequest:
    """What a calibration is to make."""

    effort: Effort
    budgets: Mapping[str, Budget] = field(default_factory=dict)
    presets: Sequence[str] = ()
    maps: Sequence[MapKey] = ()  # to have, though none of its recipes may need them
    text: str | None = None  # without it, the model writes its own
    prompts: Mapping[str, Sequence[Question]] = field(default_factory=dict)  # by budget, its own
    recheck: bool = False  # the base's balanced is tried, and replaced only if it fails


def calibrate(
    checkpoint: Checkpoint,
    device: Device,
    order: CalibrationRequest,
    base: Profile,
    folder: Path,
    stage: Stage,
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
        order: CalibrationRequest,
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
        splits = [*candidate_splits(spec), None] if order.budgets or order.recheck else []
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
        maps = self._maps()
        prose, prompts = self._prose()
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
        if order.recheck:
            recipes["balanced"] = base.recipes["balanced"]
        recipes |= {name: preset(name, spec.layers, importance, patterns) for name in order.presets}

        model, tried = self._decoder.model, [*self._candidates, *recipes.values()]
        lab = LocalEngine(
            load_prefiller(self._loader, model.cache, tried, maps, {"full": model}), self._decoder
        )
        own_kl = {}
        for name, questions in order.prompts.items():
            own = [Document(len(question.prompt), [question]) for question in questions]
            with self._stage("Trying recipes on your prompts", None) as advance:
                judge = KlJudge(*self._trials(lab, own, advance))
                recipes[name] = self._cheapest([judge], order.budgets[name], own)
                own_kl[name] = judge.kl(recipes[name])
        chosen, quality = self._judged(lab, recipes, prose)
        quality |= {name: replace(quality[name], own_kl=kl) for name, kl in own_kl.items()}

        # The trials filled at every length, since most of them are shorter than real prompts.
        for name, recipe in chosen.items():
            if name in order.budgets or (name == "balanced" and recipe != recipes.get(name)):
                shortest = shortest_worth_filling(recipe, spec, model.device.place.type)
                chosen[name] = replace(recipe, fill_from=shortest)
        recipes = {"exact": EXACT, **base.recipes, **chosen}
        kept = {*base.maps, *order.maps, *maps_needed(recipes.values())}
        return Profile(
            recipes,
            {key: maps[key] for key in kept},
            {**base.quality, **quality},
            base.covered_tokens or order.effort.trial_tokens,
            importance,
            base.needs_recheck and not order.recheck,
        )

    def _judged(
        self, lab: LocalEngine, given: Mapping[str, Recipe], prose: Sequence[Document]
    ) -> tuple[dict[str, Recipe], dict[str, Quality]]:
        """Returns the given recipes with one for each budget, and what the trials show of them."""
        order, recipes, everyday = self._order, dict(given), self._everyday()
        budgets = {name: one for name, one in order.budgets.items() if name not in order.prompts}
        held = {*budgets, "balanced"} if order.recheck else {*budgets}
        with self._stage("Trying recipes", None) as advance:
            kl = KlJudge(*self._trials(lab, prose, advance))
            flips = FlipJudge(*self._trials(lab, everyday, advance))
            if order.recheck and not flips.passes(recipes["balanced"], BUDGETS["balanced"]):
                budgets["balanced"] = BUDGETS["balanced"]
            for name, budget in budgets.items():
                recipes[name] = self._cheapest([kl, flips], budget, everyday)
            quality = {}
            for name, recipe in recipes.items():
                if recipe == EXACT:
                    quality[name] = Quality(0.0)
                elif not recipe.prunes_pictures:  # on text, it would seem to lose nothing
                    counts = flips.fidelity(recipe, is_sample_enough=name not in held)
                    quality[name] = Quality(kl.kl(recipe), flips=counts)
        return recipes, quality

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

    def _everyday(self) -> list[Document]:
        effort = self._order.effort
        longest = min(effort.trial_tokens, self._checkpoint.spec.context - effort.answer_tokens)
        return everyday_trials(self._tokenizer, effort.texts, longest, effort.answer_tokens)

    def _prose(self) -> tuple[list[Document], list[list[int]]]:
        """Returns the trials of KL, and the prompts for surveys.

        They are in the user's text where enough of it is left that the maps were not fitted on.
        """
        effort = self._order.effort
        fitted = {sentence for one in self._documents for sentence in split_sentences(one)}
        prose = [one for one in split_sentences(self._order.text or "") if one not in fitted]
        tokens = max(min(effort.trial_tokens, _PROSE_TOKENS), effort.trial_tokens // 4)
        tokens = min(tokens, self._checkpoint.spec.context - ANSWER_TOKENS)
        chars = _CHARS_PER_TOKEN * tokens
        if sum(map(len, prose)) < chars:
            text = library_prose(for_calibration=True)
            prose = split_sentences(f"{text} {library_code()[: max(chars - len(text), 0)]}")
        parts = self._tokenizer, -(-effort.texts // _PROSE_EVERY), tokens, prose
        return prose_trials(*parts), survey_prompts(*parts)

    def _trials(
        self, lab: LocalEngine, documents: Sequence[Document], advance: Callable[[int], None]
    ) -> tuple[Trials, notebook.TrialLog]:
        examiner = Evaluator(lab, self._tokenizer, self._checkpoint.end_tokens)
        notes = notebook.TrialLog(self._scratch, _digest(documents))
        return Trials(lab, examiner, documents, advance), notes

    def _cheapest(
        self, judges: Sequence[KlJudge | FlipJudge], budget: Budget, documents: Sequence[Document]
    ) -> Recipe:
        """Recipes are priced at the documents' mean length."""

        def passes(recipe: Recipe) -> bool:
            return all(judge.passes(recipe, budget) for judge in judges)

        tokens = sum(document.tokens for document in documents) // len(documents)
        return RecipeSearch(self._checkpoint.spec, tokens, passes).cheapest(
            self._order.effort.tries
        )


def _digest(task: object) -> str:
    return hashlib.sha256(repr(task).encode()).hexdigest()[:16]


def _require_room(
    spec: ModelSpec,
    device: Device,
    order: CalibrationRequest,
    recipes: Sequence[Recipe],
    maps: set[MapKey],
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
