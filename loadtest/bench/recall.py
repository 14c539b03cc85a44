"""Counts the facts, buried in long prompts, that each recipe fails to recall."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import compress, count

from shoal.loadtest.service import ChildService, cold_request
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.needles import Needle

_ANSWER_TOKENS = 12


@dataclass(frozen=True)
class Recall:
    """Counts one recipe's misses."""

    questions: int
    missed_numbers: int
    missed_words: int
    lost: int  # missed, though the first recipe answered
    gained: int  # answered, though the first recipe missed


def measure_recall(
    service: ChildService,
    recipes: Sequence[str],
    needles: Sequence[Needle],
    tokenizer: Tokenizer,
    concurrency: int,
    advance: Callable[[int], None],
) -> dict[str, Recall]:
    """Asks for every needle under each recipe. The first recipe is the baseline."""
    prompts = [needle.prompt(tokenizer) for needle in needles]

    def is_missed(recipe: str, needle: Needle, prompt: list[int]) -> bool:
        answer = service.ask(cold_request(prompt, recipe, _ANSWER_TOKENS))
        advance(1)
        return not needle.is_answered_by(answer.text)

    with ThreadPoolExecutor(concurrency) as pool:
        misses = {
            recipe: set(compress(count(), pool.map(partial(is_missed, recipe), needles, prompts)))
            for recipe in recipes
        }
    numbers = {index for index, needle in enumerate(needles) if needle.facts[0].value.isdigit()}
    baseline = misses[recipes[0]]
    return {
        recipe: Recall(
            len(needles),
            len(missed & numbers),
            len(missed - numbers),
            len(missed - baseline),
            len(baseline - missed),
        )
        for recipe, missed in misses.items()
    }
