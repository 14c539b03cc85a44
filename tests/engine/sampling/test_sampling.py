from collections import Counter

import pytest
import torch

from shoal.kernels.reference.noise import exponential_noise
from shoal.services.engine.sampling.sampler import SamplingParams, sample, sample_batch

LOGITS = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()


@pytest.fixture(params=[None, exponential_noise], ids=["row by row", "at once"])
def noise(request):
    return request.param


def shares(sampling, noise, draws=4000):
    positions = [(sampling, position) for position in range(draws)]
    counts = Counter(sample_batch(LOGITS.expand(draws, -1), positions, noise).tolist())
    return [counts[token] / draws for token in range(len(LOGITS))]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (SamplingParams(1.0), [0.15, 0.5, 0.05, 0.3]),
        (SamplingParams(0.5), [0.062, 0.685, 0.007, 0.247]),
        (SamplingParams(1.0, top_p=0.7), [0, 0.625, 0, 0.375]),
        (SamplingParams(1.0, top_k=3), [0.158, 0.526, 0, 0.316]),
        (SamplingParams(0.5, min_p=0.2), [0, 0.735, 0, 0.265]),
        (SamplingParams(1.0, top_p=0.6, top_k=2), [0, 1, 0, 0]),
        (SamplingParams(1e300), [0.25] * 4),
    ],
)
def test_draws_follow_the_distribution(sampling, expected, noise):
    drawn = shares(sampling, noise)
    assert drawn == pytest.approx(expected, abs=0.025)
    assert [share == 0 for share in drawn] == [share == 0 for share in expected]


@pytest.mark.parametrize(
    "sampling", [SamplingParams(0), SamplingParams(1e-40), SamplingParams(1.0, top_p=0)]
)
def test_the_limits_are_greedy(sampling, noise):
    assert shares(sampling, noise, draws=50) == [0, 1, 0, 0]


def test_a_draw_depends_on_seed_and_position_alone():
    def draws(seed, positions):
        return {
            at: int(sample(torch.zeros(1000), SamplingParams(1.0, seed=seed), at))
            for at in positions
        }

    assert draws(-7, range(10)) == draws(-7, reversed(range(10)))
    assert draws(-7, range(10)) != draws(7, range(10))


def test_a_row_is_sampled_as_it_would_be_alone(noise):
    logits = torch.randn(6, 1000, generator=torch.Generator().manual_seed(0))
    samplings = [
        SamplingParams(),
        SamplingParams(1.0, seed=1),
        SamplingParams(2.0, 0.3, 1, 50, 0.1),
    ]
    draws = [(sampling, position) for sampling in samplings for position in (5, 6)]
    alone = [int(sample_batch(logits[[row]], [draws[row]], noise)) for row in range(6)]
    assert sample_batch(logits, draws, noise).tolist() == alone
    assert alone[:2] == logits[:2].argmax(1).tolist()


def test_a_seed_gives_the_tokens_that_it_always_has_on_a_cpu():
    draws = [(SamplingParams(0.9, 0.8, -7), position) for position in range(6)]
    tokens = sample_batch(torch.arange(1000.0).sin().expand(6, -1), draws, None)
    assert tokens.tolist() == [392, 491, 932, 724, 906, 222]
