"""The parts of `shoal bench` that send one prompt under several recipes, on a local service."""

import re
from contextlib import nullcontext
from dataclasses import replace

import pytest

from shoal.cli.bench_report import describe
from shoal.loadtest.bench.figures import BenchContext
from shoal.loadtest.bench.first_token import measure_first_token
from shoal.loadtest.bench.recall import Recall, measure_recall
from shoal.loadtest.bench.speed import answering
from shoal.loadtest.bench.suite import BenchResults
from shoal.loadtest.service import ChildService
from shoal.services.config.settings import Settings
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.needles import make_needle
from shoal.services.infra.errors import ShoalError
from support.models import SHALLOW
from support.services import LocalService

CHECKED = replace(SHALLOW.recipes["fast"], decode_repair=8)  # so its conversations stay warm
PROFILE = replace(SHALLOW, recipes=SHALLOW.recipes | {"fast": CHECKED})


def ignore(amount):
    pass


@pytest.fixture(scope="module")
def service(tiny):
    with LocalService(tiny, PROFILE, short_prompt_tokens=256) as local:
        yield ChildService(None, f"127.0.0.1:{local.grpc_port}", local.url, start_s=0)


@pytest.fixture
def bench(tiny, service, monkeypatch):
    monkeypatch.setattr(answering, "running_service", lambda settings: nullcontext(service))
    monkeypatch.setattr(answering, "ANSWER_TOKENS", 4)
    settings, tokenizer = Settings(model=tiny.name), Tokenizer(tiny.folder)
    return BenchContext(
        settings, tiny, PROFILE, tokenizer, lambda *_: nullcontext(ignore), 600, 1, ()
    )


@pytest.fixture
def reports(monkeypatch):
    """Collects the report of every answer that a benchmark asks for."""
    collected, ask = [], ChildService.ask

    def recording(service, request):
        answer = ask(service, request)
        collected.append(answer.report)
        return answer

    monkeypatch.setattr(ChildService, "ask", recording)
    return collected


def test_each_conversation_starts_cold_and_goes_on_from_its_own_blocks(bench, reports):
    rows = answering.answers(bench).rows
    assert list(rows) == ["exact", "fast"]
    assert [report.recipe for report in reports[::3]] == ["exact", "fast", "fast", "exact"]
    assert [report.cached_tokens > 0 for report in reports] == [False, True, True] * 4


def test_a_conversation_that_ran_under_another_recipe_is_not_timed(bench, monkeypatch):
    document = answering.everyday_document(bench.tokenizer, answering.KINDS[0], 600, 0)
    del document.prompts[0][100:]  # which is too short for a handoff
    monkeypatch.setattr(answering, "everyday_document", lambda *_: document)
    with pytest.raises(ShoalError, match="fast cannot be measured"):
        answering.answers(bench)


def test_first_token_and_recall_find_nothing_cached(bench, service, reports):
    needles = [make_needle(bench.tokenizer, 400, seed, ()) for seed in range(2)]
    prompts = [needle.prompt(bench.tokenizer) for needle in needles]
    contenders = {recipe: (service, recipe) for recipe in PROFILE.recipes}
    results = BenchResults(
        {"tokens": 400, "rounds": 1, "question_tokens": 400},
        measure_first_token(contenders, prompts, ignore),
        measure_recall(service, list(contenders), needles, bench.tokenizer, 1, ignore),
    )
    assert [report.cached_tokens for report in reports] == [0] * 8
    assert results.recall["fast"] == Recall(2, 1, 1, 0, 0)  # random weights recall nothing
    assert re.search(r"^exact .* 1\.00 \(1\.00-1\.00\) ", describe(results), re.MULTILINE)
