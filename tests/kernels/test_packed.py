"""Quantised weights, and the native kernel that multiplies by them."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.kernels.cpu.matmul import NativeLinear, packed_linear
from shoal.kernels.interface import PackedProjection
from support.packed import KINDS, check_packed, random_weight


@pytest.mark.parametrize("kind", KINDS)
def test_the_native_kernel_matches_the_twin(library, kind):
    for rows in (1, 2, 3, 4, 5, 8, 9, 41):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            check_packed(partial(NativeLinear, library=library), kind, rows, dtype)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(list(KINDS)), st.lists(st.integers(0, 48), min_size=2, unique=True))
def test_any_run_of_inputs_keeps_its_values(kind, pairs):
    weight, span = random_weight(kind, 3), slice(2 * min(pairs), 2 * max(pairs))
    expected = weight.dequantise(torch.float32)[:, span]
    assert torch.equal(weight.select_inputs(span).dequantise(torch.float32), expected)


def test_groups_too_small_for_the_native_kernel_still_multiply(library):
    weight, x = random_weight("int4", 8).select_inputs(slice(4, 24)), torch.randn(2, 20)
    linear = packed_linear(PackedProjection(weight, x.dtype), library=library)
    torch.testing.assert_close(linear(x), x @ weight.dequantise(x.dtype).T)
