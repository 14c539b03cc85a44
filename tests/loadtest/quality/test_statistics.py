import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.loadtest.quality.remote import least_kl
from shoal.loadtest.quality.results import AnswerRecord, DocumentRecord
from shoal.loadtest.quality.statistics import summarise
from shoal.proto.inference_pb2 import TokenLogprobs
from shoal.services.evaluation.questions import AnswerScore


def answer(task, exact, own, place=100):
    return AnswerRecord(
        task,
        1000,
        place,
        {"exact": AnswerScore(exact), "fast": AnswerScore(own, shallow_tokens=900)},
    )


def summary_of(documents):
    [summary] = summarise([DocumentRecord(1000, {"exact": 3, "fast": 1}, one) for one in documents])
    return summary


def test_tasks_weigh_the_same_and_one_that_exact_cannot_do_is_left_out():
    document = [*[answer("single", 1, 1)] * 9, answer("qa", 1, 0.5), answer("variables", 0.4, 0)]
    summary = summary_of([document] * 3)
    assert summary.averaged == ["single", "qa"]
    assert (summary.average.exact, summary.average.score) == (100, 75)
    assert summary.tasks["variables"].scores.change.value == pytest.approx(-40)
    assert summary.speed_up.value == 3


def test_intervals_are_paired():
    summary = summary_of([[answer("single", n % 4 > 0, n % 4 > 0)] for n in range(40)])
    change = summary.average.change
    assert (summary.average.exact, change.low, change.high) == (75, 0, 0)


def test_questions_that_are_lost_together_count_as_one():
    """The standard error of a share of a half, from 100 documents, is 5 points."""
    change = summary_of([[answer("single", 1, n % 2)] * 10 for n in range(100)]).average.change
    assert (change.low, change.value, change.high) == pytest.approx((-59.8, -50, -40.2), abs=1)


def test_two_documents_give_no_interval():
    assert summary_of([[answer("single", 1, 0)]] * 2).average.change.low is None


def test_needles_in_the_tail_are_counted_apart():
    needles = summary_of([[answer("single", 1, 0, 899), answer("single", 1, 1, 900)]]).needles
    assert {name: scores.score for name, scores in needles.items()} == {"filled": 0, "tail": 100}


def shown(shares, count):
    ranked = sorted(enumerate(shares), key=lambda pair: -pair[1])[:count]
    return TokenLogprobs(top=[{"token_id": at, "logprob": math.log(p)} for at, p in ranked])


WEIGHTS = st.lists(st.floats(0.01, 1), min_size=8, max_size=8)


@given(WEIGHTS, WEIGHTS, st.integers(1, 7))
def test_the_kl_from_the_likeliest_tokens_is_a_lower_bound(first, second, count):
    true, own = ([weight / sum(one) for weight in one] for one in (first, second))
    kl = sum(p * math.log(p / q) for p, q in zip(true, own, strict=True))
    assert least_kl(shown(true, 8), shown(own, 8)) == pytest.approx(kl, abs=1e-5)
    assert 0 <= least_kl(shown(true, count), shown(own, count)) <= kl + 1e-5


def test_answers_with_no_likely_token_in_common_are_far_apart():
    true = [0.9, 0.05, 0.03, 0.02]
    assert least_kl(shown(true, 2), shown(true[::-1], 2)) > 1.5
