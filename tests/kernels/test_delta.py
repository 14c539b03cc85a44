"""The chunked delta rule against its equations, a token at a time."""

import pytest
import torch
from torch.nn.functional import normalize

from shoal.kernels.reference.delta import delta_rule


@pytest.mark.parametrize(("rows", "fastest_decay"), [(1, 1), (64, 0.01), (150, 0.1), (150, 40)])
def test_chunks_give_what_single_tokens_do(rows, fastest_decay):
    torch.manual_seed(0)
    (queries, keys), values = torch.randn(2, 2, rows, 2, 16), torch.randn(2, rows, 4, 8)
    decays, strengths = -fastest_decay * torch.rand(2, rows, 4), torch.rand(2, rows, 4)
    matrix = torch.randn(2, 4, 16, 8)
    before = matrix.clone()
    outputs, last = delta_rule(queries, keys, values, decays, strengths, matrix)
    assert matrix.equal(before)

    for row in range(rows):
        q, k = (normalize(x[:, row], dim=2).repeat_interleave(2, 1) for x in (queries, keys))
        matrix = matrix * decays[:, row, :, None, None].exp()
        error = values[:, row] - torch.einsum("shk,shkv->shv", k, matrix)
        matrix = matrix + torch.einsum("sh,shk,shv->shkv", strengths[:, row], k, error)
        expected = torch.einsum("shk,shkv->shv", q, matrix) / 4
        torch.testing.assert_close(outputs[:, row], expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(last, matrix, atol=1e-4, rtol=1e-3)
