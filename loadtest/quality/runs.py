"""Puts the documents to an examiner, and gathers what they gave. `local.py` runs the model here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

from shoal.client import Client
from shoal.loadtest.quality.remote import RemoteEvaluator
from shoal.loadtest.quality.results import AnswerRecord, DocumentRecord, Evaluation
from shoal.loadtest.quality.statistics import summarise
from shoal.loadtest.units import length
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.questions import Document, DocumentScores
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.stages import Stage

Examine = Callable[[Document, Callable[[int], None]], Mapping[str, DocumentScores]]


@dataclass
class EvaluationRun:
    """An interrupt or a failure ends them early, and what has been answered is kept."""

    model: str
    tokenizer: Tokenizer
    documents: Sequence[Document]
    seed: int
    stage: Stage
    stopped_by: BaseException | None = None

    def at_service(self, client: Client, address: str, recipes: Sequence[str]) -> Evaluation:
        examiner = RemoteEvaluator(client, self.tokenizer)
        papers, notes = self.sit(len(recipes), lambda one, on: examiner.examine(one, recipes, on))
        notes.append(
            "Against a service, KL and top-1 agreement count only the tokens up to the first "
            "difference, so they cannot be compared with an offline run's. Flips do too, so an "
            "offline run may find more answers with one. The floor of rounding needs one as well."
        )
        evaluation = self.evaluation(f"the service at {address}", papers, notes)
        replaced = [
            f"{one.recipe} at {length(one.tokens)}: the service gave {one.replaced} of the "
            "answers with another recipe."
            for one in evaluation.summaries
            if one.replaced
        ]
        return replace(evaluation, notes=notes + replaced)

    def sit(self, others: int, examine: Examine) -> tuple[list[DocumentRecord], list[str]]:
        """Each question is answered by `exact`, and by so many `others`."""
        papers: list[DocumentRecord] = []
        answers = (1 + others) * sum(len(document.questions) for document in self.documents)
        try:
            with self.stage("Answering", answers) as advance:
                for document in self.documents:
                    papers.append(_paper(document, examine(document, advance)))
        except (KeyboardInterrupt, ShoalError) as stop:
            if not papers:
                raise
            self.stopped_by = stop
            return papers, [f"Stopped after {len(papers)} of {len(self.documents)} documents."]
        return papers, []

    def evaluation(self, where: str, papers: list[DocumentRecord], notes: list[str]) -> Evaluation:
        model, today = self.model, date.today().isoformat()
        return Evaluation(model, where, today, self.seed, {}, summarise(papers), papers, {}, notes)


def _paper(document: Document, sittings: Mapping[str, DocumentScores]) -> DocumentRecord:
    answers, floors = [], sittings["exact"].floor
    for at, question in enumerate(document.questions):
        marks = {name: sitting.marks[at] for name, sitting in sittings.items()}
        floor = floors[at] if floors else None
        answers.append(
            AnswerRecord(
                question.task, len(question.prompt), question.place, marks, floor, question.kind
            )
        )
    first_token_s = {name: sitting.first_token_s for name, sitting in sittings.items()}
    return DocumentRecord(document.tokens, first_token_s, answers, sittings["exact"].encoder_s)
