import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from shoal.cli.results import describe_evaluation
from shoal.loadtest.quality.local import evaluate_here
from shoal.loadtest.quality.remote import seen_flips
from shoal.loadtest.quality.results import AnswerRecord, DocumentRecord, Evaluation
from shoal.loadtest.quality.runs import EvaluationRun
from shoal.loadtest.quality.shares import Cluster, percentage
from shoal.loadtest.quality.statistics import summarise
from shoal.loadtest.records import read_record, write_record
from shoal.loadtest.reports.pages import evaluation_page
from shoal.proto.inference_pb2 import GenerateReply
from shoal.services.engine.hardware import memory
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.weights.checkpoint import open_checkpoint
from shoal.services.evaluation.evaluator import Evaluator
from shoal.services.evaluation.flips import Flips, count_flips
from shoal.services.evaluation.local_engine import bytes_needed
from shoal.services.evaluation.questions import AnswerScore, Document, Question
from shoal.services.evaluation.trials import mean_kl
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.recipe import EXACT, Recipe
from support.methods import greedy, lab_of, profile_of
from support.models import SHALLOW, TOKENS, Oracle, save_tiny_model, silently

STORED = Path(__file__).parents[1] / "stored"
LOSSY = Recipe(1, tail=1)
PROMPT = TOKENS[:300]
DOCUMENT = Document(0, [Question("own", PROMPT, answer_tokens=24)])


@pytest.fixture(scope="module")
def sure(tmp_path_factory, checkpoint):
    """A tiny model whose weights are large enough to make it sure of many tokens."""
    folder = save_tiny_model(tmp_path_factory.mktemp("sure"), checkpoint, initializer_range=1.0)
    return open_checkpoint(str(folder))


@pytest.fixture(scope="module")
def labs(sure):
    profile = profile_of(sure.spec, {"lossy": LOSSY})
    return [lab_of(sure, profile, open_device("cpu", name)) for name in ("float32", "bfloat16")]


def led(lab, recipe, answer):
    return lab.read([PROMPT], recipe).continue_with(PROMPT).logits(answer[:-1])


def test_flips_are_counted_along_the_answer_that_transformers_gives(sure, labs, tiny_tokenizer):
    oracle, recipes = Oracle(sure.folder), {"lossy": LOSSY, "same": EXACT}
    answer = oracle.greedy(PROMPT, 24)
    is_sure = oracle.logits(PROMPT + answer[:-1])[-24:].softmax(-1).amax(-1) > 0.8
    differs = led(labs[0], LOSSY, answer).argmax(-1) != torch.tensor(answer)
    assert 0 < (is_sure & differs).sum() < differs.sum()
    found = Evaluator(labs[0], tiny_tokenizer, ()).examine(DOCUMENT, recipes, id)
    assert found["lossy"].marks[0].flips == Flips(is_sure.sum(), (is_sure & differs).sum())
    assert found["same"].marks[0].flips == Flips(is_sure.sum(), 0)


@pytest.mark.parametrize("order", [1, -1], ids=["run in float32", "run in bfloat16"])
def test_the_floor_takes_float32_as_true(labs, tiny_tokenizer, order):
    own, other = labs[::order]
    examiner, continuation = (
        Evaluator(own, tiny_tokenizer, ()),
        own.read([PROMPT], EXACT).continue_with(PROMPT),
    )
    answer, logits = examiner.reference(continuation, DOCUMENT.questions[0])
    single, half = [logits, led(other, EXACT, answer)][::order]
    [floor] = examiner.examine(DOCUMENT, {}, id, other)["exact"].floor
    assert floor.flips == count_flips(single, half)
    assert floor.kl == pytest.approx(mean_kl(single, half), rel=1e-3)
    assert floor.kl != pytest.approx(mean_kl(half, single), rel=1e-3)


def test_an_answer_is_followed_past_what_was_asked_for(labs, tiny_tokenizer):
    start = tiny_tokenizer.decode(greedy(labs[0], EXACT, PROMPT, 2))
    asked = Document(0, [replace(DOCUMENT.questions[0], references=[start])])
    examiner = Evaluator(labs[0], tiny_tokenizer, ())
    [scored], [plain] = (
        examiner.examine(one, {"same": EXACT}, id)["same"].marks for one in (asked, DOCUMENT)
    )
    assert (scored.score, scored.flips) == (1, plain.flips)


def test_a_floor_that_does_not_fit_is_left_out_with_a_note(tiny, tiny_tokenizer, monkeypatch):
    device = open_device("cpu", "float32")
    needed = bytes_needed(tiny.spec, device, SHALLOW.recipes.values(), 324, 324)
    monkeypatch.setattr(memory, "_host_memory_available", lambda: needed + 1)
    sittings = EvaluationRun("tiny", tiny_tokenizer, [DOCUMENT], 0, silently)
    found = evaluate_here(sittings, tiny, SHALLOW, device, attributes=False, has_floor=True)
    [summary] = found.summaries
    assert (summary.fidelity.answers, summary.floor) == (1, None)
    assert "the floor of rounding is left out" in found.notes[0]


def reply(tokens, probabilities=()):
    logprobs = [{"chosen": {"logprob": math.log(one)}} for one in probabilities]
    return GenerateReply(token_ids=tokens, logprobs=logprobs)


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [([1, 2, 3, 4], Flips(3, 0)), ([1, 9, 9, 9], Flips(1, 0)), ([1, 2, 9, 9], Flips(2, 1))],
)
def test_a_service_shows_flips_only_up_to_the_first_difference(tokens, wanted):
    assert seen_flips(reply([1, 2, 3, 4], [0.9, 0.5, 0.81, 0.99]), reply(tokens)) == wanted


def test_flips_and_losses_are_summed_beside_roundings():
    def answer(exact, own, rounded, flipped):
        marks = {"exact": AnswerScore(exact), "fast": AnswerScore(own, flips=Flips(50, flipped))}
        return AnswerRecord("chat", 1000, None, marks, AnswerScore(rounded, flips=Flips(40, 0)))

    answers = [answer(1, 0, 0, 0), answer(1, 0, 1, 4), answer(0, 1, 1, 0), answer(1, 1, 1, 0)]
    [summary] = summarise([DocumentRecord(1000, {"exact": 2, "fast": 1}, answers)] * 3)
    own, scores = summary.fidelity, summary.tasks["chat"].scores
    assert (own.flipped_answers, own.answers, own.answers_percent.value) == (3, 12, 25)
    assert (own.flipped_tokens, own.sure_tokens, own.tokens_percent.value) == (12, 600, 2)
    assert (summary.floor.flipped_tokens, summary.floor.sure_tokens) == (0, 480)
    assert scores.change.value == -25
    assert (scores.lost.value, scores.lost_beyond_rounding.value) == (50, 25)


def test_independent_answers_have_wilsons_interval():
    none = percentage([Cluster(1, 1, 0)] * 300)
    half = percentage([Cluster(1, 1, n % 2) for n in range(100)])
    assert (none.low, none.high) == pytest.approx((0, 1.264), abs=1e-3)
    assert (half.low, half.high) == pytest.approx((40.38, 59.62), abs=1e-2)


def test_with_no_flip_a_document_counts_once():
    found = percentage([Cluster(10, 10, 0)] * 30)
    assert found.high == pytest.approx(percentage([Cluster(1, 1, 0)] * 30).high)


@pytest.mark.parametrize("share", [0.01, 0.1])
@pytest.mark.parametrize("are_together", [True, False])
def test_an_interval_holds_the_true_share_19_times_in_20(share, are_together):
    rng, held = random.Random(0), 0
    for _ in range(400):
        events = (
            4 * (rng.random() < share)
            if are_together
            else sum(rng.random() < share for _ in "1234")
            for _ in range(75)
        )
        found = percentage([Cluster(4, 4, count) for count in events])
        held += found.low <= 100 * share <= found.high
    assert held >= 0.93 * 400  # two standard errors of these 400 draws under 95%


def test_results_of_the_first_format_open_whole(tmp_path):
    """The text is what the release that wrote them printed."""
    found = read_record(STORED / "eval-1.json", Evaluation)
    assert describe_evaluation(found) + "\n" == (STORED / "eval-1.txt").read_text()
    assert b"flipped" not in evaluation_page(found)
    write_record(tmp_path / "again.json", found)
    old, new = (
        json.loads(f.read_text()) for f in (STORED / "eval-1.json", tmp_path / "again.json")
    )
    assert holds(new, old)


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"format_version": 3}')
    with pytest.raises(ShoalError, match="has format version 3; this Shoal reads 1 and 2"):
        read_record(tmp_path / "a.json", Evaluation)
