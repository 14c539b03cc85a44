"""The processor's attention kernels against their plain torch twin."""

from functools import partial

import pytest
import torch

from shoal.kernels.cpu.attention import NativeAttention, plan_attention
from shoal.kernels.cpu.torch_attention import TorchAttention
from shoal.kernels.interface import SequenceSlice
from shoal.kernels.reference.attention import ReferenceAttention
from support.attention import BATCHES, CASES, Scene, check

CPU = torch.device("cpu")
MIXED = BATCHES["a mixed batch"]


@pytest.fixture
def native(library):
    return partial(plan_attention, library=library), CPU


@pytest.mark.parametrize("name", CASES)
def test_torchs_kernel_matches_the_twin(name):
    CASES[name]((TorchAttention, CPU))


def test_torchs_kernel_matches_the_twin_in_bfloat16():
    check((TorchAttention, CPU), MIXED, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", CASES)
def test_the_native_kernels_match_the_twin(native, name):
    CASES[name](native)
    CASES[name](native, dtype=torch.bfloat16)


@pytest.mark.parametrize("dim", [16, 80, 256])
def test_the_native_kernels_take_heads_of_any_usual_width(native, dim):
    assert isinstance(Scene(native, MIXED, dim=dim).kernel, NativeAttention)
    check(native, MIXED, dim=dim)
    check(native, MIXED, dim=dim, dtype=torch.bfloat16)


def test_a_sparse_block_that_is_not_kept_is_not_even_read(native):
    scene = Scene(native, [range(256, 320)], shuffle=False)
    kept = torch.tensor([True, False, False, True, False]).expand(6, 1, 5)
    expected = scene.twin.attend(scene.queries, scene.pages, kept=kept)
    scene.pages[scene.batch[0].blocks[4:12]] = torch.nan
    scene.assert_close(scene.kernel.attend(scene.queries, scene.pages, kept=kept), expected)


def test_threads_change_no_bit(native, library):
    scene = Scene(native, [*MIXED, [1100]], dtype=torch.bfloat16)
    together = scene.kernel.attend(scene.queries, scene.pages)
    library.calls.use_threads(1, 0)
    alone = scene.kernel.attend(scene.queries, scene.pages)
    library.calls.use_threads(2, 1)
    assert torch.equal(together, alone)


def test_what_would_reach_outside_a_tensor_is_refused(native):
    scene = Scene(native, MIXED)
    queries, pages, kernel = scene.queries, scene.pages, scene.kernel
    for wrong in (
        (queries[1:], pages),
        (queries.bfloat16(), pages),
        (queries[:, ::2], pages),
        (queries, pages[:4]),
        (queries, pages[:, :8]),
        (queries, pages, None, torch.ones(6, 1, 1, dtype=torch.bool)),
    ):
        with pytest.raises(ValueError, match="fit the batch"):
            kernel.attend(*wrong)
    with pytest.raises(IndexError, match="position 16"):
        native[0]([SequenceSlice([16], [0])], 16, torch.ones(32))


def test_the_twin_matches_torch():
    torch.manual_seed(0)
    queries, kv = torch.randn(40, 6, 16), torch.randn(40, 2, 2, 16)
    pages = torch.zeros(3, 16, 2, 2, 16)
    twin = ReferenceAttention([SequenceSlice(range(40), [2, 0, 1])], 16, torch.zeros(8))
    twin.write(kv, pages)
    heads_first = [x.transpose(0, 1) for x in (queries, kv[:, 0], kv[:, 1])]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    expected = attend(*heads_first, is_causal=True)
    torch.testing.assert_close(twin.attend(queries, pages), expected.transpose(0, 1))
    expected = attend(*heads_first, attn_mask=torch.ones(40, 40).tril().triu(-6).bool())
    torch.testing.assert_close(twin.attend(queries, pages, window=7), expected.transpose(0, 1))


def test_a_sink_of_the_twin_is_a_key_with_a_given_score_and_no_value():
    torch.manual_seed(0)
    queries, kv, sinks = torch.randn(5, 2, 16), torch.randn(5, 2, 2, 16), torch.tensor([0.5, 2])
    pages = torch.zeros(1, 16, 2, 2, 16)
    twin = ReferenceAttention([SequenceSlice(range(5), [0])], 16, torch.zeros(8))
    twin.write(kv, pages)
    scores = torch.einsum("hd,khd->hk", queries[-1], kv[:, 0]) / 4
    weights = torch.cat([scores, sinks[:, None]], dim=1).softmax(1)[:, :-1]
    expected = torch.einsum("hk,khd->hd", weights, kv[:, 1])
    torch.testing.assert_close(twin.attend(queries, pages, sinks=sinks)[-1], expected)
