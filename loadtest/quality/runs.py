"""Has an evaluator answer each document, and gathers the results.

`local.py` runs the model in this process.
"""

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
    """Represents one evaluation in progress.

    An interrupt or a failure ends it early, and what has been answered is kept.
    """

    model: str
    tokenizer: Tokenizer
    documents: Sequence[Document]
    seed: int
    stage: Stage
    stopped_by: BaseException | None = None

    def at_service(self, client: Client, address: str, recipes: Sequence[str]) -> Evaluation:
        """Evaluates these recipes through a running service."""
        evaluator = RemoteEvaluator(client, self.tokenizer)
        records, notes = self.answer_all(
            len(recipes), lambda document, advance: evaluator.examine(document, recipes, advance)
        )
        notes.append(
            "Against a service, KL and top-1 agreement count only the tokens up to the first "
            "difference, so they cannot be compared with an offline run's. Flips do too, so an "
            "offline run may find more answers with one. The floor of rounding needs one as well."
        )
        evaluation = self.evaluation(f"the service at {address}", records, notes)
        replaced = [
            f"{summary.recipe} at {length(summary.tokens)}: the service gave {summary.replaced} "
            "of the answers with another recipe."
            for summary in evaluation.summaries
            if summary.replaced
        ]
        return replace(evaluation, notes=notes + replaced)

    def answer_all(self, others: int, examine: Examine) -> tuple[list[DocumentRecord], list[str]]:
        """Has `exact` and so many `others` answer each question. Returns the records, and notes."""
        records: list[DocumentRecord] = []
        answers = (1 + others) * sum(len(document.questions) for document in self.documents)
        try:
            with self.stage("Answering", answers) as advance:
                for document in self.documents:
                    records.append(_record(document, examine(document, advance)))
        except (KeyboardInterrupt, ShoalError) as stop:
            if not records:
                raise
            self.stopped_by = stop
            return records, [f"Stopped after {len(records)} of {len(self.documents)} documents."]
        return records, []

    def evaluation(self, where: str, records: list[DocumentRecord], notes: list[str]) -> Evaluation:
        """Summarises the records. `where` names the hardware or the service."""
        model, today = self.model, date.today().isoformat()
        return Evaluation(
            model, where, today, self.seed, {}, summarise(records), records, {}, notes
        )


def _record(document: Document, by_recipe: Mapping[str, DocumentScores]) -> DocumentRecord:
    answers, floors = [], by_recipe["exact"].floor
    for at, question in enumerate(document.questions):
        marks = {name: scores.marks[at] for name, scores in by_recipe.items()}
        floor = floors[at] if floors else None
        answers.append(
            AnswerRecord(
                question.task, len(question.prompt), question.place, marks, floor, question.kind
            )
        )
    first_token_s = {name: scores.first_token_s for name, scores in by_recipe.items()}
    return DocumentRecord(document.tokens, first_token_s, answers, by_recipe["exact"].encoder_s)
