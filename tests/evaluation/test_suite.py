from dataclasses import replace

import pytest

from shoal.services.evaluation.attribution import attribute
from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.everyday import KINDS
from shoal.services.evaluation.questions import (
    NEEDLE_TASKS,
    TASKS,
    Document,
    Question,
    shared_length,
)
from shoal.services.evaluation.sources import library_code, library_prose
from shoal.services.evaluation.suite import Suite
from shoal.services.evaluation.tasks import Passage
from shoal.services.recipes.recipe import EXACT
from support.methods import METHODS, greedy, lab_of, profile_of
from support.models import TOKENS

PASSAGES = [
    Passage(f"Ship {n} left port in {n}. " * 9, [(f"When did {n}?", [str(n)])])
    for n in range(1900, 1960)
]
SUITE = Suite(TASKS, [1024], 20, 0, library_prose(), library_code(), PASSAGES)


@pytest.fixture(scope="module")
def lab(tiny):
    return lab_of(tiny, profile_of(tiny.spec))


def test_each_answer_is_in_its_prompt_and_a_documents_questions_share_it(tokenizer):
    documents = SUITE.documents(tokenizer)
    questions = [question for document in documents for question in document.questions]
    assert {question.task for question in questions} == set(TASKS) - {"own", "video"}
    assert min(shared_length(document.prompts) for document in documents) >= 800
    for question in questions:
        assert 800 <= len(question.prompt) <= 1100
        text = tokenizer.decode(question.prompt)
        assert all(reference in text for reference in question.references)
        if question.task in NEEDLE_TASKS:
            needle = tokenizer.decode(question.prompt[question.place :][:60])
            assert any(reference in needle for reference in question.references)


def test_a_seed_decides_the_documents(tokenizer):
    few = replace(SUITE, tasks=["single"], questions=10)
    assert few.documents(tokenizer) == few.documents(tokenizer)
    assert few.documents(tokenizer) != replace(few, seed=1).documents(tokenizer)


def test_everyday_has_the_answers_asked_for_and_every_kind_at_each_length(tokenizer):
    suite = replace(SUITE, tasks=["everyday"], lengths=[512, 700], questions=31)
    documents = suite.documents(tokenizer)
    for tokens in suite.lengths:
        asked = [
            question for one in documents if one.tokens == tokens for question in one.questions
        ]
        assert len({tuple(question.prompt) for question in asked}) == len(asked) == 31
        assert {(one.task, one.kind) for one in asked} == {("everyday", kind) for kind in KINDS}


def test_no_built_in_prose_is_both_calibrated_and_reported_on():
    halves = (set(library_prose(for_calibration=own).split("\n\n")) for own in (True, False))
    assert set.isdisjoint(*halves)


@pytest.mark.parametrize("name", ["published", "adept", "prune", "flashprefill", "thin"])
def test_a_shared_prefill_answers_each_question_as_if_it_came_alone(lab, tiny_tokenizer, name):
    recipe, prompts = METHODS[name], [TOKENS[:900], TOKENS[:850] + TOKENS[-60:]]
    wanted = [tiny_tokenizer.decode(greedy(lab, recipe, prompt)) for prompt in prompts]
    questions = [
        Question("single", prompt, [text], answer_tokens=8)
        for prompt, text in zip(prompts, wanted, strict=True)
    ]
    examiner = Evaluator(lab, tiny_tokenizer, ())
    sittings = examiner.examine(Document(900, questions), {name: recipe, "same": EXACT}, id)
    assert [mark.score for mark in sittings[name].marks] == [1, 1]
    assert all(mark.kl > 0.01 for mark in sittings[name].marks)
    for mark in sittings["same"].marks:
        assert (mark.score, mark.agreement, mark.kl) == (0, 1, pytest.approx(0, abs=1e-5))


def test_attribution_blames_the_filled_layers_only(lab, tiny_tokenizer):
    question = Question("prose", TOKENS[:300], continuation=TOKENS[300:316])
    recipes = {"thin": METHODS["thin"], "speed": METHODS["speed"], "same": EXACT}
    [found] = attribute(lab, Evaluator(lab, tiny_tokenizer, ()), [question], recipes, id).values()
    for shares in (found.keys_by_layer, found.values_by_layer):
        assert shares[:2] == pytest.approx([0, 0], abs=1e-3)
        assert min(map(abs, shares[2:])) > 1e-3


def test_a_guess_longer_than_the_answer_needs_no_room(lab, tiny_tokenizer):
    question = Question("qa", TOKENS[:100], ["none"], answer_tokens=4, likely=TOKENS * 20)
    continuation = lab.read([question.prompt], EXACT).continue_with(question.prompt)
    answer, _ = Evaluator(lab, tiny_tokenizer, ()).reference(continuation, question)
    assert answer == greedy(lab, EXACT, question.prompt, 4)
