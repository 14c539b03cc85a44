from itertools import pairwise, takewhile
from statistics import fmean, pstdev

import pytest

from shoal.loadtest.traffic.arrivals import arriving
from shoal.loadtest.traffic.lengths import fitted, scaled
from shoal.loadtest.traffic.planned import Load, PlannedCall
from shoal.loadtest.traffic.prompts import WORDS, PromptWriter
from shoal.loadtest.traffic.workloads import workload


def shared_words(prompts, first, second):
    pairs = zip(prompts.text(first).split(), prompts.text(second).split(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def test_every_word_is_one_token(tokenizer):
    assert len(tokenizer.encode(" " + " ".join(WORDS), whole=False)) == len(WORDS)


@pytest.mark.parametrize("scale", [1, 0.1, 0.013])
def test_scaled_prompts_share_the_same_part(scale):
    load = Load("", [PlannedCall(0, 8000, 100, "", (1, 2, 3, n), 2000) for n in (4, 5)])
    first, second = scaled(load, scale, 1).requests
    prompts = PromptWriter()
    assert len(prompts.text(first).split()) == round(8000 * scale)
    assert 0 <= shared_words(prompts, first, second) - round(6000 * scale) < 5  # by chance
    assert prompts.text(first) != PromptWriter().text(first)


def test_an_agents_turn_repeats_most_of_its_last_one():
    requests = workload("agents", 9, 0).requests
    assert shared_words(PromptWriter(), requests[0], requests[8]) > requests[0].prompt_tokens - 128
    assert 1024 <= shared_words(PromptWriter(), requests[0], requests[1]) < 1030


def test_requests_that_do_not_fit_are_scaled_or_left_out_and_counted():
    load = Load("", [PlannedCall(0, 3000, 1000), PlannedCall(5, 90, 10), PlannedCall(6, 10**6, 1)])
    assert fitted(load, 100, skip=True).requests == [PlannedCall(0, 90, 10)]
    shortened = fitted(load, 100, skip=False)
    assert [(r.prompt_tokens, r.output_tokens) for r in shortened.requests] == [
        (75, 25),
        (90, 10),
        (99, 1),
    ]
    assert shortened.notes == [
        "2 of 3 requests were longer than 100 tokens, and were scaled down to that"
    ]


@pytest.mark.parametrize(
    ("kind", "variation", "in_first_half"),
    [("poisson", 1, 0.5), ("bursty", 3, 0.5), ("ramp", None, 0.25)],
)
def test_arrivals_have_their_rate_and_shape(kind, variation, in_first_half):
    load = arriving(Load("", [PlannedCall(0, 1, 1)] * 20_001), kind, 10, seed=0)
    times = [request.at_s for request in load.requests]
    gaps = [after - before for before, after in pairwise(times)]
    assert load.rate == pytest.approx(10)
    assert fmean(at_s < 1000 for at_s in times) == pytest.approx(in_first_half, abs=0.03)
    assert variation is None or pstdev(gaps) / fmean(gaps) == pytest.approx(variation, rel=0.1)


def test_a_conversation_that_outgrows_the_context_ends_there():
    load = workload("tool-loops", 40, 0)
    kept = fitted(load, 3000, skip=False)
    assert kept.requests == [r for r in load.requests if r.prompt_tokens + r.output_tokens <= 3000]
    assert "later turns would outgrow 3,000 tokens" in kept.notes[0]
