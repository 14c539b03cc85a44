"""Every attention kernel against its plain torch twin."""

import random

import pytest
import torch

from shoal.kernels.cpu.torch_attention import TorchAttention
from shoal.kernels.interface import Rows
from shoal.kernels.reference.attention import ReferenceAttention

GPU = torch.cuda.is_available()
BATCHES = {
    "first chunk": [range(70)],
    "later chunk of several tiles": [range(37, 330)],
    "chosen rows": [[0, 1, 2, 3, 40, 41, 97, 160, 161, 162, 199]],
    "rows far apart": [range(3, 900, 13)],
    "decode": [[0], [15], [16], [1100]],
    "a mixed batch": [[33], range(5, 90), [200], [7, 130]],
    "a last tile of one row": [range(257)],
}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    if request.param == "cpu":
        return TorchAttention, torch.device("cpu")
    pytest.importorskip("triton")
    from shoal.kernels.triton.backend import TritonAttention

    return TritonAttention, torch.device("cuda" if GPU else "cpu")


def check(backend, positions, *, heads=(6, 2), dim=64, block=16, dtype=torch.float32, shuffle=True):
    plan, device = backend
    torch.manual_seed(0)
    needs = [own[-1] // block + 1 for own in positions]
    free = list(range(sum(needs) + 1))
    if shuffle:
        random.Random(0).shuffle(free)
    batch = [
        Rows(own, [free.pop(1) for _ in range(need)])
        for own, need in zip(positions, needs, strict=True)
    ]
    frequencies = 0.8 ** torch.arange(dim // 2, device=device)
    like = {"dtype": dtype, "device": device}
    pages = torch.full((sum(needs) + 1, block, 2, heads[1], dim), torch.nan, **like)
    history = [Rows(range(rows.positions[-1] + 1), rows.blocks) for rows in batch]
    earlier = torch.randn(sum(len(rows.positions) for rows in history), 2, heads[1], dim, **like)
    ReferenceAttention(history, block, frequencies).write(earlier, pages)
    rows = sum(map(len, positions))
    kv = torch.randn(rows, 2, heads[1], dim, **like)
    queries = 2 * torch.randn(rows, heads[0] + 1, dim, **like)[:, 1:]

    twin, twin_pages = ReferenceAttention(batch, block, frequencies), pages.clone()
    twin.write(kv, twin_pages)
    kernel = plan(batch, block, frequencies)
    kernel.write(kv, pages)

    torch.testing.assert_close(pages, twin_pages, rtol=0, atol=0, equal_nan=True)
    expected = twin.attend(queries, twin_pages)
    assert expected.isfinite().all()
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(
        kernel.attend(queries, pages), expected, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("name", BATCHES)
def test_matches_the_twin_and_reads_no_unwritten_slot(backend, name):
    check(backend, BATCHES[name])


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": (4, 4)},
        {"heads": (8, 1), "dim": 128},
        {"dim": 24},
        {"block": 128},
        {"shuffle": False},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_matches_the_twin_in_other_shapes(backend, shape):
    check(backend, BATCHES["a mixed batch"], **shape)


def test_matches_the_twin_in_bfloat16(backend):
    if backend[0] is not TorchAttention and not GPU:
        pytest.skip("Triton's interpreter multiplies bfloat16 wrongly")
    check(backend, BATCHES["a mixed batch"], dtype=torch.bfloat16)


def test_the_twin_matches_torch():
    torch.manual_seed(0)
    queries, kv = torch.randn(40, 6, 16), torch.randn(40, 2, 2, 16)
    pages = torch.zeros(3, 16, 2, 2, 16)
    twin = ReferenceAttention([Rows(range(40), [2, 0, 1])], 16, torch.zeros(8))
    twin.write(kv, pages)
    heads_first = [x.transpose(0, 1) for x in (queries, kv[:, 0], kv[:, 1])]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(twin.attend(queries, pages), expected.transpose(0, 1))
