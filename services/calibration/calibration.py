"""Makes a model's profile, or adds to it: fits the fill maps, and chooses and measures recipes."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from shoal.services.calibration import corpus, memory, notebook, surveys
from shoal.services.calibration.fitting import fit_maps
from shoal.services.calibration.judging import BUDGETS, Budget, FlipJudge, KlJudge, Trials
from shoal.services.calibration.pricing import shortest_worth_filling
from shoal.services.calibration.search import PRECISIONS, RecipeSearch, candidate_splits
from shoal.services.engine.hardware.device import Device
from shoal.services.engine.hardware.gpu import explaining_lack_of_memory
from shoal.services.engine.hardware.memory import gpu_memory_available, require_memory
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.local_engine import LocalEngine, load_decoder
from shoal.services.evaluation.needles import split_sentences
from shoal.services.evaluation.questions import ANSWER_TOKENS, Document, Question
from shoal.services.evaluation.sources import library_code, library_prose
from shoal.services.evaluation.trials import everyday_trials, prose_trials, survey_prompts
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.stages import Stage
from shoal.services.recipes.fill import FillMap, MapKey, maps_needed, maps_of_rank, whole_maps
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.presets import preset, require_fitting
from shoal.services.recipes.profile import Profile, Quality
from shoal.services.recipes.recipe import EXACT, Precision, Recipe

_CHARS_PER_TOKEN = 8  # an upper estimate
_SURVEYED_PRESETS = ("pop", "minference")  # presets that need a survey, and no map
_SURVEYED_TEXTS = 2
_PROSE_TOKENS = 2048  # or a quarter of the longest trial, if that is more
_PROSE_EVERY = 4  # there is one prose document for this many everyday ones


@dataclass(frozen=True)
class Effort:
    """How much text and how many trials a calibration uses."""

    tokens: int  # of text, for fitting the maps and for validating them
    trial_tokens: int  # in the longest trial
    texts: int = 14  # everyday documents, of five questions each
    # Further recipes to try for each budget, once the lowest split is found. It takes many texts to
    # tell neighbouring recipes apart.
    tries: int = 0
    answer_tokens: int = ANSWER_TOKENS

    @classmethod
    def usual(cls, spec: ModelSpec, trial_tokens: int, thorough: bool = False) -> "Effort":
        """Returns the default effort. A map has `hidden` inputs, so wider models need more text."""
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
    maps: Sequence[MapKey] = ()  # to fit even if no recipe needs them
    text: str | None = None  # without it, the model writes its own
    prompts: Mapping[str, Sequence[Question]] = field(default_factory=dict)  # the user's, by budget
    recheck: bool = False  # try the base profile's balanced, and replace it only if it fails


def calibrate(
    checkpoint: Checkpoint,
    device: Device,
    request: CalibrationRequest,
    base: Profile,
    folder: Path,
    stage: Stage,
) -> Profile:
    """Returns `base` with the requested recipes, and any maps and measurements that it lacked.

    Unfinished work is kept in `folder` and resumed from there. The kernels take over torch's
    threads. If the device is one of a group, every rank must make this call.
    """
    _require_possible(checkpoint.spec, device, request, base)
    with explaining_lack_of_memory("use a lower --max-context, or more GPUs with --tp"):
        return _Calibration(checkpoint, device, request, base, folder, stage).run()


class _Calibration:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        request: CalibrationRequest,
        base: Profile,
        folder: Path,
        stage: Stage,
    ) -> None:
        self._checkpoint, self._request, self._base, self._stage = checkpoint, request, base, stage
        self._threads = torch.get_num_threads()
        device.kernels.use_threads(self._threads, 0)
        self._tokenizer = Tokenizer(checkpoint.folder)
        self._documents: list[str] = []
        if request.text is not None:
            self._documents = corpus.documents(self._tokenizer, request.text, request.effort.tokens)
        spec = checkpoint.spec
        self._group, self._has_fp8 = device.group, _can_try_fp8(spec, device, request, base)
        self._candidates = _candidates(spec, request, self._has_fp8)
        fixed = _fixed_recipes(spec, request, base)
        self._wanted_maps = {*request.maps, *maps_needed([*self._candidates, *fixed])}
        self._shard = shard = replace(checkpoint, spec=part_of(spec, device.group.size))
        tokens = memory.cache_tokens(shard.spec, device.dtype.itemsize, _longest_tokens(request))
        self._loader, self._decoder = load_decoder(shard, device, tokens)
        task = checkpoint.fingerprint, base.digest(), device.dtype, request.effort, request.text
        self._scratch = folder / notebook.FOLDER / _digest(task)

    def run(self) -> Profile:
        request, base, spec = self._request, self._base, self._checkpoint.spec
        maps = self._load_or_fit_maps()
        prose, prompts = self._prose_trials()
        importance, patterns = base.importance, tuple[str, ...]()
        if "pop" in request.presets:
            ends = [prompt[-corpus.DOCUMENT_TOKENS :] for prompt in prompts]
            with self._stage("Ranking the layers", len(ends)) as advance:
                importance = surveys.layer_importance(self._loader, self._decoder, ends, advance)
        if "minference" in request.presets:
            with self._stage("Finding the heads' patterns", _SURVEYED_TEXTS) as advance:
                patterns = surveys.head_patterns(self._decoder, prompts[:_SURVEYED_TEXTS], advance)
        recipes = {
            name: recipe for name, recipe in base.recipes.items() if name not in base.quality
        }
        recipes.pop("exact", None)
        if request.recheck:
            recipes["balanced"] = base.recipes["balanced"]
        recipes |= {
            name: preset(name, spec.layers, importance, patterns) for name in request.presets
        }

        model, tried = self._decoder.model, [*self._candidates, *recipes.values()]
        engine = LocalEngine(
            load_prefiller(self._loader, model.cache, tried, maps, {"full": model}), self._decoder
        )
        own_kl = {}
        for name, questions in request.prompts.items():
            documents = [Document(len(question.prompt), [question]) for question in questions]
            with self._stage("Trying recipes on your prompts", None) as advance:
                judge = KlJudge(*self._trials(engine, documents, advance))
                recipes[name] = self._cheapest([judge], request.budgets[name], documents)
                own_kl[name] = judge.kl(recipes[name])
        chosen, quality = self._choose_and_measure(engine, recipes, prose)
        quality |= {name: replace(quality[name], own_kl=kl) for name, kl in own_kl.items()}

        # The trials filled at every length, since most of them are shorter than real prompts.
        for name, recipe in chosen.items():
            if name in request.budgets or (name == "balanced" and recipe != recipes.get(name)):
                shortest = shortest_worth_filling(recipe, spec, model.device.place.type)
                chosen[name] = replace(recipe, fill_from=shortest)
        recipes = {"exact": EXACT, **base.recipes, **chosen}
        kept = {*base.maps, *request.maps, *maps_needed(recipes.values())}
        return Profile(
            recipes,
            whole_maps({key: maps[key] for key in kept}, spec, self._group),
            {**base.quality, **quality},
            base.covered_tokens or request.effort.trial_tokens,
            importance,
            base.needs_recheck and not request.recheck,
        )

    def _choose_and_measure(
        self, engine: LocalEngine, given: Mapping[str, Recipe], prose: Sequence[Document]
    ) -> tuple[dict[str, Recipe], dict[str, Quality]]:
        """Returns the given recipes with one for each budget, and what the trials show of them."""
        request, recipes, everyday = self._request, dict(given), self._everyday_trials()
        budgets = {
            name: budget for name, budget in request.budgets.items() if name not in request.prompts
        }
        budgeted = {*budgets, "balanced"} if request.recheck else {*budgets}
        with self._stage("Trying recipes", None) as advance:
            kl = KlJudge(*self._trials(engine, prose, advance))
            flips = FlipJudge(*self._trials(engine, everyday, advance))
            if request.recheck and not flips.passes(recipes["balanced"], BUDGETS["balanced"]):
                budgets["balanced"] = BUDGETS["balanced"]
            for name, budget in budgets.items():
                recipes[name] = self._cheapest([kl, flips], budget, everyday)
            quality = {}
            for name, recipe in recipes.items():
                if recipe == EXACT:
                    quality[name] = Quality(0.0)
                elif not recipe.prunes_images:  # on text, it would seem to lose nothing
                    counts = flips.fidelity(recipe, is_sample_enough=name not in budgeted)
                    quality[name] = Quality(kl.kl(recipe), flips=counts)
        return recipes, quality

    def _load_or_fit_maps(self) -> dict[MapKey, FillMap]:
        """Returns this rank's shard of each map. Saved ones count only if every rank has them."""
        group = self._group
        folder = self._scratch / (f"rank {group.rank} of {group.size}" if group.size > 1 else "")
        saved = notebook.saved_maps(folder, self._shard)
        maps = {
            key: saved[key]
            for key in sorted(self._wanted_maps)
            if group.all_reduce_min(int(key in saved))
        }
        maps |= maps_of_rank(self._base.maps, self._checkpoint.spec, group)
        if missing := self._wanted_maps - maps.keys():
            documents = self._documents or self._generate_documents()
            parts = self._loader, self._decoder, self._tokenizer
            maps |= fit_maps(*parts, documents, missing, self._threads, self._stage)
            notebook.save_maps(maps, folder, self._shard)
        return maps

    def _generate_documents(self) -> list[str]:
        tokens = self._request.effort.tokens
        with self._stage("Writing calibration text", tokens) as advance:
            text = corpus.write_text(self._decoder, self._tokenizer, tokens, advance)
        return corpus.documents(self._tokenizer, text, tokens)

    def _everyday_trials(self) -> list[Document]:
        effort = self._request.effort
        longest = min(effort.trial_tokens, self._checkpoint.spec.context - effort.answer_tokens)
        return everyday_trials(self._tokenizer, effort.texts, longest, effort.answer_tokens)

    def _prose_trials(self) -> tuple[list[Document], list[list[int]]]:
        """Returns the documents on which KL is measured, and the prompts for surveys.

        They come from the user's text if enough of it is left that the maps were not fitted on.
        """
        effort = self._request.effort
        fitted = {sentence for text in self._documents for sentence in split_sentences(text)}
        prose = [s for s in split_sentences(self._request.text or "") if s not in fitted]
        tokens = max(min(effort.trial_tokens, _PROSE_TOKENS), effort.trial_tokens // 4)
        tokens = min(tokens, self._checkpoint.spec.context - ANSWER_TOKENS)
        chars = _CHARS_PER_TOKEN * tokens
        if sum(map(len, prose)) < chars:
            text = library_prose(for_calibration=True)
            prose = split_sentences(f"{text} {library_code()[: max(chars - len(text), 0)]}")
        parts = self._tokenizer, -(-effort.texts // _PROSE_EVERY), tokens, prose
        return prose_trials(*parts), survey_prompts(*parts)

    def _trials(
        self, engine: LocalEngine, documents: Sequence[Document], advance: Callable[[int], None]
    ) -> tuple[Trials, notebook.TrialLog]:
        evaluator = Evaluator(engine, self._tokenizer, self._checkpoint.end_tokens)
        log = notebook.TrialLog(self._scratch, _digest(documents))
        return Trials(engine, evaluator, documents, advance), log

    def _cheapest(
        self, judges: Sequence[KlJudge | FlipJudge], budget: Budget, documents: Sequence[Document]
    ) -> Recipe:
        """Returns the cheapest recipe that every judge passes, at the documents' mean length."""

        def passes(recipe: Recipe) -> bool:
            return all(judge.passes(recipe, budget) for judge in judges)

        tokens = sum(document.tokens for document in documents) // len(documents)
        return RecipeSearch(self._checkpoint.spec, tokens, passes).cheapest(
            self._request.effort.tries, self._has_fp8
        )


def _digest(task: object) -> str:
    return hashlib.sha256(repr(task).encode()).hexdigest()[:16]


def needed_bytes(
    whole: ModelSpec,
    ranks: int,
    number_bytes: int,
    device: str,
    request: CalibrationRequest,
    base: Profile,
    has_fp8: bool = False,
) -> int:
    """Returns the memory that each of so many ranks needs on its device."""
    recipes = [*_candidates(whole, request, has_fp8), *_fixed_recipes(whole, request, base)]
    maps, shard = {*request.maps, *maps_needed(recipes)}, part_of(whole, ranks)
    return memory.calibration_bytes(
        shard, number_bytes, device, recipes, maps, _longest_tokens(request)
    )


def _can_try_fp8(
    spec: ModelSpec, device: Device, request: CalibrationRequest, base: Profile
) -> bool:
    """Says whether the device has fp8, and every rank has room for a copy of the layers in it."""
    if device.kernels.fp8_linear is None:
        return False
    if device.place.type != "cuda":
        return True
    sizes = device.group.size, device.dtype.itemsize
    needed = needed_bytes(spec, *sizes, "cuda", request, base, has_fp8=True)
    return needed <= memory.USABLE_SHARE * device.group.all_reduce_min(gpu_memory_available(1))


def _candidates(spec: ModelSpec, request: CalibrationRequest, has_fp8: bool) -> list[Recipe]:
    """Returns a recipe for each split and precision that the search may try."""
    splits = [*candidate_splits(spec), None] if request.budgets or request.recheck else []
    precisions: Sequence[Precision] = (*PRECISIONS, "fp8") if has_fp8 else PRECISIONS
    return [Recipe(split, precision) for split in splits for precision in precisions]


def _fixed_recipes(spec: ModelSpec, request: CalibrationRequest, base: Profile) -> list[Recipe]:
    presets = [name for name in request.presets if name not in _SURVEYED_PRESETS]
    return [*(preset(name, spec.layers) for name in presets), *base.recipes.values()]


def _longest_tokens(request: CalibrationRequest) -> int:
    lengths = (len(one.prompt) for questions in request.prompts.values() for one in questions)
    return max(request.effort.trial_tokens, 0, *lengths) + 2 * ANSWER_TOKENS


def _require_possible(
    spec: ModelSpec, device: Device, request: CalibrationRequest, base: Profile
) -> None:
    if spec.context < 2 * corpus.DOCUMENT_TOKENS:
        raise ShoalError(
            f"a context of {spec.context} tokens is too short to calibrate; use --recipes exact"
        )
    for name in request.presets:
        require_fitting(name, spec)
        if name in _SURVEYED_PRESETS and device.group.size > 1:
            raise ShoalError(f"preset {name}: its survey cannot be spread over several ranks")
    sizes = device.group.size, device.dtype.itemsize
    needed = needed_bytes(spec, *sizes, device.place.type, request, base)
    remedy = "use a 16-bit --dtype, a lower --max-context, or more GPUs"
    require_memory("calibration", needed, device.place.type, remedy)
