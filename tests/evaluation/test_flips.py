import torch

from shoal.services.evaluation.flips import Flips, count_flips


def test_only_a_changed_token_that_exact_was_sure_of_is_a_flip():
    exact = torch.tensor([[0.9, 0.1], [0.81, 0.19], [0.79, 0.21], [0.05, 0.95]]).log()
    other = torch.tensor([[0.51, 0.49], [0.4, 0.6], [0.01, 0.99], [0.9, 0.1]]).log()
    assert count_flips(exact, other) == Flips(sure_tokens=3, flipped_tokens=2)
    assert count_flips(exact, exact) == Flips(sure_tokens=3, flipped_tokens=0)
