import pytest
import torch

from shoal.services.calibration import corpus
from shoal.services.calibration.calibration import CalibrationRequest, Effort, calibrate
from shoal.services.calibration.judging import BUDGETS, Budget
from shoal.services.calibration.ridge import _PENALTIES, Moments
from shoal.services.engine.hardware.device import open_device
from shoal.services.infra.errors import ShoalError
from support.models import silently


def test_calibration_checks_both_recipes_and_splits_only_fast_so_low_that_it_flips(
    checkpoint, fitted, tmp_path
):
    """`fast` is held only to a KL, which lets it split below the model's cliff."""
    effort = Effort(tokens=4096, trial_tokens=1024, texts=2, answer_tokens=24)
    budgets = {"balanced": BUDGETS["balanced"], "fast": Budget(kl=0.15)}
    request = CalibrationRequest(effort, budgets)
    profile = calibrate(checkpoint, open_device(), request, fitted, tmp_path, silently)
    balanced, fast = profile.recipes["balanced"], profile.recipes["fast"]
    assert fast.split < balanced.split
    assert min(fast.decode_repair, balanced.decode_repair) > 0
    assert set(profile.maps) >= {("fused", fast.split), ("fused", balanced.split)}
    assert profile.quality["balanced"].kl < profile.quality["fast"].kl
    faithful, lossy = profile.quality["balanced"].flips, profile.quality["fast"].flips
    assert (faithful.answers, faithful.flipped_answers, faithful.close_calls) == (10, 0, 0)
    assert 0 < lossy.flipped_answers <= lossy.close_calls
    assert faithful.sure_tokens == lossy.sure_tokens > 50
    assert (profile.trusted_tokens("balanced"), profile.trusted_tokens("fast")) == (1024, 4096)


def test_ridge_recovers_an_affine_map_and_leaves_its_bias_unpenalised():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(2000, 8) + 3, torch.randn(8, 5), 100 * torch.randn(5)
    moments = Moments(8, 5, torch.device("cpu"))
    for part in x.split(300):
        moments.add(part, part @ weight + bias)
    light, heavy = moments.solve(1e-6), moments.solve(1e6)
    torch.testing.assert_close(light.float(), torch.cat([weight, bias[None]]), atol=1e-2, rtol=0)
    torch.testing.assert_close(heavy[-1].float(), (x @ weight + bias).mean(0), atol=1e-2, rtol=0)


@pytest.mark.parametrize(("noise", "expected"), [(0.0, 0.003), (1.3, 0.03), (9.0, 0.3)])
def test_the_penalty_chosen_is_the_best_on_held_out_rows(noise, expected):
    torch.manual_seed(0)
    x, weight = torch.randn(460, 30), torch.randn(30, 50)
    y = x @ weight + 2 + noise * 30**0.5 / 5 * torch.randn(460, 50)
    training, held_out = (Moments(30, 50, x.device) for _ in range(2))
    training.add(x[:60], y[:60])
    held_out.add(x[60:], y[60:])

    def error(penalty):
        found = training.solve(penalty).float()
        return float((x[60:] @ found[:-1] + found[-1] - y[60:]).square().sum())

    assert training.best_penalty(held_out) == min(_PENALTIES, key=error) == expected


@pytest.mark.parametrize("repeats", [3000, 60000])
def test_a_long_text_is_sampled_from_end_to_end(tokenizer, repeats):
    text = " apple" * repeats + " stone" * repeats
    documents = corpus.documents(tokenizer, text, 4096)
    assert [len(tokenizer.encode(document)) for document in documents] == [1024] * 4
    assert "stone" not in documents[0]
    assert "apple" not in documents[-1]


def test_too_little_text_is_refused(tokenizer):
    with pytest.raises(ShoalError, match="text: it has 3 tokens, and calibration needs"):
        corpus.documents(tokenizer, "one two three", 4096)
