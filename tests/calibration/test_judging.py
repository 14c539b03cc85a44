import pytest
import torch

from shoal.services.calibration.judging import BUDGETS, FlipCounts, FlipJudge, SureTokens, Trials
from shoal.services.calibration.notebook import TrialLog
from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.flips import count_flips
from shoal.services.evaluation.questions import Document, Question
from shoal.services.evaluation.trials import everyday_trials
from shoal.services.recipes.recipe import EXACT, Recipe
from support.methods import lab_of
from support.models import SHALLOW

CLEAN, CLOSE, FLIPPED = (
    FlipCounts(5, 0, 0, 99, 0),
    FlipCounts(5, 0, 1, 99, 0),
    FlipCounts(5, 1, 1, 99, 1),
)
RECIPE = Recipe(precision="int8")


def test_flips_are_counted_as_an_evaluation_counts_them():
    torch.manual_seed(0)
    exact = 6 * torch.randn(200, 50)
    logits = exact + 2 * torch.randn(200, 50)
    counts, flips = SureTokens.of(exact).count_flips(logits), count_flips(exact, logits)
    assert (counts.sure_tokens, counts.flipped_tokens) == (flips.sure_tokens, flips.flipped_tokens)
    assert 0 < counts.flipped_tokens < counts.sure_tokens < 200


@pytest.mark.parametrize(("margin", "flips", "close_calls"), [(2.1, 0, 0), (1.9, 0, 1), (-1, 1, 1)])
def test_a_close_call_is_the_loss_of_half_of_a_sure_tokens_margin(margin, flips, close_calls):
    sure = SureTokens.of(torch.tensor([[4.0, 0, -9], [0.5, 0, -9]]))
    counts = sure.count_flips(torch.tensor([[margin, 0, -9], [0, 5, -9]]))
    assert counts == FlipCounts(1, flips, close_calls, 1, flips)


@pytest.mark.parametrize(
    ("name", "lossy", "floor", "passes"),
    [
        ("balanced", [], [], True),
        ("balanced", [CLOSE], [], False),
        ("fast", [CLOSE] * 10, [], True),
        ("fast", [CLOSE] * 11, [], False),
        ("balanced", [FLIPPED], [], False),
        ("balanced", [FLIPPED], [FLIPPED], True),
        ("balanced", [FLIPPED], [CLEAN, FLIPPED], False),
        ("fast", [FLIPPED] * 4, [], True),
        ("fast", [FLIPPED] * 5, [], False),
    ],
)
def test_budgets_over_70_answers_excuse_only_what_rounding_does(
    name, lossy, floor, passes, tmp_path
):
    """The log has every count, as after an interruption, so no model is needed."""
    log, documents = TrialLog(tmp_path, "notes"), [Document(9, [Question("", [])] * 5)] * 14
    for recipe, by_document in ((RECIPE, lossy), (EXACT, floor)):
        for index, counts in enumerate([*by_document, *[CLEAN] * 14][:14]):
            log.add(recipe, index, [*vars(counts).values()])
    judge = FlipJudge(Trials(None, None, documents, print), TrialLog(tmp_path, "notes"))
    assert judge.passes(RECIPE, BUDGETS[name]) == passes


def test_a_model_that_is_sure_of_nothing_gets_no_shortcut(tiny, tiny_tokenizer, tmp_path):
    engine, advances = lab_of(tiny, SHALLOW), []
    documents = everyday_trials(tiny_tokenizer, 6, 600, answer_tokens=8)
    trials = Trials(engine, Evaluator(engine, tiny_tokenizer, ()), documents, advances.append)
    judge = FlipJudge(trials, TrialLog(tmp_path, "notes"))
    assert not judge.passes(SHALLOW.recipes["fast"], BUDGETS["fast"])
    assert judge.passes(EXACT, BUDGETS["balanced"])
    assert len(advances) == 4  # two documents, each answered and then read again


def test_trials_rise_to_the_longest_length_through_every_kind(tokenizer):
    documents = everyday_trials(tokenizer, 7, 2048, answer_tokens=8)
    lengths = [max(map(len, document.prompts)) for document in documents]
    assert (lengths[0], lengths[3], lengths[-1]) == (1024, 1448, 2048)
    assert len({document.questions[0].task for document in documents}) == 7
