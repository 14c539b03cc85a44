"""Runs an evaluation, in this process or against a service."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from statistics import fmean

import torch

from shoal.client import Client
from shoal.loadtest.evaluation.remote import RemoteExaminer
from shoal.loadtest.evaluation.results import Answer, Evaluation, Paper
from shoal.loadtest.evaluation.statistics import summarise
from shoal.loadtest.reports.quality import length
from shoal.services.engine.checkpoint import Checkpoint
from shoal.services.engine.device import Device
from shoal.services.engine.encoder import Encoder
from shoal.services.engine.memory import require_memory
from shoal.services.engine.processor import processor_name
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.errors import ShoalError
from shoal.services.quality.attribution import Attribution, attribute
from shoal.services.quality.examiner import Examiner
from shoal.services.quality.lab import Lab, bytes_needed, load_decoder
from shoal.services.quality.questions import Document, Sitting
from shoal.services.recipes.loading import is_simulated, load_prefiller
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.stages import Stage

_WARM_UP_TOKENS = 512
_ATTRIBUTED = 4  # documents

Examine = Callable[[Document, Callable[[int], None]], Mapping[str, Sitting]]


class Sittings:
    """An interrupt or a failure ends them early, and what has been answered is kept."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        documents: Sequence[Document],
        seed: int,
        stage: Stage,
    ) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._documents = documents
        self._seed = seed
        self._stage = stage
        self.stopped_by: BaseException | None = None

    def here(self, profile: Profile, device: Device, attributes: bool) -> Evaluation:
        """Of the profile's recipes. The kernels take over torch's threads."""
        recipes = {name: recipe for name, recipe in profile.recipes.items() if name != "exact"}
        threads = torch.get_num_threads()
        lab = self._lab(profile, device, threads)
        examiner = Examiner(lab, self._tokenizer, self._checkpoint.end_tokens)
        vocabulary = self._checkpoint.spec.vocabulary
        opening = [token % vocabulary for token in self._documents[0].prompts[0][:_WARM_UP_TOKENS]]
        for recipe in (EXACT, *recipes.values()):
            lab.read([opening], recipe).sequel(opening)
        papers, notes = self._sit(len(recipes), lambda one, on: examiner.examine(one, recipes, on))
        attribution = {}
        if attributes and self.stopped_by is None:
            try:
                attribution = self._attribute(lab, examiner, recipes)
                notes += [
                    f"{name} has no attribution: it drops tokens, or loses nothing."
                    for name in recipes
                    if name not in attribution
                ]
            except KeyboardInterrupt as interrupt:
                self.stopped_by = interrupt
        notes += [
            f"{name}: {recipe.precision} is simulated here, so its speed says nothing."
            for name, recipe in recipes.items()
            if is_simulated(recipe.precision, device.kernels)
        ]
        if clips := [paper for paper in papers if paper.encoder_s]:
            encoder_s = fmean(paper.encoder_s for paper in clips)
            exact_s = fmean(paper.first_token_s["exact"] for paper in clips)
            notes.append(
                f"Speed-up leaves out the vision encoder. For a clip that took {encoder_s:.2f} s, "
                f"and the language model {exact_s:.2f} s under exact."
            )
        hardware = f"{processor_name()}, {threads} threads"
        hardware = torch.cuda.get_device_name() if device.place.type == "cuda" else hardware
        where = f"{hardware}, {str(device.dtype).removeprefix('torch.')}"
        return replace(
            self._evaluation(where, papers, notes), recipes=recipes, attribution=attribution
        )

    def at_service(self, client: Client, address: str, recipes: Sequence[str]) -> Evaluation:
        examiner = RemoteExaminer(client, self._tokenizer)
        papers, notes = self._sit(len(recipes), lambda one, on: examiner.examine(one, recipes, on))
        notes.append(
            "Against a service, KL is a lower bound, and it and top-1 agreement count only the "
            "tokens up to the first difference."
        )
        evaluation = self._evaluation(f"the service at {address}", papers, notes)
        replaced = [
            f"{one.recipe} at {length(one.tokens)}: the service gave {one.replaced} of the "
            "answers with another recipe."
            for one in evaluation.summaries
            if one.replaced
        ]
        return replace(evaluation, notes=notes + replaced)

    def _attribute(
        self, lab: Lab, examiner: Examiner, recipes: Mapping[str, Recipe]
    ) -> dict[str, Attribution]:
        firsts = (document.questions[0] for document in self._documents)
        questions = sorted(firsts, key=lambda q: q.task not in ("own", "prose"))[:_ATTRIBUTED]
        with self._stage("Attributing the loss", len(questions)) as advance:
            return attribute(lab, examiner, questions, recipes, advance)

    def _lab(self, profile: Profile, device: Device, threads: int) -> Lab:
        device.kernels.use_threads(threads, 0)
        recipes = profile.recipes.values()
        questions = (question for one in self._documents for question in one.questions)
        tokens = max(len(question.prompt) + question.answer_tokens for question in questions)
        needed = bytes_needed(self._checkpoint.spec, device, recipes, tokens, tokens)
        require_memory("evaluation", needed, device.place.type, "compare fewer --recipes")
        loader, decoder = load_decoder(self._checkpoint, device, tokens)
        encoder = None
        if any(one.questions[0].task == "video" for one in self._documents):
            encoder = Encoder(self._checkpoint.folder, device, threads)
        cache = decoder.model.cache
        return Lab(
            load_prefiller(loader, cache, recipes, profile.maps, {"full": decoder.model}, encoder),
            decoder,
        )

    def _sit(self, recipes: int, examine: Examine) -> tuple[list[Paper], list[str]]:
        papers: list[Paper] = []
        answers = (1 + recipes) * sum(len(document.questions) for document in self._documents)
        try:
            with self._stage("Answering", answers) as advance:
                for document in self._documents:
                    papers.append(_paper(document, examine(document, advance)))
        except (KeyboardInterrupt, ShoalError) as stop:
            if not papers:
                raise
            self.stopped_by = stop
            return papers, [f"Stopped after {len(papers)} of {len(self._documents)} documents."]
        return papers, []

    def _evaluation(self, where: str, papers: list[Paper], notes: list[str]) -> Evaluation:
        model, today = self._checkpoint.name, date.today().isoformat()
        return Evaluation(model, where, today, self._seed, {}, summarise(papers), papers, {}, notes)


def _paper(document: Document, sittings: Mapping[str, Sitting]) -> Paper:
    answers = [
        Answer(q.task, len(q.prompt), q.place, {name: s.marks[at] for name, s in sittings.items()})
        for at, q in enumerate(document.questions)
    ]
    first_token_s = {name: sitting.first_token_s for name, sitting in sittings.items()}
    return Paper(document.tokens, first_token_s, answers, sittings["exact"].encoder_s)
