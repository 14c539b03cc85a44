import pytest

from shoal.loadtest.quality.gate import breaches
from shoal.loadtest.quality.results import AnswerRecord, DocumentRecord
from shoal.loadtest.quality.statistics import summarise
from shoal.services.evaluation.flips import Flips
from shoal.services.evaluation.questions import AnswerScore


def paper(tokens, task, exact, mark):
    answer = AnswerRecord(task, 1000, None, {"exact": AnswerScore(exact), "fast": mark})
    return DocumentRecord(tokens, {"exact": 2, "fast": 1}, [answer])


KEPT = paper(1000, "single", 1, AnswerScore(1))
FAITHFUL, FLIPPED = (paper(0, "own", None, AnswerScore(None, flips=Flips(40, n))) for n in (0, 3))


@pytest.mark.parametrize(
    ("papers", "measure", "cause"),
    [
        ([paper(0, "own", None, AnswerScore(None, 2))], "kl", "has a kl of 2, which is above 1"),
        ([paper(1000, "single", 1, AnswerScore(0))], "loss", "has a loss of 100"),
        ([paper(0, "own", None, AnswerScore(None, is_replaced=True))], "kl", "used another recipe"),
        ([FAITHFUL] * 49 + [FLIPPED], "flips", "has a flip in 2% of its answers, which is above 1"),
        ([paper(0, "own", 0, AnswerScore(0))], "loss", "exact could not"),
        (
            [KEPT, paper(8000, "single", 0, AnswerScore(0))],
            "loss",
            "8,000 tokens has no measured loss",
        ),
        ([paper(0, "own", None, AnswerScore(None))], "loss", "no question with an answer"),
    ],
)
def test_what_is_over_a_limit_or_unmeasured_fails(papers, measure, cause):
    [found] = breaches(summarise(papers), [(measure, 1)])
    assert cause in found


def test_what_is_within_the_limits_passes():
    summaries = summarise([KEPT, paper(0, "own", None, AnswerScore(None, 0.5))])
    assert not list(breaches(summaries, [("kl", 0.5), ("loss", 0)]))
    assert not list(breaches(summarise([FAITHFUL] * 99 + [FLIPPED]), [("flips", 1)]))
